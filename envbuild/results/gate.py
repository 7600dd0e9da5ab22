"""The verdicts that a gate stores beside its cells' results."""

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
from envbuild.util.text import plural

Verdict = Literal["pass", "waived", "not-yet-supported", "drops-target", "regression", "failed", "no-evidence", "error"]


@dataclass(frozen=True)
class GateFinding:
    """The gate's verdict on one cell and one target. `cell` and `baseline` are the ids of what was compared."""

    cell: str
    baseline: str | None
    target: str | None
    verdict: Verdict
    detail: str = ""
    measured: bool = False  # it rests on a figure, which a rerun has to confirm


@dataclass(frozen=True)
class CandidateReport:
    """The findings on one candidate release."""

    name: str
    findings: list[GateFinding]
    change: str | None = None  # the diff to matrix.toml that adopts the release


@dataclass(frozen=True)
class GateReport:
    """The verdict of a whole gate, with the report on each candidate."""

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
        candidates = [{**candidate, "change": None} for candidate in document["candidates"]]
        explanation = "the latest gate did not finish; these cells are from the one before it."
        document |= {"verdict": "red", "summary": explanation, "candidates": candidates, "finished": False}
        write_text(path, json.dumps(document, indent=1) + "\n")


def summary(tried: Sequence[CandidateReport], code: int) -> str:
    """Sum up the candidates' findings in one sentence. `code` is the gate's exit code."""
    if not tried:
        return "nothing is newer than the matrix."
    counts = Counter(finding.verdict for candidate in tried for finding in candidate.findings)
    if not counts:
        return "there is nothing to compare, as this changes no cell."
    tally = ", ".join(_counted(count, verdict) for verdict, count in counts.items())
    if set(counts) - {"not-yet-supported", "drops-target"}:
        return f"{tally}."
    if code:
        return f"there is nothing to compare: {tally}."
    return f"nothing supports the new releases yet: {tally}."


def _counted(count: int, verdict: Verdict) -> str:
    """Return a count with its verdict, as in "2 regressions" or "2 waived"."""
    return plural(count, verdict) if verdict in ("regression", "error") else f"{count} {verdict}"
