"""Runs uv to resolve Python packages, under the index settings of the user and of the project."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging import tags
from packaging.utils import BuildTag, parse_wheel_filename
from uv import find_uv_bin

from envbuild.catalog.model import PYPI, Index
from envbuild.errors import MachineError
from envbuild.net.http import Http
from envbuild.net.no_builds import REFUSED_FOLDER, refusing_interpreter
from envbuild.net.pip_settings import read_pip_settings
from envbuild.net.search_path import SearchPath, search_path
from envbuild.net.small_change import answer_from_cache
from envbuild.net.unhashed import PINS_FLAGS, Listings, read_pins
from envbuild.net.uv_failures import require_success, require_whole
from envbuild.net.uv_settings import settings_files, with_metadata
from envbuild.net.wheel_question import (
    LOCAL,
    Metadata,
    UnsatisfiableError,
    Wheel,
    WheelQuestion,
    image_tags,
)
from envbuild.solver.demands import PackageIndex
from envbuild.util.files import tomllib
from envbuild.util.versions import dotted

# The glibc minors for which uv has a --python-platform.
_GLIBC_MINORS = (17, 28, *range(31, 41))


# An image sets the first two for its users, and the last would send every package to the default index.
_NOT_FOR_RESOLVING = ("UV_CONSTRAINT", "UV_TORCH_BACKEND", "UV_NO_SOURCES")


class Uv:
    """The uv program, run in a project's folder so that it finds that project's settings."""

    def __init__(self, http: Http, folder: Path) -> None:
        self.http = http
        self.folder = folder
        self._listings = Listings(http)
        self.search_path = functools.cache(self._search_path)

    def _run(self, *arguments: str, variables: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
        """Run `uv pip compile`. A variable that is given as empty is unset."""
        command = [find_uv_bin(), "pip", "compile", *arguments, "--no-header", "--color=never"]
        command += ["--no-python-downloads", "--no-build-isolation", "--python", str(refusing_interpreter())]
        environment = {**os.environ, **dict.fromkeys(_NOT_FOR_RESOLVING, ""), **(variables or {})}
        environment = {name: value for name, value in environment.items() if value}
        return subprocess.run(
            command, input="", capture_output=True, text=True, errors="replace", cwd=self.folder, env=environment
        )

    def _configured_urls(self, *arguments: str, variables: Mapping[str, str] | None = None) -> list[str]:
        """Return the indexes of uv's own settings, the default one first."""
        done = self._run("-", "--emit-index-url", "--offline", "--quiet", *arguments, variables=variables)
        if done.returncode:
            raise MachineError("uv can't read its settings", done.stderr)
        return [url.rstrip("/") for url in re.findall(r"^--(?:extra-)?index-url (\S+)", done.stdout, re.MULTILINE)]

    @functools.cached_property
    def _pypi_url(self) -> str:
        """The index that uv uses when it has no settings at all."""
        unset = {name: "" for name in os.environ if name.startswith("UV_") and "CACHE" not in name}
        return self._configured_urls("--no-config", variables=unset)[0]

    def _search_path(self, project_indexes: tuple[PackageIndex, ...]) -> SearchPath:
        """Return the indexes to search for such a project. Their logins are handed to the HTTP client."""
        project = list(map(self.mirrored, project_indexes))
        path = search_path(self._configured_urls(), project, read_pip_settings(), lambda url: url == self._pypi_url)
        for name, url in self.named_indexes.items():
            self._remember(name, url)
        for index in path.indexes:
            self._remember(index.name, index.url)
        return path

    def mirrored(self, index: PackageIndex) -> PackageIndex:
        """Return a project's index, at the address that UV_INDEX gives to its name if it gives one."""
        index = index._replace(url=_indexes_in_environment().get(index.name, index.url).rstrip("/"))
        self._remember(index.name, index.url)
        return index

    @property
    def index_urls(self) -> list[str]:
        """The addresses of the user's indexes without their logins, the default one first. Flat ones are left out."""
        path = self.search_path(())
        if path.default is None:
            raise MachineError("there is no package index to ask", "pip's settings have no-index")
        return [self.http.remember_login(index.url) for index in (path.default, *path.extras) if not index.flat]

    def _remember(self, name: str, url: str) -> None:
        """Give the HTTP client an index's login, from uv's variables for its name or else from its address."""
        variable = "UV_INDEX_" + re.sub(r"\W", "_", name).upper()
        username = os.environ.get(f"{variable}_USERNAME", "")
        password = os.environ.get(f"{variable}_PASSWORD", "")
        self.http.remember_login(url, (username, password) if username or password else None)

    @functools.cached_property
    def named_indexes(self) -> dict[str, str]:
        """The address of each index that has a name in uv's settings."""
        named: dict[str, str] = {}
        for path in settings_files(self.folder):
            with contextlib.suppress(OSError, ValueError):  # uv itself reports a broken file
                settings = tomllib.loads(path.read_text(encoding="utf-8"))
                if path.name == "pyproject.toml":
                    settings = settings.get("tool", {}).get("uv", {})
                tables = settings.get("index", ())
                named |= {table["name"]: table["url"] for table in tables if {"name", "url"} <= set(table)}
        return named | _indexes_in_environment()

    def address(self, index: Index) -> str:
        """Return the address of a framework's own index. A uv index of the same name stands in for it."""
        return self.named_indexes.get(index.name, index.url)

    def resolve(self, question: WheelQuestion) -> dict[str, list[Wheel]]:
        """Return each package's usable wheels, best first. Raises UnsatisfiableError if there is no solution."""
        if self._may_use_old_pages(question) and (answer := answer_from_cache(question, self._resolve)):
            return answer
        return self._resolve(question)

    def _may_use_old_pages(self, question: WheelQuestion) -> bool:
        """Tell whether a question has one index. With several, a page that uv lacks would send it on to the next."""
        has_one_index = len(self.search_path(question.project_indexes).indexes) == 1 and not question.origins
        return has_one_index and bool(question.preferences) and not question.refresh

    def _resolve(self, question: WheelQuestion) -> dict[str, list[Wheel]]:
        with tempfile.TemporaryDirectory(prefix="envbuild-") as folder:
            scratch = Path(folder)
            packages, rest = self._take_unhashed(question, scratch)
            if rest:
                packages += tomllib.loads(self._compile(rest, scratch / "pylock.toml")).get("packages", [])
        packages.sort(key=operator.itemgetter("name"))
        best_first = image_tags(question.python, question.glibc, question.platform)
        rank = {tag: place for place, tag in enumerate(best_first)}
        return {package["name"]: self._wheels(package, rank, question, scratch) for package in packages}

    def _take_unhashed(
        self, question: WheelQuestion, scratch: Path
    ) -> tuple[list[dict[str, Any]], WheelQuestion | None]:
        """Return the solution's packages for which the index gives no hashes, and a question for any others."""
        doubtful_indexes = self._indexes_that_may_lack_hashes(question)
        if not doubtful_indexes:
            return [], question
        pins = read_pins(self._compile(question, scratch / "pins.txt", *PINS_FLAGS))
        unhashed = self._listings.unhashed_packages(pins, doubtful_indexes, question.as_of, question.undated)
        if not unhashed:
            return [], replace(question, refresh=False)

        others = [pin for pin in pins if pin.name not in unhashed]
        # An origin binds only a package that is asked for by name, as all of these now are.
        origins = self.origins_of(question)
        followed = [
            pin.name for pin in others if pin.name in origins and self._listings.index_of(pin, [origins[pin.name]])
        ]
        rest = replace(
            question,
            requirements=[pin.requirement for pin in others],
            dependencies=False,
            refresh=False,
            index=None,
            origins={name: origins[name] for name in followed},
            preferences={pin.name: pin.version for pin in others if pin.version},  # An override replaces a requirement.
        )
        return list(unhashed.values()), rest if others else None

    def _indexes_that_may_lack_hashes(self, question: WheelQuestion) -> list[PackageIndex]:
        """List a question's indexes, but for PyPI, a mirror that has its hashes, and folders on this machine."""
        searched = [index for index in self.search_path(question.project_indexes).indexes if index.is_remote]
        origins = [index for index in self.origins_of(question).values() if index.is_remote]
        mirrors = [index for index in searched if index.url == self._pypi_url or self._listings.mirrors_hashes(index)]
        return [index for index in dict.fromkeys([*origins, *searched]) if index not in mirrors]

    def _compile(self, question: WheelQuestion, output: Path, *flags: str) -> str:
        """Put a question to uv, and return its answer. `output` is in a scratch folder; its name sets the format."""
        scratch = output.parent
        variables = self.search_path(question.project_indexes).uv_variables(question.pools_indexes)
        variables[REFUSED_FOLDER] = str(scratch)
        if question.metadata:
            variables |= with_metadata(list(map(_metadata_table, question.metadata)), scratch)
        if question.preferences:
            output.write_text(_earlier_answer(question.preferences, output), encoding="utf-8")
        arguments = self._arguments(question, scratch)
        done = self._run(*arguments, *flags, "--output-file", str(output), variables=variables)
        require_success(done, scratch)
        answer = output.read_text(encoding="utf-8")
        require_whole(answer)
        return answer

    def _arguments(self, question: WheelQuestion, scratch: Path) -> list[str]:
        """Write a question into files in `scratch`, and return the arguments that put it to uv."""
        project: dict[str, Any] = {
            "project": {"name": "envbuild-cell", "version": "0", "dependencies": list(question.requirements)}
        }
        project["tool"] = {"uv": self._sources(question)}
        (scratch / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
        # Where uv knows no such glibc, take the next one up, and _wheels drops the files that are too new.
        glibc_minor = next((minor for minor in _GLIBC_MINORS if (2, minor) >= question.glibc), _GLIBC_MINORS[-1])
        arguments = [str(scratch / "pyproject.toml"), *_file_limits(question)]
        arguments += ["--python-version", dotted(question.python)]
        arguments += ["--python-platform", f"{question.platform.machine}-manylinux_2_{glibc_minor}"]
        local_wheels = [f"{name} @ {path.as_uri()}" for name, path in question.local_wheels.items()]
        lists = {
            "constraints": [*question.constraints, *local_wheels],
            "overrides": question.overrides,
            "excludes": question.excludes,
        }
        for option, lines in lists.items():
            if lines:
                (scratch / f"{option}.txt").write_text("\n".join(lines), encoding="utf-8")
                arguments += [f"--{option}", str(scratch / f"{option}.txt")]
        flags = {
            "--no-deps": not question.dependencies,
            "--deps": question.dependencies,  # whatever the settings of `uv pip` say
            "--refresh": question.refresh,
            "--offline": question.offline,
            "--no-index": self.search_path(question.project_indexes).default is None,
        }
        return [*arguments, *(flag for flag, is_set in flags.items() if is_set)]

    def origins_of(self, question: WheelQuestion) -> dict[str, PackageIndex]:
        """Return the one index of each package that has one. The user's choice beats the framework's own index."""
        origins = {}
        if framework_index := question.index:
            origin = PackageIndex(self.address(framework_index), framework_index.name, framework_index.flat)
            origins = dict.fromkeys(framework_index.projects, origin)
            self._remember(origin.name, origin.url)
        origins |= {name: self.mirrored(index) for name, index in question.origins.items()}
        return {name: index for name, index in origins.items() if name not in question.local_wheels}

    def _sources(self, question: WheelQuestion) -> dict[str, Any]:
        """Return the tables of a pyproject.toml that tie each package to its origin."""
        origins = self.origins_of(question)
        names = {index: index.name or f"envbuild-{number}" for number, index in enumerate(origins.values())}
        tables = [
            {"name": name, "url": index.url, "explicit": True, "format": "flat" if index.flat else "simple"}
            for index, name in names.items()
        ]
        return {"index": tables, "sources": {package: {"index": names[index]} for package, index in origins.items()}}

    def _wheels(
        self, package: Mapping[str, Any], rank: Mapping[tags.Tag, int], question: WheelQuestion, scratch: Path
    ) -> list[Wheel]:
        """Return the wheels of a package in uv's answer that the image can use, in the order that pip prefers.

        Failing those, return its sdist if it may be built.
        """
        name = package["name"]
        if path := question.local_wheels.get(name):
            return [Wheel(name, package["version"], path.name, path.as_uri(), None, None, LOCAL)]
        ranked: list[tuple[tuple[int, BuildTag, str], Wheel]] = []
        for file in package.get("wheels", ()) if not question.wants_source(name) else ():
            wheel = self._offered(package, file, question, scratch)
            _, _, build, wheel_tags = parse_wheel_filename(wheel.filename)
            if places := [rank[tag] for tag in wheel_tags if tag in rank]:
                preference = (-min(places), build, wheel.filename)
                ranked.append((preference, wheel))
        if ranked:
            ranked.sort(key=operator.itemgetter(0), reverse=True)
            return [wheel for _, wheel in ranked]
        if "sdist" in package and question.allows_source(name):
            return [self._offered(package, package["sdist"], question, scratch)]
        raise UnsatisfiableError(
            f"{name} {package.get('version', '')} has no wheel for Python "
            f"{dotted(question.python[:2])} on glibc {dotted(question.glibc)}"
        )

    def _offered(
        self, package: Mapping[str, Any], file: Mapping[str, Any], question: WheelQuestion, scratch: Path
    ) -> Wheel:
        """Return one file of a package in uv's answer."""
        url = file.get("url") or (scratch / file["path"]).resolve().as_uri()
        return Wheel(
            name=package["name"],
            version=package["version"],
            filename=file.get("name") or unquote(urlsplit(url).path.rpartition("/")[2]),
            url=url,
            size=file.get("size"),
            sha256=file.get("hashes", {}).get("sha256"),
            index=self._index_name(package["name"], url, question),
            uploaded=file["upload-time"].date() if "upload-time" in file else None,
        )

    def _index_name(self, project: str, url: str, question: WheelQuestion) -> str:
        """Return the name under which the lock notes a file's index. One with no name counts as a mirror of PyPI."""
        origin = self.origins_of(question).get(project)
        if origin and origin.name:
            return origin.name
        default = self.search_path(question.project_indexes).default
        default_url = self.http.remember_login(default.url) if default else None
        for name, address in self.named_indexes.items():
            without_login = self.http.remember_login(address).rstrip("/")
            if without_login != default_url and urlsplit(without_login).netloc == urlsplit(url).netloc:
                return name
        return PYPI


def _earlier_answer(preferences: Mapping[str, str], output: Path) -> str:
    """Return a text for uv's output file that has these versions. uv keeps to what it finds there if it can."""
    if output.suffix == ".txt":
        return "".join(f"{name}=={version}\n" for name, version in preferences.items())
    packages = [{"name": name, "version": version} for name, version in preferences.items()]
    return tomli_w.dumps({"lock-version": "1.0", "created-by": "envbuild", "packages": packages})


def _metadata_table(metadata: Metadata) -> dict[str, object]:
    """Return an entry of uv's `dependency-metadata`."""
    table: dict[str, object] = {
        "name": metadata.name,
        "version": metadata.version,
        "requires-dist": list(metadata.requires),
        "provides-extra": list(metadata.extras),
    }
    return table | ({"requires-python": metadata.python} if metadata.python else {})


def _file_limits(question: WheelQuestion) -> list[str]:
    """Return the arguments that limit files by their kind and by their date."""
    arguments = [f"--only-binary={name}" for name in question.only_binary]
    arguments += [f"--no-binary={name}" for name in question.no_binary]
    if question.as_of:
        arguments.append(f"--exclude-newer={question.as_of}T23:59:59Z")
        arguments += [f"--exclude-newer-package={name}=false" for name in dict.fromkeys(question.undated)]
    return arguments


def _indexes_in_environment() -> dict[str, str]:
    """Return the indexes that uv's variables give as NAME=URL."""
    listed = f"{os.environ.get('UV_INDEX', '')} {os.environ.get('UV_DEFAULT_INDEX', '')}"
    return dict(re.findall(r"(?:^|\s)([\w.-]+)=(\S+)", listed))
