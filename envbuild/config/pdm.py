"""Reads the settings of a PDM project that decide which packages it gets, and from where."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from envbuild.errors import InputError

TomlTable = Mapping[str, Any]
_GLOB_CHARACTERS = frozenset("*?[")


def searched_sources(pdm: TomlTable) -> list[TomlTable]:
    """Return the sources that any package may come from. One that excludes "*" serves only what it includes."""
    return [
        source for source in pdm.get("source", ()) if "url" in source and "*" not in _names(source, "exclude_packages")
    ]


def tied_packages(path: Path, pdm: TomlTable) -> list[tuple[str, TomlTable]]:
    """Return each package that a source has under `include_packages`, together with that source.

    envbuild can tie a package to one index, by its full name. Patterns and exclusions that need more are refused.
    """
    tied: dict[str, TomlTable] = {}
    for source in pdm.get("source", ()):
        for name in _names(source, "include_packages"):
            what = f"{path} has {name!r} under include_packages of the source {source.get('name', '')!r}"
            if _GLOB_CHARACTERS.intersection(name):
                raise InputError(what, "envbuild can't tie a pattern to an index", "list the packages' full names")
            if "url" not in source:
                raise InputError(what, "that source has no url, and envbuild doesn't read PDM's own settings")
            if tied.setdefault(canonicalize_name(name), source) is not source:
                raise InputError(what, "two sources include it, and envbuild can tie a package to only one")

    for source in searched_sources(pdm):
        for name in _names(source, "exclude_packages"):
            if canonicalize_name(name) not in tied:
                raise InputError(
                    f"{path} has {name!r} under exclude_packages of the source {source.get('name', '')!r}",
                    "envbuild searches an index either for every package or only for those that are tied to it",
                    'exclude "*", and list the packages that it does serve under include_packages',
                )
    return list(tied.items())


def _names(table: TomlTable, key: str) -> list[str]:
    """Return the list of package names or patterns under a key."""
    names = table.get(key, [])
    if not isinstance(names, list):
        raise TypeError(f"{key} has to be a list")
    return names
