"""Records of what a user's dependency files ask for beyond the packages' names: indexes and hashes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from envbuild.catalog.nvidia import applicable
from envbuild.util.versions import Ver


class PackageIndex(NamedTuple):
    """A package index. A flat one is a folder or a page of links, as for pip's --find-links."""

    url: str
    name: str = ""
    flat: bool = False
    default: bool = False  # it takes the place of PyPI


class Origin(NamedTuple):
    """The one place that a package may come from."""

    requirement: str  # the package's name, and any marker that limits where this holds
    only_index: PackageIndex | None  # None for a git address, a path or a URL, which can't be locked


class Hashed(NamedTuple):
    """A requirement, and the only files that may fulfil it."""

    requirement: str
    sha256s: frozenset[str]


def indexes_by_package(origins: Iterable[Origin], python: Ver) -> dict[str, PackageIndex | None]:
    """Return the index of each package that has an origin under this Python. A later origin wins."""
    return {
        requirement.name: origin.only_index
        for origin in origins
        for requirement in applicable([origin.requirement], python)
    }


def hashes_by_package(lines: Iterable[Hashed], python: Ver) -> Mapping[str, frozenset[str]]:
    """Return the hashes that each package may have under this Python. A file has to satisfy every line."""
    allowed: dict[str, frozenset[str]] = {}
    for line in lines:
        for requirement in applicable([line.requirement], python):
            allowed[requirement.name] = allowed.get(requirement.name, line.sha256s) & line.sha256s
    return allowed
