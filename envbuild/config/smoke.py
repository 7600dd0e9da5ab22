"""What the user sets under [smoke]."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from envbuild.solver.model import Cell
from envbuild.solver.selector import Selector


@dataclass(frozen=True)
class UserCheck:
    name: str
    when: Selector
    script: str | None = None
    command: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    timeout: int | None = None


@dataclass(frozen=True)
class SuiteSettings:
    memory: int | None = None
    timeout: int = 300
    cifar10_images: int = 5000
    cifar10_epochs: int = 1
    checks: tuple[UserCheck, ...] = ()
    folder: Path = Path()  # where the checks' files are
    stands_for: Mapping[str, Sequence[Cell]] = field(default_factory=dict)  # by a trial cell's id, its matrix cells

    def checks_of(self, cell: Cell) -> tuple[UserCheck, ...]:
        """Return the checks that match a cell. A gate's or a bisect's cell also gets those of the cell it varies."""
        cells = [cell, *self.stands_for.get(cell.id, ())]
        return tuple(check for check in self.checks if any(map(check.when.takes_cell, cells)))
