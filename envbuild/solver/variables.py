"""References among an image's environment variables, as in PATH = "/opt/tools/bin:$PATH".

A value may refer to its own variable. A search path, whose name ends in PATH, may refer to others too.
Every other dollar sign is plain text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

_REFERENCE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
_LOADER_TOKENS = ("ORIGIN", "LIB", "PLATFORM")  # the dynamic loader expands these itself


def split_references(name: str, value: str) -> list[str]:
    """Split a variable's value into plain text, at the even places, and the names that it refers to, at the odd."""
    parts = []
    start = 0
    for found in _REFERENCE.finditer(value):
        referenced = found[1] or found[2]
        if referenced == name or (name.endswith("PATH") and referenced not in _LOADER_TOKENS):
            parts += [value[start : found.start()], referenced]
            start = found.end()
    return [*parts, value[start:]]


def references(name: str, value: str) -> list[str]:
    """List the variables that a value refers to."""
    return split_references(name, value)[1::2]


def substituted(name: str, value: str, value_of: Callable[[str], str]) -> str:
    """Return a value with each reference replaced by what `value_of` gives for it."""
    parts = split_references(name, value)
    return "".join(value_of(part) if place % 2 else part for place, part in enumerate(parts))


def extended(earlier: Mapping[str, str], later: Mapping[str, str]) -> dict[str, str]:
    """Lay later variables over earlier ones. A value that refers to its own variable takes in the earlier value."""

    def over_earlier(name: str, value: str) -> str:
        return substituted(name, value, lambda other: earlier[name] if other == name else f"${{{other}}}")

    changed = {name: over_earlier(name, value) if name in earlier else value for name, value in later.items()}
    return {**earlier, **changed}
