"""The settings of [gate], in the form that the gate takes."""

from __future__ import annotations

import datetime
from dataclasses import dataclass

from envbuild.solver.selector import Selector


@dataclass(frozen=True)
class Waiver:
    """A known failure of some cells, which doesn't close the gate."""

    when: Selector
    checks: frozenset[str]  # If this is empty, any check may fail.
    reason: str
    until: datetime.date  # its last day


@dataclass(frozen=True)
class GateSettings:
    """What the gate counts as a regression, and which failures it lets through."""

    slowdown: float = 1.25  # A training step that takes more than this many times as long is a regression.
    waivers: tuple[Waiver, ...] = ()
