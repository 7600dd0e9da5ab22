"""A checked matrix.toml, turned into what the solver and the suite take."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from envbuild.catalog import Catalog
from envbuild.catalog.checks import RESERVED_NAMES
from envbuild.catalog.gpus import Gpu, find_gpu
from envbuild.config import schema
from envbuild.config.gate import GateSettings, Waiver
from envbuild.config.image import axis_of, image_settings
from envbuild.config.kubernetes import ClusterSettings
from envbuild.config.pyproject import origins_around
from envbuild.config.read import read_toml, validated
from envbuild.config.recipe import load_recipe
from envbuild.config.smoke import SuiteSettings, UserCheck
from envbuild.config.tables import AxisTable, Lines, Table
from envbuild.config.values import Vocabulary, parse_size
from envbuild.errors import InputError
from envbuild.solver.image import ImageSettings
from envbuild.solver.matrix import Axes, Matrix
from envbuild.solver.model import Target
from envbuild.solver.overrides import Override
from envbuild.solver.search import Context, Solver
from envbuild.solver.selector import DataRule, Selector
from envbuild.solver.spec import parse_framework, parse_frameworks
from envbuild.util.files import fingerprint
from envbuild.util.versions import dotted, parse_version, ver

MOST_CELLS = 1_000_000


@dataclass(frozen=True)
class Project:
    path: Path
    catalog: Catalog
    matrix: Matrix
    context: Context
    gpus: Sequence[Gpu]
    suite: SuiteSettings
    gate: GateSettings
    cluster: ClusterSettings
    name: str | None = None
    scratch: str = ""  # names a trial that keeps a lock and results of its own

    @property
    def image_name(self) -> str:
        """The name under which the engine has this project's images. One that has no name is told by its path."""
        return self.name or f"envbuild-{name_for(self.folder)}-{fingerprint(str(self.path.resolve()))[:6]}"

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    @property
    def lock_path(self) -> Path:
        """Other matrix files in one folder each get a lock of their own, so that none drops another's cells."""
        if self.scratch:
            return self.state / "envbuild.lock"
        return self.path.with_name("envbuild.lock" if self._usual else f"envbuild.{self.path.stem}.lock")

    @property
    def state(self) -> Path:
        return state_folder(self.path) / self.scratch

    @functools.cached_property
    def _usual(self) -> bool:
        return self.path.name == "matrix.toml"

    def solver(self) -> Solver:
        return Solver(self.catalog, self.context)


def name_for(folder: Path) -> str:
    """Return a project name that is as like its folder's as an image's name can be."""
    words = re.findall("[a-z0-9]+", folder.resolve().name.lower()[:40])
    return "-".join(word for word in words if word != "envbuild") or "project"


def matrix_file(path: Path) -> Path:
    """Return the matrix file that -f names, which may be a folder that has one."""
    return path / "matrix.toml" if path.is_dir() else path


def state_folder(path: Path) -> Path:
    """Return the folder of a matrix file's results and logs."""
    return path.with_name(".envbuild") / ("" if path.name == "matrix.toml" else path.stem)


def load_project(path: Path, ignored: Collection[str] = ()) -> Project:
    path = matrix_file(path)
    if not os.path.lexists(path):
        raise InputError(f"there is no {path}", hint="`envbuild init` writes one, and -f names another")
    document, text = read_toml(path, schema.FORMAT)
    if "release" in document and "matrix" not in document:
        raise InputError(f"{path} is a recipe, not a matrix file", hint="name a matrix file that has it in `recipes`")
    known, rules = _vocabulary(document, text, path)
    file = validated(schema.MatrixFile, document, text, path, known)

    def when(table: Table) -> Selector:
        return Selector.parse(table.model_dump(), known.gpus, known.recipes)

    includes = tuple(_axes(table, known) for table in file.include)
    matrix = Matrix(_axes(file.matrix, known), tuple(map(when, file.exclude)), includes)
    if (size := sum(axes.size for axes in (matrix.axes, *matrix.includes))) > MOST_CELLS:
        raise InputError(f"{path} has {size:,} cells", f"the limit is {MOST_CELLS:,}", "shorten an axis")
    rules += [DataRule(it.name, when(it), it.message, it.source or path.name, it.level) for it in file.rule]
    image = replace(ImageSettings(), **image_settings(file.image, path))
    context = Context(
        targets=tuple(_target(table, known.gpus) for table in file.target),
        image=replace(image, origins=(*origins_around(path.absolute().parent), *image.origins)),
        overrides=tuple(Override(when(it), image_settings(it, path)) for it in file.override),
        rules=tuple(rules),
        ignored=frozenset(ignored),
        pypi_only=file.solve.pypi_only,
        axes=known.axes,
    )
    selectors = {(str(it), it.gpus or 1, frozenset(it.node_selector)) for it in context.targets}
    if len({key[:2] for key in selectors}) < len(selectors):
        raise InputError(f"{path} has targets that differ only in their node-selector", hint="give each a name")
    catalog = Catalog([_fact(table, path, known) for table in file.fact], recipes=known.recipes)
    waivers = [Waiver(when(it), frozenset(it.checks), it.reason, it.until) for it in file.gate.waive]
    gate = GateSettings(file.gate.slowdown, tuple(waivers))
    return Project(
        path,
        catalog,
        matrix,
        context,
        known.gpus,
        _suite(file.smoke, path, known),
        gate,
        _cluster(file.kubernetes, path),
        file.name,
    )


class _Definitions(Table):
    """What has to be read before the rest of a matrix file can be."""

    recipes: Lines = []
    axis: dict[str, AxisTable] = {}


def _vocabulary(document: Mapping[str, Any], text: str, path: Path) -> tuple[Vocabulary, list[DataRule]]:
    """With the recipes' rules."""
    known, rules = Vocabulary(list(_own_gpus(path, document.get("gpu", [])))), []
    given = {key: document[key] for key in _Definitions.model_fields if key in document}
    table = validated(_Definitions, given, text, path, known)
    known = replace(known, axes={**known.axes, **{name: axis_of(name, it, path) for name, it in table.axis.items()}})
    for name in dict.fromkeys(table.recipes):
        loaded = load_recipe(path.parent / name, known)
        if taken := sorted(loaded.axes.keys() & {*known.axes, *(it.name for it in known.recipes)}):
            raise InputError(f"{path.parent / name} has an axis named {taken[0]!r}", "that name is taken")
        known = replace(known, recipes=(*known.recipes, loaded.framework), axes={**known.axes, **loaded.axes})
        rules += loaded.rules
    return known, rules


def _own_gpus(path: Path, rows: object) -> Iterator[Gpu]:
    for row in rows if isinstance(rows, list) else [rows]:
        try:
            table = schema.GpuTable.model_validate(row)
        except ValidationError:
            continue  # reported with the rest of the file's mistakes
        major, minor = ver(table.capability)
        yield Gpu(table.name, (major, minor), table.source or path.name, table.datacenter)


def _axes(table: schema.AxesTable, known: Vocabulary) -> Axes:
    specs = {str(spec := parse_frameworks(text, known.recipes)): spec for text in dict.fromkeys(table.framework)}
    cuda, cudnn, python = (
        tuple(dict.fromkeys(parse_version(axis, text) for text in getattr(table, axis)))
        for axis in ("cuda", "cudnn", "python")
    )
    extra = tuple((name, tuple(dict.fromkeys(texts))) for name, texts in sorted(table.axes.items()))
    return Axes(tuple(specs.values()), cuda, cudnn, python, extra)


def _target(table: schema.TargetTable, gpus: Sequence[Gpu]) -> Target:
    gpu = find_gpu(table.gpu, gpus) if table.gpu else None
    driver = parse_version("driver", table.driver) if table.driver else None
    return Target(gpu, driver, table.gpus, table.forward_compatibility, table.name, tuple(table.node_selector.items()))


def _cluster(table: schema.KubernetesTable, path: Path) -> ClusterSettings:
    given = table.model_dump(exclude_none=True)
    lists = {key: tuple(given[key]) for key in ("tolerations", "pull_secrets")}
    return ClusterSettings(**{**given, **lists, "patch": path.parent / table.patch if table.patch else None})


def _fact(table: schema.FactTable, path: Path, known: Vocabulary) -> dict[str, Any]:
    spec = parse_framework(table.framework, known.recipes)
    if spec.framework.recipe:
        raise InputError(f"{path} has a [[fact]] about {spec.framework.name}", hint="change its recipe instead")
    row = table.model_dump(by_alias=True, exclude_none=True)
    for axis in ("cuda", "cudnn"):
        if version := parse_version(axis, row.pop(axis, "auto")):
            row[axis] = dotted((*version, 0)[:2])
    if "pythons" in row:
        row["pythons"] = " ".join(dotted((*parse_version("python", text), 0, 0)[:2]) for text in row["pythons"])
    if "cubins" in row:
        row["cubins"] = " ".join(row["cubins"])
    about = {"releases": str(spec.versions), "variant": [dotted(spec.variant)] if spec.variant else []}
    return {**row, **about, "framework": spec.framework.name, "source": table.source or path.name}


def _suite(table: schema.SmokeTable, path: Path, known: Vocabulary) -> SuiteSettings:
    checks: list[UserCheck] = []
    recipes = {command.name: it.name for it in known.recipes if it.recipe for command in it.recipe.commands}
    for row in table.check:
        for name in row.needed:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise InputError(f"the check {row.name!r} names {name}", f"its files must lie in the folder of {path}")
        if row.name in RESERVED_NAMES:
            raise InputError(f"{path} has a check named {row.name!r}", "a built-in check has that name", "rename yours")
        if row.name in recipes:
            raise InputError(f"{path} has a check named {row.name!r}", f"so has the recipe of {recipes[row.name]}")
        if any(check.name == row.name for check in checks):
            raise InputError(f"{path} has two checks named {row.name!r}")
        when = Selector.parse(row.model_dump(), recipes=known.recipes)
        checks.append(UserCheck(row.name, when, row.script, row.arguments, tuple(row.needed), row.timeout))
    memory = parse_size(table.memory) if table.memory else None
    return SuiteSettings(memory, table.timeout, table.cifar10_images, table.cifar10_epochs, tuple(checks), path.parent)
