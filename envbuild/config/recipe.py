"""Loads a recipe file as the framework, axes and rules that it gives. `recipe_schema` has the file's shape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from envbuild.catalog.checks import reported_name
from envbuild.catalog.model import Framework, unread_recipe
from envbuild.catalog.recipe import Axis, AxisCondition, Command, Limit, Recipe, Release, Settings
from envbuild.config.image import axis_of, image_settings
from envbuild.config.json_schema import json_schema_of
from envbuild.config.read import TomlTable, read_toml, validated
from envbuild.config.recipe_schema import FORMAT, RecipeFile, ReleaseTable
from envbuild.config.tables import ImageTable
from envbuild.config.values import Vocabulary, leaves_its_folder
from envbuild.errors import InputError
from envbuild.solver.selector import DataRule
from envbuild.solver.spec import framework_names
from envbuild.util.text import plural
from envbuild.util.versions import Range

# A recipe's checks can't have these names.
_SUITE_CHECKS = ("libraries", "architectures", "clean-env", "build", "suite")
# An adapter always serves these. A recipe without one may give them as checks of its own.
_BASIC_CHECKS = ("versions", "gpu-visible", "cpu-only")


@dataclass(frozen=True)
class LoadedRecipe:
    """What a recipe file adds to a project."""

    framework: Framework
    axes: dict[str, Axis]
    rules: list[DataRule]


def load_recipe(path: Path, known: Vocabulary) -> LoadedRecipe:
    """Read and check a recipe file. `known` has what the matrix file and the recipes before this one define."""
    document, text = read_toml(path, FORMAT)
    known_inside = _with_names_of_recipe(known, document)
    file = validated(RecipeFile, document, text, path, known_inside)
    if file.name in framework_names(known.recipes) or file.name in known_inside.axes:
        raise InputError(f"{path} is a recipe named {file.name!r}", "that name is taken", "give it another")
    mistakes = [*_mistakes_in_releases(file), *_mistakes_in_checks(file), *_mistakes_in_files(file, path)]
    if mistakes:
        raise InputError(f"{path} has {plural(len(mistakes), 'mistake')}", "\n".join(mistakes))

    framework = _framework(file, path)
    rules = []
    for rule in file.rule:
        entry = {**rule.model_dump(), "framework": rule.framework or file.name, "source": rule.source or path.name}
        rules.append(DataRule.parse(entry, known.gpus, (*known.recipes, framework)))
    axes = {name: axis_of(name, table, path) for name, table in file.axis.items()}
    return LoadedRecipe(framework, axes, rules)


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a recipe file."""
    return json_schema_of(RecipeFile, "envbuild recipe")


def _with_names_of_recipe(known: Vocabulary, document: TomlTable) -> Vocabulary:
    """Return a vocabulary with stand-ins for a recipe's own framework and axes, which its conditions may name."""
    framework = unread_recipe(str(document.get("name")))
    axis_names = document["axis"] if isinstance(document.get("axis"), dict) else {}
    axes = {name: Axis(name, {}) for name in axis_names}
    return replace(known, recipes=(*known.recipes, framework), axes={**known.axes, **axes})


def _mistakes_in_releases(file: RecipeFile) -> Iterator[str]:
    """Yield a message for each release that is repeated, and for each way in which they disagree about CUDA."""
    versions = [Version(text) for release in file.release for text in release.version]
    for version in dict.fromkeys(versions):
        if versions.count(version) > 1:
            yield f"release {version} is there twice"
    for axis in ("cuda", "cudnn"):
        names_axis = [getattr(release, axis) is not None for release in file.release]
        if any(names_axis) and not all(names_axis):
            yield f"some releases name {axis} and others don't; make two recipes of them"
    first = file.release[0]
    if first.cuda is None and (first.cudnn or file.libraries):
        yield "it names cudnn or libraries, but no cuda"


def _mistakes_in_checks(file: RecipeFile) -> Iterator[str]:
    """Yield a message if nothing tests the framework, and for each check that is misnamed or could never run."""
    if not file.adapter and all(check.name in ("versions", "cpu-only") for check in file.check):
        yield "nothing would show that it works; give it an [adapter] or a [[check]]"
    uses_cuda = file.release[0].cuda is not None
    taken_names = set(_SUITE_CHECKS)
    if file.adapter:
        taken_names.update(_BASIC_CHECKS, file.adapter.checks)
    for check in file.check:
        if check.name in taken_names:
            yield f"there is a check named {check.name!r} already"
        is_about_the_gpu = check.name == "gpu-visible"
        if check.name in _BASIC_CHECKS and (check.numerical or (check.gpu_only and not is_about_the_gpu)):
            yield f"{check.name} can't be numerical or gpu-only"
        if not uses_cuda and (check.gpu_only or is_about_the_gpu):
            yield f"{check.name} would never run, as the recipe names no cuda"
        taken_names.add(check.name)


def _mistakes_in_files(file: RecipeFile, path: Path) -> Iterator[str]:
    """Yield a message for each needed file that is missing or lies outside the recipe's folder."""
    for name in _needed_files(file):
        if leaves_its_folder(name):
            yield f"{name} must lie in the recipe's folder"
        elif not (path.parent / name).exists():
            yield f"{name} doesn't exist"


def _needed_files(file: RecipeFile) -> tuple[str, ...]:
    """Return the files that the adapter and the checks need, each of them once."""
    names = [file.adapter.file, *file.adapter.files] if file.adapter else []
    for check in file.check:
        names += check.needed_files
    return tuple(dict.fromkeys(names))


def _framework(file: RecipeFile, path: Path) -> Framework:
    """Return the framework that a checked recipe file describes."""
    recipe = _recipe(file, path)
    uses_cudnn = recipe.releases[0].cudnn is not None
    libraries: list[str] = []
    if recipe.uses_cuda:
        libraries = ["cuda-runtime", *file.libraries]
        if uses_cudnn:
            libraries.append("cudnn")
    lacking_checks = [] if "compile" in recipe.adapter_checks else ["compile"]
    return Framework(
        name=file.name,
        libraries=tuple(dict.fromkeys(libraries)),
        components=(),
        uses_cudnn=uses_cudnn,
        cuda_home=recipe.uses_cuda,
        install_note="",
        data={"smoke": {"lacks": lacking_checks}},
        recipe=recipe,
    )


def _recipe(file: RecipeFile, path: Path) -> Recipe:
    """Return a recipe file's releases, adapter and checks."""
    shared_settings = _recipe_settings(file.image, path)
    releases = tuple(_release(text, table, shared_settings, path) for table in file.release for text in table.version)
    commands = tuple(
        Command(
            reported_name(check.name), check.arguments, check.script, check.numerical, check.gpu_only, check.timeout
        )
        for check in file.check
    )
    adapter_file = file.adapter.file if file.adapter else None
    adapter_checks = tuple(file.adapter.checks) if file.adapter else ()
    return Recipe(path, releases, adapter_file, adapter_checks, commands, _needed_files(file))


def _recipe_settings(table: ImageTable, path: Path) -> Settings:
    """Return a recipe's image settings. Its variables are lasting: Python sets them again in an empty environment."""
    settings = image_settings(table, path)
    return {**settings, "lasting": tuple(settings.get("env", ()))}


def _release(version: str, table: ReleaseTable, shared_settings: Settings, path: Path) -> Release:
    """Return one of the versions of a [[release]]."""
    return Release(
        str(Version(version)),
        (shared_settings, _recipe_settings(table.image, path)),
        _limit("cuda", table.cuda),
        _limit("cudnn", table.cudnn),
        _limit("python", table.python),
        _limit("capability", table.gpu),
        {name: tuple(map(AxisCondition.parse, texts)) for name, texts in table.axes.items()},
    )


def _limit(axis: str, texts: Sequence[str] | None) -> Limit | None:
    """Return the limit that any one of these version ranges meets, or None if there are none."""
    if not texts:
        return None
    return Limit(tuple(Range.parse(axis, text) for text in texts), " or ".join(texts))
