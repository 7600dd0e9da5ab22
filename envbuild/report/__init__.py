"""Results as a page, a job summary or JUnit XML. Whatever text they hold stays text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from envbuild.results.cell import CellResult
from envbuild.results.history import is_at_least_as_strong
from envbuild.results.run import Run, Status
from envbuild.solver.cell_id import framework_title
from envbuild.util.versions import ver

LABELS: dict[Status, str] = {
    "certified": "PASS (GPU)",
    "verified": "verified (CPU)",
    "failed": "FAIL",
    "error": "ERROR",
    "planned": "planned",
    "rejected": "rejected",
}


def label_of(status: Status, runs: Sequence[Run]) -> str:
    if status == "verified" and any(run.device == "gpu" and not run.error for run in runs):
        return "verified (GPU)"  # it ran there, but with data that can't certify
    return LABELS[status]


def tally(statuses: Sequence[Status]) -> str:
    counts = Counter(statuses)
    parts = [f"{counts[status]} {status}" for status in LABELS if counts[status]]
    return f"{len(statuses)} cell{'s' * (len(statuses) != 1)}" + (f": {', '.join(parts)}." if parts else ".")


def where(run: Run) -> str:
    if run.device == "cpu":
        return "the CPU"
    return (
        f"{run.gpu_count} x {run.gpu}, driver {run.driver}"
        if run.gpu
        else f"a GPU run{f' for {run.target}' * bool(run.target)}"
    )


_CHANGES = {
    "suite": "the smoke suite has changed",
    "settings": "the cell's packages, settings or checks have changed",
    "image": "the image was built anew",
}


def outdated_notes(runs: Sequence[Run], outdated_runs: Sequence[Run]) -> list[str]:
    """Name each pass that no longer counts and that no present run makes up for."""
    notes = [
        f"its {old.status} run on {where(old)} is kept but no longer counts, as {_CHANGES[old.outdated]}."
        for old in outdated_runs
        if old.outdated in _CHANGES
        and old.status != "failed"
        and not any(is_at_least_as_strong(run, old) for run in runs)
    ]
    return list(dict.fromkeys(notes))


def axes_text(axes: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name} {value or ''}".strip() for name, value in axes.items())


@dataclass(frozen=True)
class Grid:
    headings: list[str]
    pythons: list[str]
    lines: dict[tuple[str, ...], dict[str, CellResult]]  # by what the headings name, and then by Python

    @classmethod
    def of(cls, rows: Sequence[CellResult]) -> Grid:
        lines: dict[tuple[str, ...], dict[str, CellResult]] = {}
        headings = ["Framework", "CUDA", "cuDNN", *["With"] * any(row.axes for row in rows)]
        for row in rows:
            key = framework_title(row.id, row.framework), row.cuda or "-", row.cudnn or "-", axes_text(row.axes) or "-"
            lines.setdefault(key[: len(headings)], {})[row.python or ""] = row
        return cls(headings, sorted({row.python or "" for row in rows}, key=lambda text: ver(text or "99")), lines)
