# mypy: disable-error-code="valid-type"
"""A recipe file: its shape, and the framework, axes and rules that it gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from packaging.version import Version
from pydantic import Field, model_validator

from envbuild.catalog.model import Framework, unread_recipe
from envbuild.catalog.recipe import KERNELS, Axis, AxisCondition, Command, Limit, Recipe, Release, Settings
from envbuild.config import tables, values
from envbuild.config.image import axis_of, image_settings
from envbuild.config.read import read_toml, validated
from envbuild.config.tables import AxisTable, CommandTable, ImageTable, RuleTable, Table
from envbuild.config.values import Tables, Vocabulary, one_or_more
from envbuild.errors import InputError
from envbuild.solver.selector import DataRule
from envbuild.solver.spec import framework_names
from envbuild.util.versions import Range

FORMAT = 1
Library = Literal[
    "cuda-runtime", "cublas", "cufft", "curand", "cusolver", "cusparse", "cuda-nvrtc", "cuda-cupti", "nccl"
]
AdapterCheck = Literal[
    "compile", "conv", "conv-variants", "pooling", "matmul", "fft", "lstm", "float16", "bfloat16", "jit",
    "cudnn-used", "cifar10", "shared-device", "multi-gpu",
]  # fmt: skip
Versions: Any = one_or_more(values.RELEASE, 1)
Capabilities = one_or_more(values.version_range("capability"), 1)
_THE_SUITES = ("libraries", "architectures", "clean-env", "build", "suite")
_THE_ADAPTERS = ("versions", "gpu-visible", "cpu-only")


class ReleaseTable(tables.AxisConditions):
    version: Versions
    """One, or several that have all else in common."""
    cuda: tables.CudaRanges | None = None
    """Such as ">=9.2,<11". Left out, the framework computes on the CPU alone."""
    cudnn: tables.CudnnRanges | None = None
    """Left out, its images have no cuDNN."""
    python: tables.PythonRanges | None = None
    gpu: Capabilities | None = None
    """Compute capabilities, such as ">=3.5"."""
    image: ImageTable = ImageTable()
    """More settings for these releases."""


class AdapterTable(Table):
    file: values.INSIDE
    """A Python file with one subclass of smoke.recipe.Adapter."""
    checks: list[AdapterCheck]
    """The suite's checks that it serves."""
    files: tables.Paths = []

    @model_validator(mode="after")
    def _computes(self) -> AdapterTable:
        if not set(KERNELS) & set(self.checks):
            raise ValueError(f"its checks must have one of {', '.join(KERNELS)}")
        return self


class CheckTable(CommandTable):
    numerical: bool = False
    """It holds computed results against known ones, and says on which device they were computed."""
    gpu_only: bool = False
    """Leave it out of runs on the CPU."""


class RecipeFile(Table):
    format: Literal[1] = 1
    name: values.LETTERS
    libraries: list[Library] = []
    """CUDA's libraries that it needs, beside the runtime and cuDNN."""
    release: Tables[ReleaseTable] = Field(min_length=1)
    image: ImageTable = ImageTable()
    adapter: AdapterTable | None = None
    check: Tables[CheckTable] = []
    """Commands that report in the suite's JSON lines."""
    axis: dict[str, AxisTable] = {}
    rule: Tables[RuleTable] = []
    """Rules for this framework's cells."""


@dataclass(frozen=True)
class Loaded:
    framework: Framework
    axes: dict[str, Axis]
    rules: list[DataRule]


def load_recipe(path: Path, known: Vocabulary) -> Loaded:
    document, text = read_toml(path, FORMAT)
    named = unread_recipe(str(document.get("name")))
    own = document["axis"] if isinstance(document.get("axis"), dict) else {}
    axes = {**known.axes, **{name: Axis(name, {}) for name in own}}
    file = validated(RecipeFile, document, text, path, replace(known, recipes=(*known.recipes, named), axes=axes))
    if file.name in framework_names(known.recipes) or file.name in axes:
        raise InputError(f"{path} is a recipe named {file.name!r}", "that name is taken", "give it another")
    if mistakes := list(_mistakes(file, path)):
        raise InputError(f"{path} has {len(mistakes)} mistake{'s' * (len(mistakes) > 1)}", "\n".join(mistakes))
    framework = _framework(file, path)
    rows = [
        {**it.model_dump(), "framework": it.framework or file.name, "source": it.source or path.name}
        for it in file.rule
    ]
    rules = [DataRule.parse(row, known.gpus, (*known.recipes, framework)) for row in rows]
    return Loaded(framework, {name: axis_of(name, table, path) for name, table in file.axis.items()}, rules)


def _files(file: RecipeFile) -> list[str]:
    adapters = [file.adapter.file, *file.adapter.files] if file.adapter else []
    return list(dict.fromkeys([*adapters, *(name for check in file.check for name in check.needed)]))


def _mistakes(file: RecipeFile, path: Path) -> Iterator[str]:
    versions = [Version(text) for release in file.release for text in release.version]
    yield from (f"release {it} is there twice" for it in dict.fromkeys(versions) if versions.count(it) > 1)
    for axis in ("cuda", "cudnn"):
        if len({getattr(release, axis) is None for release in file.release}) > 1:
            yield f"some releases name {axis} and others don't; make two recipes of them"
    first = file.release[0]
    if first.cuda is None and (first.cudnn or file.libraries):
        yield "it names cudnn or libraries, but no cuda"
    if not (file.adapter or any(check.name not in ("versions", "cpu-only") for check in file.check)):
        yield "nothing would show that it works; give it an [adapter] or a [[check]]"
    taken = [*_THE_SUITES, *((*_THE_ADAPTERS, *file.adapter.checks) if file.adapter else ())]
    for check in file.check:
        if check.name in taken:
            yield f"there is a check named {check.name!r} already"
        if check.name in _THE_ADAPTERS and (check.numerical or (check.gpu_only and check.name != "gpu-visible")):
            yield f"{check.name} can't be numerical or gpu-only"
        if first.cuda is None and (check.gpu_only or check.name == "gpu-visible"):
            yield f"{check.name} would never run, as the recipe names no cuda"
        taken.append(check.name)
    for name in _files(file):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            yield f"{name} must lie in the recipe's folder"
        elif not (path.parent / name).exists():
            yield f"{name} doesn't exist"


def _framework(file: RecipeFile, path: Path) -> Framework:
    shared = _lasting(image_settings(file.image, path))
    releases = [_release(text, table, shared, path) for table in file.release for text in table.version]
    commands = (Command(it.name, it.arguments, it.script, it.numerical, it.gpu_only, it.timeout) for it in file.check)
    adapter, served = (file.adapter.file, tuple(file.adapter.checks)) if file.adapter else (None, ())
    recipe = Recipe(path, tuple(releases), adapter, served, tuple(commands), tuple(_files(file)))
    uses_cudnn = releases[0].cudnn is not None
    libraries = ["cuda-runtime", *file.libraries, *(["cudnn"] if uses_cudnn else [])] if recipe.uses_cuda else []
    data = {"smoke": {"lacks": [] if "compile" in served else ["compile"]}}
    return Framework(file.name, tuple(dict.fromkeys(libraries)), (), uses_cudnn, recipe.uses_cuda, "", data, recipe)


def _lasting(settings: Settings) -> Settings:
    return {**settings, "lasting": tuple(settings.get("env", ()))}


def _release(version: str, table: ReleaseTable, shared: Settings, path: Path) -> Release:
    def limit(axis: str, texts: Sequence[str] | None) -> Limit | None:
        return Limit(tuple(Range.parse(axis, text) for text in texts), " or ".join(texts)) if texts else None

    return Release(
        str(Version(version)),
        (shared, _lasting(image_settings(table.image, path))),
        limit("cuda", table.cuda),
        limit("cudnn", table.cudnn),
        limit("python", table.python),
        limit("capability", table.gpu),
        {name: tuple(map(AxisCondition.parse, texts)) for name, texts in table.axes.items()},
    )


def json_schema() -> dict[str, Any]:
    schema = RecipeFile.model_json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "envbuild recipe"}
