"""What the user sets under [gate]."""

from __future__ import annotations

import datetime
from dataclasses import dataclass

from envbuild.solver.selector import Selector


@dataclass(frozen=True)
class Waiver:
    when: Selector
    checks: frozenset[str]  # empty for any
    reason: str
    until: datetime.date


@dataclass(frozen=True)
class GateSettings:
    slowdown: float = 1.25
    waivers: tuple[Waiver, ...] = ()
