"""Loads the known failures from signatures.toml, whose head explains the fields."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from envbuild.diagnose.patterns import Pattern, WordLists, expand
from envbuild.util.files import tomllib

_OPTIONAL_TEXT = re.compile(r"\[([^\[\]]*\{[^\[\]]*)\]")  # [ text with {name}]
_PLACEHOLDER = re.compile(r"\{(\w+)(?:\|([^{}]*))?\}")  # {name} or {name|otherwise}


@dataclass(frozen=True, eq=False)
class Signature:
    """One known failure: the messages that show it, and what to tell the user."""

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
class FrameworkSigns:
    """The signs by which a log shows which framework it is about."""

    name: str
    mention: re.Pattern[bytes]  # finds any of its names in a message or a path
    traces: tuple[Pattern, ...]  # show that it ran
    versions: tuple[Pattern, ...]  # give its version


@dataclass(frozen=True)
class Knowledge:
    """The whole of signatures.toml."""

    signatures: tuple[Signature, ...]
    facts: tuple[Pattern, ...]  # give facts from any line
    frameworks: tuple[FrameworkSigns, ...]
    sonames: Mapping[str, str]  # by a library's name, the fact that the number after its ".so" gives

    @property
    def patterns(self) -> list[Pattern]:
        """Every pattern that a log is searched for."""
        patterns = [*self.facts]
        for signature in self.signatures:
            patterns += signature.patterns + signature.disproved_by
        for framework in self.frameworks:
            patterns += framework.traces + framework.versions
        return patterns


@cache
def knowledge() -> Knowledge:
    """Return the contents of signatures.toml, which is read only once."""
    data = tomllib.loads(Path(__file__).with_name("signatures.toml").read_text(encoding="utf-8"))
    lists = data["lists"]
    return Knowledge(
        signatures=tuple(_signature(entry, lists) for entry in data["signature"]),
        facts=expand(data["facts"], lists),
        frameworks=tuple(_framework_signs(name, entry, lists) for name, entry in data["framework"].items()),
        sonames=data["sonames"],
    )


def fill(template: str, facts: Mapping[str, str]) -> str:
    """Return a signature's explanation or fix with the facts filled in.

    Where a fact is unknown, `{name|otherwise}` gives its other words, and `[ text with {name}]` is left out.
    """

    def keep_if_known(optional: re.Match[str]) -> str:
        text = optional[1]
        return text if all(name in facts for name, _ in _PLACEHOLDER.findall(text)) else ""

    def value(placeholder: re.Match[str]) -> str:
        name, otherwise = placeholder.groups()
        return facts.get(name, otherwise)

    return _PLACEHOLDER.sub(value, _OPTIONAL_TEXT.sub(keep_if_known, template))


def _signature(entry: Mapping[str, Any], lists: WordLists) -> Signature:
    return Signature(
        cause=entry["cause"],
        rank=entry["rank"],
        patterns=expand(entry["patterns"], lists),
        explanation=entry["explanation"],
        fix=entry["fix"],
        unless=tuple(pattern.source.lower().encode() for pattern in expand(entry.get("unless", ()), lists)),
        disproved_by=expand(entry.get("disproved_by", ()), lists),
        below=tuple(entry.get("below", ())),
        symptom=entry.get("symptom", False),
    )


def _framework_signs(name: str, entry: Mapping[str, Any], lists: WordLists) -> FrameworkSigns:
    any_name = "|".join(map(re.escape, entry["names"]))
    return FrameworkSigns(
        name=name,
        mention=re.compile(f"(?<![a-z])(?:{any_name})".encode()),
        traces=expand(entry["traces"], lists),
        versions=expand(entry["versions"], lists),
    )
