"""`bisect`: finds the first release that breaks a cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envbuild.api.arguments import MATRIX, DeviceName, PathLike, Texts, check_choice, require_text, texts
from envbuild.api.session import Session, working_in
from envbuild.config.project import load_project
from envbuild.gate.bisect import Bisection, BisectStep
from envbuild.pipeline.options import BuildOptions
from envbuild.pipeline.selection import select
from envbuild.results.run import Diagnosis


@dataclass(frozen=True, kw_only=True)
class BisectResult:
    """The first release that breaks a cell."""

    subject: str
    cell: str
    first_bad: str
    skipped: Sequence[str]  # releases just before it that couldn't be built, any of which may be the first instead
    steps: Sequence[BisectStep]  # in the order in which they were tried
    exit_code = 0

    @property
    def last_good(self) -> str:
        """The newest release that passed."""
        return [step.release for step in self.steps if step.mark == "good"][-1]

    @property
    def culprit(self) -> BisectStep:
        """The step that tried the first bad release."""
        return next(step for step in self.steps if step.release == self.first_bad)

    @property
    def diagnosis(self) -> Sequence[Diagnosis]:
        """What that release's log says of the cause."""
        return self.culprit.run.diagnosis if self.culprit.run else ()

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        return {
            "format": 1,
            "subject": self.subject,
            "cell": self.cell,
            "first_bad": self.first_bad,
            "last_good": self.last_good,
            "skipped": list(self.skipped),
            "steps": [{"release": step.release, "mark": step.mark, "detail": step.detail} for step in self.steps],
            "diagnosis": [finding.model_dump() for finding in self.diagnosis],
        }


def bisect(
    subject: str,
    *,
    good: str,
    bad: str | None = None,
    check: str | None = None,
    file: PathLike = MATRIX,
    only: Texts = None,
    device: DeviceName = "auto",
    gpus: str | None = None,
    ignore_rule: Texts = None,
    session: Session | None = None,
) -> BisectResult:
    """Find the first release of CUDA, cuDNN, the framework, an extra axis or any package that breaks one cell."""
    check_choice("device", device)
    with working_in(session) as services:
        selection = select(load_project(Path(file), texts(ignore_rule)), texts(only))
        search = Bisection(selection, subject, check, BuildOptions(device=device, gpus=gpus), services)
        *skipped, first_bad = search.run(require_text(good), None if bad is None else require_text(bad))
        return BisectResult(
            subject=search.subject, cell=search.cell.id, first_bad=first_bad, skipped=skipped, steps=search.steps
        )
