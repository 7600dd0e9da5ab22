"""One HTML page that needs no other file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from envbuild import __version__
from envbuild.release.tags import immutable_tag
from envbuild.report import LABELS, Grid, label_of, outdated_notes, tally, where
from envbuild.results.cell import CellResult
from envbuild.results.gate import GateReport
from envbuild.results.run import Run

_FIRST = ("failed", "error", "certified", "verified", "planned", "rejected")


def page(
    rows: Sequence[CellResult], gates: Sequence[GateReport], repository: str | None, gaps: Sequence[str] = ()
) -> str:
    def command(row: CellResult) -> str | None:
        status = row.status
        if repository and (status == "certified" or status == "verified") and not row.ignored_rules:
            return f"docker pull {repository}:{immutable_tag(row, status)}"
        if status not in ("certified", "verified") or row.images > 1:
            return None
        return f"docker pull {row.staged}" if row.staged else row.image and f"docker run --rm -it {row.image}"

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return templates.get_template("page.html.j2").render(
        rows=sorted(rows, key=lambda row: _FIRST.index(row.status)),
        gates=gates,
        gaps=gaps,
        grid=Grid.of(rows),
        tally=tally([row.status for row in rows]),
        statuses=[status for status in LABELS if any(row.status == status for row in rows)],
        label=lambda row: label_of(row.status, row.runs),
        where=where,
        outdated_notes=outdated_notes,
        command=command,
        curve=_curve,
        version=__version__,
    )


def _curve(run: Run) -> dict[str, Any] | None:
    """The loss as points in a box of 200 by 60."""
    data = next((check.data for check in run.checks if check.name == "cifar10"), {})
    try:
        losses, accuracy, step = list(map(float, data["losses"])), float(data["accuracy"]), float(data["step_seconds"])
    except (KeyError, TypeError, ValueError):
        return None
    if len(losses) < 2 or not all(map(math.isfinite, losses)):
        return None
    top, span = max(losses), max(losses) - min(losses) or 1
    points = (f"{200 * at / (len(losses) - 1):.1f},{60 * (top - loss) / span:.1f}" for at, loss in enumerate(losses))
    return {"points": " ".join(points), "first": losses[0], "last": losses[-1], "accuracy": accuracy, "step": step}
