"""Facts about CUDA, cuDNN, frameworks and bases, read from `data/` as they are needed."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from envbuild.catalog.builds import Row, as_assumed, make_builds, recipe_build
from envbuild.catalog.model import Build, Cuda, Cudnn, CudnnSeries, Framework
from envbuild.catalog.recipe import Axis, Release
from envbuild.errors import InputError
from envbuild.util.files import config_home, tomllib
from envbuild.util.versions import Range, Ver, dotted, starts_with, ver

DATA = Path(__file__).parent / "data"
SHIPPED = DATA / "learned.json"
FORMAT = 1
LEARNED_SECTIONS = ("libraries", "releases", "toolkits")


def overlay_path() -> Path:
    return config_home() / "envbuild" / "learned.json"


@functools.cache
def data_file(name: str) -> dict[str, Any]:
    return tomllib.loads((DATA / f"{name}.toml").read_text(encoding="utf-8"))


@functools.cache
def frameworks() -> dict[str, Framework]:
    found = {}
    for path in sorted((DATA / "frameworks").glob("*.toml")):
        data = data_file(f"frameworks/{path.stem}")
        found[path.stem] = Framework(
            name=path.stem,
            libraries=tuple(data["libraries"]),
            components=tuple(data.get("components", ())),
            uses_cudnn=data.get("uses-cudnn", True),
            cuda_home=data.get("cuda-home", False),
            install_note=data.get("install-note", ""),
            data=data,
        )
    return found


@functools.cache
def framework_index_hosts() -> frozenset[str]:
    """Return the hosts on which the frameworks' makers publish the builds that PyPI lacks."""
    indexes = [framework.data["index"] for framework in frameworks().values() if "index" in framework.data]
    return frozenset(index["url"].split("/")[2] for index in indexes)


@functools.cache
def shipped_axes() -> dict[str, Axis]:
    return {
        name: Axis(name, row["image"], probe=tuple(row.get("probe", ())), **_picked(row, "pattern", "example"))
        for name, row in data_file("axes")["axis"].items()
    }


def _picked(row: Row, *keys: str) -> dict[str, Any]:
    return {key: row[key] for key in keys if key in row}


def base_glibc(base: str) -> Ver | None:
    """The glibc of a well-known base image; (0,) for one that has none."""
    name = base.partition("@")[0].rpartition("/")[2]
    rows = data_file("images")["glibc"]["bases"]
    return next((ver(glibc) for pattern, glibc in rows if re.search(pattern, name)), None)


def read_learned(path: Path) -> dict[str, Any]:
    try:
        learned: dict[str, Any] = json.loads(path.read_bytes())
        if learned["format"] != FORMAT:
            raise ValueError(f"it has format {learned['format']}, and this envbuild reads format {FORMAT}")
        return {section: {key: dict(rows) for key, rows in learned[section].items()} for section in LEARNED_SECTIONS}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        hint = "delete it, then run `envbuild catalog update`"
        raise InputError(f"the catalog file {path} can't be read", str(error), hint) from error


def merge_learned(old: Row, new: Row) -> dict[str, Any]:
    return {
        section: {
            key: {**old[section].get(key, {}), **new[section].get(key, {})} for key in (*old[section], *new[section])
        }
        for section in LEARNED_SECTIONS
    }


class Catalog:
    """The shipped facts, the user's overlay of newer releases, and any facts and recipes from a matrix file."""

    def __init__(
        self, facts: Sequence[Row] = (), learned: Row | None = None, recipes: Sequence[Framework] = ()
    ) -> None:
        self._shipped = read_learned(SHIPPED)  # the releases that the written facts were checked against
        if learned is None:
            learned = self._shipped
            if overlay_path().exists():
                learned = merge_learned(learned, read_learned(overlay_path()))
        self.learned = learned
        self.facts, self.recipes = facts, recipes
        self.frameworks = {**frameworks(), **{it.name: it for it in recipes}}
        self.recipe_build = functools.cache(self._recipe_build)
        self.cuda_data = data_file("cuda")
        self.toolkits: Mapping[str, Mapping[str, str]] = {
            text: {**parts, **self.cuda_data["corrections"].get(text, {})}
            for text, parts in learned["toolkits"].items()
        }
        self.pythons = tuple(map(ver, data_file("images")["python"]["releases"]))
        self.preferred_python = ver(data_file("images")["python"]["preferred"])
        self.builds = functools.cache(self._builds)
        self.cuda = functools.cache(self._cuda)
        self.cudnn = functools.cache(self._cudnn)

    def _builds(self, name: str) -> list[Build]:
        framework = self.frameworks[name]
        if framework.recipe:
            builds = [
                self.recipe_build(framework, release, cuda)
                for release in framework.recipe.releases
                for cuda in self._cudas_of(release)
            ]
            return sorted(builds, key=lambda build: (build.version, build.cuda), reverse=True)
        facts = [*framework.data.get("fact", ()), *(row for row in self.facts if row["framework"] == name)]
        builds = make_builds(framework, self.learned["releases"].get(name, {}), facts)
        checked = self._shipped["releases"].get(name, {})
        stated = {row["source"] for row in self.facts if "cubins" in row}
        return [
            build if build.release in checked or build.sources.get("cubins") in stated else as_assumed(build)
            for build in builds
        ]

    def _cudas_of(self, release: Release) -> list[Ver]:
        if release.cuda is None:
            return [()]
        return [minor for minor in self.cuda_minors if minor in release.cuda] or self.cuda_minors[-1:]

    def _recipe_build(self, framework: Framework, release: Release, cuda: Ver) -> Build:
        return recipe_build(framework, release, self.pythons, cuda)

    def library_versions(self, project: str) -> list[str]:
        return list(self.learned["libraries"].get(project, ()))

    @functools.cached_property
    def cuda_minors(self) -> list[Ver]:
        return sorted({ver(text)[:2] for text in (*self.cuda_data["releases"], *self.toolkits)})

    def _cuda(self, version: Ver) -> Cuda:
        row = self.cuda_data["releases"].get(dotted(version[:2]), {})
        updates = sorted((text for text in self.toolkits if starts_with(ver(text), version)), key=ver)
        toolkit = row["toolkit"] if len(version) == 2 and "toolkit" in row else updates[-1] if updates else None
        has_wheels = any(starts_with(ver(text), version[:2]) for text in self.toolkits)
        return Cuda(
            version,
            known=bool(toolkit) or (bool(row) and not has_wheels),
            driver=ver(row["driver"]) if row else None,
            weak_driver=row.get("weak", False),
            toolkit=toolkit,
            companions={name: row[name] for name in ("nccl", "nvshmem") if name in row},
            on_conda=dotted(version[:2]) in self.cuda_data["conda"]["toolkits"],
            gcc=max(
                (gcc for first, gcc in self.cuda_data["gcc"].items() if row and ver(first) <= version), default=None
            ),
            targets=tuple(self.targets_of(version)),
            assumed=bool(toolkit) and not row,
        )

    @functools.cached_property
    def capabilities(self) -> dict[Ver, tuple[Ver, Ver | None]]:
        """Compute capability -> the first and last CUDA that can target it."""
        rows = self.cuda_data["capabilities"].items()
        return {ver(text): (ver(span[0]), ver(span[1]) if span[1:] else None) for text, span in rows}

    def targets_of(self, cuda: Ver) -> list[Ver]:
        spans = self.capabilities.items()
        return [capability for capability, (first, last) in spans if first <= cuda[:2] <= (last or cuda[:2])]

    def driver_floor(self, cuda: Cuda) -> Ver | None:
        floor = self.cuda_data["floors"].get(str(cuda.version[0]))
        return ver(floor) if floor else cuda.driver

    def last_driver(self, capability: Ver) -> int | None:
        rows = self.cuda_data["last-driver"].items()
        return next((int(branch) for below, branch in rows if capability < ver(below)), None)

    @functools.cached_property
    def _cudnn_series(self) -> list[CudnnSeries]:
        return [
            CudnnSeries(
                Range.parse("cudnn", row["range"]),
                Range.parse("cuda", row["cuda"]),
                ver(row["lowest"]),
                ver(row["highest"]) if "highest" in row else None,
                row.get("weak", False),
                row["source"],
            )
            for row in data_file("cudnn")["series"]
        ]

    @functools.cached_property
    def cudnn_releases(self) -> dict[Ver, dict[int, Ver]]:
        """Oldest first: release -> the CUDA majors that it has a wheel for, with that wheel's glibc."""
        found: dict[Ver, dict[int, Ver]] = {
            ver(text): {} for row in data_file("cudnn")["series"] for text in row.get("releases", ())
        }
        for project, releases in self.learned["libraries"].items():
            if project.startswith("nvidia-cudnn-cu"):
                for text, glibc in releases.items():
                    found.setdefault(ver(text), {})[int(project.rpartition("cu")[2])] = ver(glibc)
        return dict(sorted(found.items()))

    def _cudnn(self, version: Ver) -> Cudnn:
        series = next((series for series in self._cudnn_series if version in series.range), None)
        wheels = self.cudnn_releases.get(version)
        before_wheels = series is not None and version < min(v for v, has in self.cudnn_releases.items() if has)
        on_conda = any(starts_with(version, ver(text)) for text in data_file("cudnn")["conda"])
        assumed = wheels is not None and version[:2] > self._newest_checked_cudnn
        return Cudnn(version, wheels is not None or before_wheels, series, wheels or {}, on_conda, assumed)

    @functools.cached_property
    def _newest_checked_cudnn(self) -> Ver:
        libraries = self._shipped["libraries"]
        return max(
            ver(text)[:2] for name in libraries if name.startswith("nvidia-cudnn-cu") for text in libraries[name]
        )

    def find_cudnn(self, prefix: Ver, cuda_major: int) -> Cudnn:
        """The newest release that starts so, preferring one that has a wheel for this CUDA, or a conda package."""
        matches = [version for version in self.cudnn_releases if starts_with(version, prefix)]
        served = [version for version in matches if cuda_major in self.cudnn_releases[version]]
        served = served or [version for version in matches if self.cudnn(version).on_conda]
        return self.cudnn((served or matches or [prefix])[-1])
