"""Checked [image] and [axis] tables, turned into what the solver takes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from envbuild.catalog import frameworks, shipped_axes
from envbuild.catalog.recipe import Axis, Settings
from envbuild.config.requirements import read_requirements
from envbuild.config.tables import CONDITIONS, AxisTable, ImageTable, SourceTable
from envbuild.errors import InputError
from envbuild.solver.image import PLACEHOLDER, Named, Source, Step, filled
from envbuild.solver.spec import check_requirement
from envbuild.util.versions import parse_version

_TAKEN = (*CONDITIONS, "version", "package", "cu", "py", "verified", "staged")


def image_settings(table: ImageTable, path: Path) -> Settings:
    """Only the keys that were given. `path` is the file that holds the table."""
    given, folder = table.model_fields_set & set(ImageTable.model_fields), path.absolute().parent
    settings: dict[str, Any] = {key: getattr(table, key) for key in given - {"requirements", "source", "step"}}
    if "glibc" in given:
        settings["glibc"] = (*parse_version("glibc", settings["glibc"]), 0)[:2]
    for name in table.requirements:
        for key, asked in read_requirements(path.parent, name).items():
            settings[key] = [*settings.get(key, ()), *asked]
    if table.source:
        settings["sources"] = [_source(it, folder) for it in table.source]
    if table.step:
        settings["steps"] = [Step(step.run, step.gpu, step.network) for step in table.step]
    if "dockerfile" in given:
        settings["dockerfile"] = [table.dockerfile] if table.dockerfile else []
    if "files" in given:
        settings["files"] = [Named(folder, name) for name in table.files]
    if "templates" in given:
        settings["templates"] = folder / table.templates if table.templates else None
    for name in table.files:
        if not (folder / name).exists():
            raise InputError(f"{path} names {name}, which doesn't exist")
    if table.templates and not (folder / table.templates).is_dir():
        raise InputError(f"{path} names the templates in {table.templates}, which is not a folder")
    return {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}


def _source(table: SourceTable, folder: Path) -> Source:
    def address(text: str) -> str:
        return text if not text or re.match(r"\w+://|git@", text) else str(folder / text)

    return Source(table.name, address(table.url), table.pypi, table.sha256, address(table.git), table.commit)


def axis_of(name: str, table: AxisTable, path: Path) -> Axis:
    if not re.fullmatch("[a-z]{1,16}", name):
        raise InputError(
            f"{path} has an axis named {name!r}", "a cell's id needs a name of up to 16 lower-case letters"
        )
    if name in _TAKEN or name in frameworks() or name in shipped_axes():
        raise InputError(f"{path} has an axis named {name!r}", "envbuild uses that name", "rename yours")
    settings, probe = image_settings(table.image, path), tuple(table.probe)
    if not table.words:
        return Axis(name, settings, probe=probe)
    for value in table.words:
        try:
            for text in filled(settings, {"value": value}).get("packages", ()):
                check_requirement(PLACEHOLDER.sub("1", text))
        except ValueError as error:
            raise InputError(f"the value {value!r} of the {name} axis can't be used", str(error)) from None
    return Axis(name, settings, "|".join(map(re.escape, table.words)), " or ".join(table.words), probe)
