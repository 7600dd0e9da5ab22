"""The settings of one cell's image, and how those of a recipe, the matrix, its overrides and its axes add up."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from envbuild.catalog import base_glibc
from envbuild.catalog.model import Build
from envbuild.catalog.platform import AMD64, Platform
from envbuild.catalog.recipe import Axis, Settings
from envbuild.solver.demands import Hashed, Origin, PackageIndex
from envbuild.solver.variables import extended
from envbuild.util.versions import Ver

DEFAULT_BASE = "debian:bookworm-slim"
PLACEHOLDER = re.compile(r"\{(version|cuda_major|cuda_minor|value)\}")
_DEMANDS = ("indexes", "origins", "hashes", "constraints", "replacements", "exclusions", "pythons")
_SETS = ("packages", "apt", "conda", "conda_omit", "binaries", "files", *_DEMANDS)
_SEQUENCES = ("steps", "dockerfile")
_FILLED = ("base", "flavour", "gcc", "packages", "apt", "conda", "sources")


class Source(NamedTuple):
    """An archive by its sha256, at an address or on the package index, or a git commit."""

    name: str
    url: str = ""
    pypi: str = ""
    sha256: str = ""
    git: str = ""
    commit: str = ""


class Step(NamedTuple):
    run: str
    gpu: bool = False
    network: bool = False


class Named(NamedTuple):
    """A file or folder, as the file in `folder` names it."""

    folder: Path
    name: str


@dataclass(frozen=True, eq=False)
class ImageSettings:
    platform: Platform = AMD64
    base: str = DEFAULT_BASE
    glibc: Ver | None = None  # None if the base is not one that the catalog knows
    packages: tuple[str, ...] = ()
    apt: tuple[str, ...] = ()
    compilers: bool = True
    env: Mapping[str, str] = field(default_factory=dict)
    conda: tuple[str, ...] = ()
    conda_omit: tuple[str, ...] = ()
    flavour: str = "runtime"
    gcc: str = ""
    sources: tuple[Source, ...] = ()
    steps: tuple[Step, ...] = ()
    files: tuple[Named, ...] = ()
    dockerfile: tuple[str, ...] = ()
    templates: Path | None = None
    binaries: tuple[str, ...] = ()
    lasting: tuple[str, ...] = ()  # the variables of `env` that Python sets again in an empty environment
    axes: tuple[tuple[Axis, str], ...] = ()
    partner: Build | None = None  # a second framework
    # The rest comes from the user's dependency files.
    indexes: tuple[PackageIndex, ...] = ()  # to look in for any package
    origins: tuple[Origin, ...] = ()
    hashes: tuple[Hashed, ...] = ()
    constraints: tuple[str, ...] = ()  # limits on packages, should anything need them
    replacements: tuple[str, ...] = ()  # requirements that take the place of all others on their package
    exclusions: tuple[str, ...] = ()  # packages that are left out whatever needs them
    pythons: tuple[str, ...] = ()  # the requires-python of each pyproject.toml

    @property
    def devel(self) -> bool:
        return self.flavour == "devel"

    @property
    def axis_values(self) -> dict[str, str]:
        return {axis.name: value for axis, value in self.axes}

    @property
    def settings(self) -> Settings:
        """Those that are not the defaults."""
        plain = ImageSettings()
        return {it.name: value for it in fields(self) if (value := getattr(self, it.name)) != getattr(plain, it.name)}


def layered(layers: Iterable[Settings]) -> ImageSettings:
    """Lists add up, and other values replace. So does a source, one of the same name."""
    image = ImageSettings()
    for settings in layers:
        changes = dict(settings)
        for key in (*_SETS, "lasting"):
            changes[key] = tuple(dict.fromkeys([*getattr(image, key), *changes.get(key, ())]))
        for key in _SEQUENCES:
            changes[key] = (*getattr(image, key), *changes.get(key, ()))
        changes["sources"] = tuple({it.name: it for it in (*image.sources, *changes.get("sources", ()))}.values())
        changes["env"] = extended(image.env, changes.get("env", {}))
        if "base" in changes:
            changes.setdefault("glibc", None)
        image = replace(image, **changes)
    return replace(image, glibc=image.glibc or base_glibc(image.base))


def has_placeholders(settings: Settings) -> bool:
    return any(PLACEHOLDER.search(repr(settings.get(key))) for key in _FILLED)


def filled(settings: Settings, names: Mapping[str, object]) -> Settings:
    """Steps and Dockerfiles are never touched, and variables only by an axis."""

    def fill(value: Any) -> Any:
        if isinstance(value, str):
            return PLACEHOLDER.sub(lambda found: str(names.get(found[1], found[0])), value)
        return Source(*map(fill, value)) if isinstance(value, Source) else tuple(map(fill, value))

    changes = {key: fill(settings[key]) for key in _FILLED if key in settings}
    if "value" in names and "env" in settings:
        changes["env"] = {name: text.replace("{value}", str(names["value"])) for name, text in settings["env"].items()}
    return {**settings, **changes}
