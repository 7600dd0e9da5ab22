"""The packages that a user's requirements.txt or pyproject.toml asks for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from envbuild.config.read import read_text, read_toml
from envbuild.errors import InputError, did_you_mean
from envbuild.solver.spec import check_requirement

_INCLUDE = re.compile(r"(?:-r|--requirement)[\s=]*(\S.*)")
_HASH = re.compile(r"\s--hash[\s=]\S+")
_WITHOUT_EFFECT = ("--require-hashes", "--prefer-binary", "--only-binary")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host", "--no-index")


def read_requirements(folder: Path, named: str) -> list[str]:
    """`pyproject.toml[train,dev]` takes in those extras or dependency groups."""
    name, _, extras = named.removesuffix("]").partition("[") if named.endswith("]") else (named, "", "")
    path, parts = folder / name, [it.strip() for it in extras.split(",") if it.strip()]
    if path.suffix == ".toml":
        found = list(_of_project(path, parts))
    elif parts:
        raise InputError(f"{named} names extras, which only a pyproject.toml has")
    else:
        found = list(_of_list(path, ()))
    for place, text in found:
        try:
            check_requirement(text)
        except ValueError as error:
            raise InputError(f"{place} can't be used", str(error), "install it in a step instead") from None
    return [text for _, text in found]


def _of_list(path: Path, above: tuple[Path, ...]) -> Iterator[tuple[str, str]]:
    if path.resolve() in above:
        raise InputError(f"{path} includes itself")
    pending = ""
    for number, raw in enumerate([*read_text(path).split("\n"), ""], 1):
        line = pending + re.sub(r"(^|\s)#.*", "", raw).rstrip()
        pending = line[:-1] if line.endswith("\\") else ""
        line, place = _HASH.sub("", line).strip(), f"line {number} of {path}"
        if pending or not line or line.startswith(_WITHOUT_EFFECT):
            continue
        if included := _INCLUDE.fullmatch(line):
            yield from _of_list(path.parent / included[1], (*above, path.resolve()))
        elif line.startswith("-"):
            option = re.split(r"[\s=]", line)[0]
            why = "indexes come from your uv settings" if option in _INDEX_OPTIONS else "only packages and -r are read"
            raise InputError(f"{place} has {option}, which can't be used", why)
        else:
            yield place, line


def _of_project(path: Path, extras: list[str]) -> Iterator[tuple[str, str]]:
    document = read_toml(path)[0]
    try:
        project = document.get("project", {})
        if not extras and (not project or "dependencies" in project.get("dynamic", ())):
            why = "they must stand in the file itself, under [project]"
            raise InputError(f"{path} doesn't list its dependencies", why, "name a requirements.txt instead")
        groups = {**document.get("dependency-groups", {}), **project.get("optional-dependencies", {})}
        wanted = [*project.get("dependencies", ()), *({"include-group": extra} for extra in extras)]
        yield from ((f"a dependency in {path}", text) for text in _flat(path, wanted, groups, project, set()))
    except (AttributeError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not a valid pyproject.toml", f"{type(error).__name__}: {error}") from None


def _flat(
    path: Path, wanted: list[Any], groups: Mapping[str, Any], project: Mapping[str, Any], seen: set[str]
) -> Iterator[str]:
    own = re.sub(r"[-_.]+", "[-_.]+", re.sub(r"[^\w.-]", "", project.get("name", "")))
    for item in wanted:
        if isinstance(item, str) and not (own and re.fullmatch(rf"{own}\s*\[.*\]", item.strip(), re.IGNORECASE)):
            yield item
            continue
        for name in (
            re.findall(r"[\w.-]+", item.partition("[")[2]) if isinstance(item, str) else [item["include-group"]]
        ):
            if name not in groups:
                raise InputError(f"{path} has no extra or group {name!r}{did_you_mean(name, groups)}")
            if name not in seen:
                seen.add(name)
                yield from _flat(path, list(groups[name]), groups, project, seen)
