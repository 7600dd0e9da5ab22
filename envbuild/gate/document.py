"""What a gate leaves behind, beside its cells' results."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from envbuild.errors import InputError
from envbuild.gate.verdict import Finding
from envbuild.records import Level


@dataclass(frozen=True)
class Tried:
    name: str
    findings: list[Finding]
    change: str | None = None  # to matrix.toml


@dataclass(frozen=True)
class GateReport:
    verdict: Literal["green", "red"]
    level: Level
    summary: str
    candidates: list[Tried]


def read_gate(path: Path) -> GateReport | None:
    """For a file that is known to hold results. None if no gate wrote it."""
    document = json.loads(path.read_bytes())
    try:
        return TypeAdapter(GateReport).validate_python(document) if "candidates" in document else None
    except ValidationError as error:
        raise InputError(f"{path} is damaged", error.errors()[0]["msg"]) from None


def summary(tried: Sequence[Tried], code: int) -> str:
    counts = Counter(finding.verdict for it in tried for finding in it.findings)
    nouns = ("regression", "error")
    tally = ", ".join(f"{count} {word}{'s' * (count > 1 and word in nouns)}" for word, count in counts.items())
    if not tried:
        return "nothing is newer than the matrix."
    if set(counts) - {"not-yet-supported", "drops-target"}:
        return f"{tally}."
    if not counts:
        return "there is nothing to compare, as this changes no cell."
    return f"{'there is nothing to compare' if code else 'nothing supports the new releases yet'}: {tally}."
