"""Match a log against the known failures in signatures.toml, in one pass and in constant memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

from envbuild.diagnose.patterns import WORDING_ONLY, Page, Pattern, Search, expand
from envbuild.diagnose.reading import CONTEXT, windows
from envbuild.errors import redact
from envbuild.util.files import tomllib

HARMLESS = "harmless"
LONGEST_LINE = 500

_NEARBY = 300
_OPTIONAL = re.compile(r"\[([^\[\]]*\{[^\[\]]*)\]")
_PLACEHOLDER = re.compile(r"\{(\w+)(?:\|([^{}]*))?\}")
_RAISE = re.compile(rb"raise [\w.]+\(")
_SONAME = re.compile(r"(lib[a-z]+)\w*\.so\.(\d+)")


@dataclass(frozen=True)
class Finding:
    cause: str
    line: str
    """The evidence, without colour codes and control characters, and no longer than LONGEST_LINE."""
    explanation: str
    fix: str
    facts: Mapping[str, str]
    """Versions and names that the log reveals. Those in the finding's own message win over those elsewhere."""


@dataclass(frozen=True, eq=False)
class Signature:
    """One entry of signatures.toml, which explains the fields."""

    cause: str
    rank: int
    patterns: tuple[Pattern, ...]
    explanation: str
    fix: str
    unless: tuple[bytes, ...]
    disproved_by: tuple[Pattern, ...]
    below: tuple[str, ...]
    symptom: bool


@dataclass(frozen=True)
class Framework:
    name: str
    mention: re.Pattern[bytes]
    traces: tuple[Pattern, ...]
    versions: tuple[Pattern, ...]


@dataclass(frozen=True)
class Knowledge:
    signatures: tuple[Signature, ...]
    facts: tuple[Pattern, ...]
    frameworks: tuple[Framework, ...]
    sonames: Mapping[str, str]


@dataclass(frozen=True)
class _Hit:
    position: int
    facts: Mapping[str, str]
    line: str = ""
    framework: str | None = None


def scan(stream: BinaryIO) -> list[Finding]:
    """One finding per cause, the most likely first and harmless noise last. Empty for a log with no known cause."""
    known = knowledge()
    hits = _first_hits(stream, known)
    matched = sorted(
        (
            (signature, _merged(_found(signature.patterns, hits)))
            for signature in known.signatures
            if _found(signature.patterns, hits) and not _found(signature.disproved_by, hits)
        ),
        key=lambda pair: (-pair[0].rank, pair[1].position),
    )
    shared = _combined([hit for _, hit in matched] + _found(known.facts, hits))
    if not any("library" in hit.facts for signature, hit in matched if signature.cause != HARMLESS):
        shared.pop("library", None)
    findings: dict[str, Finding] = {}
    for signature, hit in matched:
        if signature.cause in findings or (signature.symptom and findings) or not _ascending(signature.below, hit):
            continue
        facts = {**_from_soname(hit, known), **shared, **_framework_facts(hit, hits, known.frameworks), **hit.facts}
        explanation, fix = fill(signature.explanation, facts), fill(signature.fix, facts)
        reported = {name: value for name, value in facts.items() if name not in WORDING_ONLY}
        findings[signature.cause] = Finding(signature.cause, hit.line, explanation, fix, reported)
    return list(findings.values())


def fill(template: str, facts: Mapping[str, str]) -> str:
    """`{name|otherwise}` falls back on its own words, and `[ text with {name}]` is left out if the fact is unknown."""

    def optional(part: re.Match[str]) -> str:
        return part[1] if all(name in facts for name, _ in _PLACEHOLDER.findall(part[1])) else ""

    return _PLACEHOLDER.sub(lambda match: facts.get(match[1], match[2]), _OPTIONAL.sub(optional, template))


@cache
def knowledge() -> Knowledge:
    data = tomllib.loads(Path(__file__).with_name("signatures.toml").read_text(encoding="utf-8"))
    lists = data["lists"]
    signatures = tuple(
        Signature(
            entry["cause"],
            entry["rank"],
            expand(entry["patterns"], lists),
            entry["explanation"],
            entry["fix"],
            tuple(pattern.source.lower().encode() for pattern in expand(entry.get("unless", ()), lists)),
            expand(entry.get("disproved_by", ()), lists),
            tuple(entry.get("below", ())),
            entry.get("symptom", False),
        )
        for entry in data["signature"]
    )
    frameworks = tuple(
        Framework(
            name,
            re.compile("(?<![a-z])(?:{})".format("|".join(map(re.escape, entry["names"]))).encode()),
            expand(entry["traces"], lists),
            expand(entry["versions"], lists),
        )
        for name, entry in data["framework"].items()
    )
    return Knowledge(signatures, expand(data["facts"], lists), frameworks, data["sonames"])


def _first_hits(stream: BinaryIO, known: Knowledge) -> dict[Pattern, _Hit]:
    owners = {pattern: signature for signature in known.signatures for pattern in signature.patterns}
    search = Search(
        [
            *owners,
            *known.facts,
            *(pattern for signature in known.signatures for pattern in signature.disproved_by),
            *(pattern for framework in known.frameworks for pattern in framework.traces + framework.versions),
        ]
    )
    hits: dict[Pattern, _Hit] = {}
    for window in windows(stream):
        page, candidates = search.candidates(window)
        for pattern in candidates:
            signature = owners.get(pattern)
            for match in pattern.matches(page):
                if signature and _excused(page, match, signature.unless):
                    continue
                evidence = (_line(page, match), _framework(page, match, known.frameworks)) if signature else ()
                hits[pattern] = _Hit(window.offset + match.start(), page.facts(match), *evidence)
                search.retire(pattern)
                break
    return hits


def _found(patterns: Iterable[Pattern], hits: Mapping[Pattern, _Hit]) -> list[_Hit]:
    return [hits[pattern] for pattern in patterns if pattern in hits]


def _combined(hits: Sequence[_Hit]) -> dict[str, str]:
    return {name: value for hit in reversed(hits) for name, value in hit.facts.items()}


def _merged(hits: Sequence[_Hit]) -> _Hit:
    """A signature's earliest hit, with the facts that its other patterns add."""
    ordered = sorted(hits, key=lambda hit: hit.position)
    return _Hit(ordered[0].position, _combined(ordered), ordered[0].line, ordered[0].framework)


def _ascending(names: Sequence[str], hit: _Hit) -> bool:
    versions = [tuple(map(int, hit.facts[name].split("."))) for name in names if name in hit.facts]
    return len(versions) < 2 or versions[0] < versions[1]


def _bounds(page: Page, match: re.Match[bytes], reach: int) -> tuple[int, int, int]:
    """Where the match's line starts, where the match starts in it and where the line ends, within reach."""
    at = match.end() - len(match[0].lstrip())
    start = page.lowered.rfind(b"\n", max(0, at - reach), at) + 1 or max(0, at - reach)
    end = page.lowered.find(b"\n", at, at + reach)
    return start, at, end if end >= 0 else at + reach


def _excused(page: Page, match: re.Match[bytes], unless: Sequence[bytes]) -> bool:
    """A traceback quotes the source line that raises a message, and the message itself is the better evidence."""
    start, at, end = _bounds(page, match, _NEARBY)
    return any(map(page.lowered[start:end].__contains__, unless)) or bool(_RAISE.search(page.lowered, start, at))


def _line(page: Page, match: re.Match[bytes]) -> str:
    start, at, end = _bounds(page, match, CONTEXT)
    before, line = (_printable(page.window.text[start:stop]).lstrip() for stop in (at, end))
    line = line.rstrip()
    if len(line) <= LONGEST_LINE:
        return line
    room = LONGEST_LINE - 2 * len("...")
    skip = max(0, min(len(before) - room // 3, len(line) - room))
    return ("..." if skip else "") + line[skip : skip + room] + ("..." if skip + room < len(line) else "")


def _printable(text: bytes) -> str:
    return redact("".join(filter(str.isprintable, text.decode(errors="ignore"))))


def _framework(page: Page, match: re.Match[bytes], frameworks: Sequence[Framework]) -> str | None:
    """The framework that the message itself names, or else the one in the innermost frame of the traceback above it."""
    start, _, end = _bounds(page, match, _NEARBY)
    above = page.lowered[max(0, start - CONTEXT // 2) : start].split(b"\n")
    for line in (page.lowered[start:end], *(line for line in reversed(above) if b"-packages" in line)):
        # The path up to site-packages holds only the name that someone gave the environment.
        tail = b" ".join(word.rpartition(b"-packages")[2] for word in line.split())
        if named := [(found.start(), each.name) for each in frameworks if (found := each.mention.search(tail))]:
            return min(named)[1]
    return None


def _framework_facts(hit: _Hit, hits: Mapping[Pattern, _Hit], frameworks: Sequence[Framework]) -> dict[str, str]:
    """Nothing, rather than a guess, where several frameworks have the same claim."""
    suspects = (
        [each for each in frameworks if each.name == hit.framework]
        or [each for each in frameworks if _found(each.traces, hits)]
        or [each for each in frameworks if _found(each.versions, hits)]
    )
    if len(suspects) != 1:
        return {}
    return {"framework": suspects[0].name, **_combined(_found(suspects[0].versions, hits))}


def _from_soname(hit: _Hit, known: Knowledge) -> dict[str, str]:
    soname = _SONAME.match(hit.facts.get("library", "").lower())
    return {known.sonames[soname[1]]: soname[2]} if soname and soname[1] in known.sonames else {}
