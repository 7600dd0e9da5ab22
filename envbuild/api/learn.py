"""Learn releases from an index's file lists and the METADATA inside its wheels."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from packaging.version import Version

from envbuild.catalog import FORMAT, LEARNED_SECTIONS, frameworks
from envbuild.catalog.builds import Row
from envbuild.catalog.model import Framework
from envbuild.catalog.nvidia import TOOLKIT, applicable, read_needs, toolkit_components
from envbuild.errors import MachineError
from envbuild.net.http import Http, NotFoundError
from envbuild.net.simple import ListedWheel, list_wheels
from envbuild.net.wheelinfo import UNREADABLE, NoRangesError, read_remote
from envbuild.util.files import write_text
from envbuild.util.pools import thread_pool
from envbuild.util.versions import Ver, dotted, ver

FIRST_WHEEL_MAJOR = 11
Listing = Mapping[Version, Sequence[ListedWheel]]


class Learner:
    """File lists are always read again; a wheel's metadata only if `known` lacks its release."""

    def __init__(self, http: Http, index_url: str, known: Row) -> None:
        self.http, self.index_url, self.known = http, index_url, known

    def learn(self) -> dict[str, Any]:
        with thread_pool(6) as pool:
            listing = self._list(TOOLKIT)
            toolkits = dict(zip(map(str, listing), pool.map(self._toolkit, listing, listing.values()), strict=True))
            newest = max((ver(text)[0] for text in (*toolkits, *self.known["toolkits"])), default=FIRST_WHEEL_MAJOR)
            majors = range(FIRST_WHEEL_MAJOR, newest + 1)
            projects = [f"nvidia-{name}-cu{major}" for name in ("cudnn", "nccl", "nvshmem") for major in majors]
            libraries = dict(zip(projects, pool.map(self._library, projects), strict=True))
            releases = {name: self._releases(framework, majors, pool) for name, framework in frameworks().items()}
        return {"libraries": {k: v for k, v in libraries.items() if v}, "releases": releases, "toolkits": toolkits}

    def _list(self, project: str) -> Listing:
        return list_wheels(self.http, self.index_url, project)

    def _requires(self, wheels: Sequence[ListedWheel]) -> list[str]:
        wheel = wheels[0]
        try:
            return read_remote(self.http, wheel.url, wheel.size).requires
        except UNREADABLE as error:
            raise MachineError(f"{wheel.url} is not a readable wheel", str(error)) from error
        except NoRangesError:
            try:
                headers = self.http.get(f"{wheel.url}.metadata").text.partition("\n\n")[0]
            except NotFoundError as error:
                why = "the index serves neither byte ranges nor separate metadata files"
                raise MachineError(f"can't read the metadata of {wheel.url}", why) from error
            return [line[14:].strip() for line in headers.splitlines() if line.startswith("Requires-Dist:")]

    def _toolkit(self, version: Version, wheels: Sequence[ListedWheel]) -> Row:
        return self.known["toolkits"].get(str(version)) or toolkit_components(self._requires(wheels))

    def _library(self, project: str) -> dict[str, str]:
        return {
            str(version): dotted(min(wheel.glibc for wheel in wheels))
            for version, wheels in self._list(project).items()
            if not wheels[0].yanked
        }

    def _releases(self, framework: Framework, majors: range, pool: ThreadPoolExecutor) -> dict[str, Row]:
        data = framework.data
        per_major = data.get("plugin") or (data["project"] if "{major}" in data["project"] else None)
        split = {major: self._list(per_major.format(major=major)) for major in majors} if per_major else {}
        main = {} if per_major == data["project"] else self._list(data["project"])
        versions = sorted(
            v for v in {*main, *(v for found in split.values() for v in found)} if v >= Version(data["since"])
        )
        rows = pool.map(lambda version: self._release(framework, version, main.get(version, ()), split), versions)
        return {str(version): row for version, row in zip(versions, rows, strict=True) if row}

    def _release(
        self, framework: Framework, version: Version, main: Sequence[ListedWheel], split: Mapping[int, Listing]
    ) -> Row | None:
        if "plugin" in framework.data and not main:
            return None
        parts = dict(_parts(version, split, may_lag="plugin" in framework.data))
        if not parts and any(earlier < version for listing in split.values() for earlier in listing):
            return None  # its plugins aren't out yet
        compiled = [wheel for _, wheels in parts.values() for wheel in wheels] or list(main)
        known = self.known["releases"].get(framework.name, {}).get(str(version), {})
        pythons = _pythons(compiled) or known.get("pythons") or _pythons(_oldest(split))
        row = {**known, "pythons": pythons, "glibc": dotted(max(wheel.glibc for wheel in compiled))}
        row.pop("yanked", None)
        if all(wheel.yanked for wheel in main or compiled):
            row["yanked"] = True
        builds = {build.get("major"): dict(build) for build in known.get("builds", ())}
        for major in parts if split else [None]:
            part, wheels = parts[major] if major else (version, ())
            if major not in builds:
                requires = [line for files in (main, wheels) if files for line in self._requires(files)]
                oldest = ver(pythons.split()[0])
                builds[major] = _build(framework, requires, oldest, major, part if part != version else None)
                numpy = [str(found.specifier) for found in applicable(requires, oldest) if found.name == "numpy"]
                row["numpy"] = ",".join(filter(None, numpy))
            builds[major].pop("pythons", None)
            if wheels and _pythons(wheels) != pythons:
                builds[major]["pythons"] = _pythons(wheels)
        return {**row, "builds": list(builds.values())}


def _parts(
    version: Version, split: Mapping[int, Listing], may_lag: bool
) -> Iterator[tuple[int, tuple[Version, Sequence[ListedWheel]]]]:
    """For each CUDA major, the release of the compiled part that goes with this one."""
    lags = may_lag and not any(version in listing for listing in split.values())
    for major, listing in split.items():
        earlier = [other for other in listing if other < version] if lags and listing and max(listing) > version else []
        if part := version if version in listing else max(earlier, default=None):
            yield major, (part, listing[part])


def _oldest(split: Mapping[int, Listing]) -> Sequence[ListedWheel]:
    """A pure-Python release from before the plugins takes its Pythons from the first of them."""
    return min(((v, wheels) for listing in split.values() for v, wheels in listing.items()), key=lambda pair: pair[0])[
        1
    ]


def _pythons(wheels: Sequence[ListedWheel]) -> str:
    return " ".join(map(dotted, sorted({wheel.python for wheel in wheels if wheel.python})))


def _build(
    framework: Framework, requires: Sequence[str], python: Ver, major: int | None, plugin: Version | None
) -> dict[str, Any]:
    needs = read_needs(requires, python, [extra.format(major=major) for extra in framework.data.get("extras", ())])
    build = {"major": major, "plugin": plugin and str(plugin), "hard": any(need.hard for need in needs.values())}
    return {k: v for k, v in build.items() if v} | {"needs": {name: need.specifier for name, need in needs.items()}}


def difference(old: Row, new: Row) -> dict[str, Any]:
    """What `new` adds to or changes in `old`, in the same shape."""
    return {
        section: {
            key: changed
            for key, rows in new[section].items()
            if (changed := {name: row for name, row in rows.items() if old[section].get(key, {}).get(name) != row})
        }
        for section in LEARNED_SECTIONS
    }


def write_learned(path: Path, learned: Row) -> None:
    """JSON with one release to a line, so that a diff of it reads well."""

    def block(rows: Row, depth: int) -> str:
        if not depth or not rows:
            return json.dumps(rows, sort_keys=True)
        return "{\n" + ",\n".join(f"{json.dumps(key)}: {block(row, depth - 1)}" for key, row in rows.items()) + "\n}"

    sections = [f'"{name}": {block(learned[name], 1 if name == "toolkits" else 2)}' for name in LEARNED_SECTIONS]
    write_text(path, f'{{\n"format": {FORMAT},\n' + ",\n".join(sections) + "\n}\n")


def describe(old: Row, new: Row) -> list[str]:
    """The difference for people: "+" before what is new, and "~" before what has changed."""
    changed = difference(old, new)
    lines = [f"{'~' if name in old['toolkits'] else '+'} CUDA {name}" for name in changed["toolkits"]]
    for project, versions in changed["libraries"].items():
        lines += [f"+ {project} {version}" for version in versions]
    for name, releases in changed["releases"].items():
        for version, row in releases.items():
            if before := old["releases"].get(name, {}).get(version):
                keys = [key for key in sorted({*before, *row}) if before.get(key) != row.get(key)]
                moves = [
                    key if key == "builds" else f"{key} {before.get(key, 'no')} -> {row.get(key, 'no')}" for key in keys
                ]
                lines.append(f"~ {name} {version}: {'; '.join(moves)}")
            else:
                lines.append(f"+ {name} {version}: Python {row['pythons']}")
    return lines
