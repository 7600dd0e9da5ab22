"""What a gate leaves behind, beside its cells' results."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from envbuild.results.cell import Level
from envbuild.util.files import write_text

Word = Literal["pass", "waived", "not-yet-supported", "drops-target", "regression", "failed", "no-evidence", "error"]


@dataclass(frozen=True)
class GateFinding:
    cell: str
    baseline: str | None
    target: str | None
    verdict: Word
    detail: str = ""
    measured: bool = False  # it rests on a figure, which a rerun has to confirm


@dataclass(frozen=True)
class CandidateReport:
    name: str
    findings: list[GateFinding]
    change: str | None = None  # to matrix.toml


@dataclass(frozen=True)
class GateReport:
    verdict: Literal["green", "red"]
    level: Level
    summary: str
    candidates: list[CandidateReport]
    finished: bool = True  # False once a later gate has begun, until that one writes its own verdict


def withdraw_verdict(path: Path) -> None:
    """Turn an earlier gate's file red as a new gate begins, so that one which breaks off leaves no green behind.

    Its cells stay, since they may be this gate's baseline or a later one's.
    """
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        document = json.loads(path.read_bytes())
        candidates = [{**tried, "change": None} for tried in document["candidates"]]
        words = "the latest gate did not finish; these cells are from the one before it."
        document |= {"verdict": "red", "summary": words, "candidates": candidates, "finished": False}
        write_text(path, json.dumps(document, indent=1) + "\n")


def summary(tried: Sequence[CandidateReport], code: int) -> str:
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
