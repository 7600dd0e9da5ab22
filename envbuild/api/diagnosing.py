"""`diagnose` and `doctor`: what is wrong with a log, and with this host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from envbuild.api.arguments import PathLike
from envbuild.api.session import Session, working_in
from envbuild.diagnose import advice
from envbuild.errors import MACHINE, InputError
from envbuild.results.run import Diagnosis
from envbuild.solver.model import Cell

if TYPE_CHECKING:
    from envbuild.api.checkup import Item


@dataclass(frozen=True)
class DiagnoseResult:
    """The causes that a log shows, the most likely first."""

    findings: Sequence[Diagnosis]
    exit_code = 0

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        return {"format": 1, "findings": [finding.model_dump() for finding in self.findings]}


@dataclass(frozen=True)
class DoctorResult:
    """The state of this host, and the newest cell of each framework that it can run."""

    items: Sequence[Item]
    newest: Sequence[Cell]

    @property
    def exit_code(self) -> int:
        """The command's exit code."""
        return MACHINE if any(item.status == "problem" for item in self.items) else 0

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        return {"format": 1, "items": list(map(asdict, self.items)), "newest": [cell.json() for cell in self.newest]}


def diagnose(file: PathLike | IO[bytes], *, session: Session | None = None) -> DiagnoseResult:
    """Explain a failure log, given as a path or as a binary stream."""
    with working_in(session):
        if not isinstance(file, str | Path):
            return DiagnoseResult(advice.diagnose(file))
        try:
            with open(file, "rb") as log:
                return DiagnoseResult(advice.diagnose(log))
        except OSError as error:
            raise InputError(f"can't read {file}", error.strerror or str(error)) from None


def doctor(*, session: Session | None = None) -> DoctorResult:
    """Examine this host's engine, toolkit, GPUs, driver and disk."""
    from envbuild.api.checkup import examine

    with working_in(session) as services:
        items, newest = examine(services)
        return DoctorResult(items, newest)
