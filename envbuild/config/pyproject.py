"""Reads the packages that a pyproject.toml asks for. A table of dependencies that can't be read is refused."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from envbuild.catalog.recipe import Settings
from envbuild.config import pdm
from envbuild.config.project_indexes import read_indexes, read_origins, read_poetry_and_pdm_origins
from envbuild.config.read import read_toml
from envbuild.config.unread_tables import refuse_unread_tables
from envbuild.config.uv_workspace import resolver_settings
from envbuild.errors import InputError, did_you_mean
from envbuild.solver.demands import Origin
from envbuild.solver.spec import check_requirement

Document = Mapping[str, Any]
_UV_LISTS = {
    "constraints": "constraint-dependencies",
    "replacements": "override-dependencies",
    "exclusions": "exclude-dependencies",
}


def read_pyproject(path: Path, extras: Sequence[str]) -> Settings:
    """Return the image settings that the project asks for, with these extras or dependency groups."""
    document = read_toml(path)[0]
    with _as_input_error(path):
        refuse_unread_tables(path, document)
        packages = _packages(path, document, extras)
        origins = [*read_poetry_and_pdm_origins(path, document), *read_origins(path, document, extras)]
        _refuse_unlockable(path, packages, origins)
        lists = _resolver_lists(path, document)
        indexes = read_indexes(path, document)
        return {"packages": packages, "origins": origins, "indexes": indexes, "pythons": _pythons(document), **lists}


def origins_around(folder: Path) -> list[Origin]:
    """Return the origins that the nearest pyproject.toml gives to packages. They hold even if no matrix names it."""
    for parent in (folder, *folder.parents):
        path = parent / "pyproject.toml"
        if path.is_file():
            with _as_input_error(path):
                return read_origins(path, read_toml(path)[0], ())
    return []


@contextlib.contextmanager
def _as_input_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, KeyError, InvalidSpecifier) as error:
        raise InputError(f"{path} is not a valid pyproject.toml", f"{type(error).__name__}: {error}") from None


def _checked(path: Path, text: str) -> str:
    try:
        check_requirement(text)
    except ValueError as error:
        raise InputError(f"a dependency in {path} can't be used", str(error), "install it in a step instead") from None
    return text


def _resolver_lists(path: Path, document: Document) -> dict[str, list[str]]:
    """Return the project's constraints, overrides and exclusions, by the names of their image settings."""
    uv = resolver_settings(path, document)
    lists = {}
    with _as_input_error(uv.path):
        for setting, key in _UV_LISTS.items():
            lists[setting] = [_checked(uv.path, text) for text in uv.table.get(key, ())]
    pdm_table = document.get("tool", {}).get("pdm", {})
    pdm.refuse_overrides(path, pdm_table, lists["replacements"])
    lists["exclusions"] += [_checked(path, name) for name in pdm.excluded_packages(pdm_table)]
    return lists


def _pythons(document: Document) -> list[str]:
    limit = document.get("project", {}).get("requires-python")
    return [str(SpecifierSet(limit))] if limit else []


def _packages(path: Path, document: Document, extras: Sequence[str]) -> list[str]:
    """List the project's dependencies and those of the named groups, following groups that include others."""
    project = document.get("project", {})
    if "dependencies" in project.get("dynamic", ()) or not (project or extras):
        why = "they must stand in the file itself, under [project]"
        raise InputError(f"{path} doesn't list its dependencies", why, "name a requirements.txt instead")
    own_name = canonicalize_name(project.get("name", ""))
    groups = _groups(document)
    packages = []
    taken = set()
    # Each entry comes with the marker of the entry that brought it in.
    pending = deque((entry, "") for entry in _entries(project.get("dependencies", [])))
    pending += [({"include-group": extra}, "") for extra in extras]
    while pending:
        entry, outer_marker = pending.popleft()
        marker = outer_marker
        if isinstance(entry, str):
            requirement = Requirement(_checked(path, entry))
            markers = dict.fromkeys(filter(None, [outer_marker, str(requirement.marker or "")]))
            marker = " and ".join(f"({text})" for text in markers) if outer_marker else "".join(markers)
            if canonicalize_name(requirement.name) != own_name:
                packages.append(f"{entry.partition(';')[0]}; {marker}" if outer_marker else entry)
                continue
            included = sorted(requirement.extras)
        else:
            included = [entry["include-group"]]
        for name in included:
            group = canonicalize_name(name)
            if group not in groups:
                raise InputError(f"{path} has no extra or group {name!r}{did_you_mean(name, groups)}")
            if (group, "") not in taken and (group, marker) not in taken:
                taken.add((group, marker))
                pending += [(member, marker) for member in groups[group]]
        if len(taken) > 1000:
            raise InputError(f"{path} includes more than 1,000 extras or groups", "that is the limit")
    return packages


def _entries(listed: object) -> list[Any]:
    if not isinstance(listed, list):
        raise TypeError("dependencies have to be a list")
    return listed


def _groups(document: Document) -> dict[str, list[Any]]:
    """Return every list of dependencies that can be asked for, by its normalised name. Lists of one name add up."""
    tool = document.get("tool", {})
    tables = [
        document.get("project", {}).get("optional-dependencies", {}),
        document.get("dependency-groups", {}),
        tool.get("pdm", {}).get("dev-dependencies", {}),
    ]
    for manager in ("uv", "rye"):
        if "dev-dependencies" in tool.get(manager, {}):
            tables.append({"dev": tool[manager]["dev-dependencies"]})
    groups: dict[str, list[Any]] = defaultdict(list)
    for table in tables:
        for name, listed in table.items():
            groups[canonicalize_name(name)] += _entries(listed)
    return dict(groups)


def _refuse_unlockable(path: Path, packages: Sequence[str], origins: Sequence[Origin]) -> None:
    asked = {canonicalize_name(Requirement(text).name) for text in packages}
    for origin in origins:
        if origin.only_index is None and origin.requirement in asked:
            what = f"{path} takes {origin.requirement} from git, a path or a URL"
            why = "a lock holds only files from an index, and the public package of that name may be another"
            raise InputError(what, why, "serve it from an index, or install it in a step instead")
