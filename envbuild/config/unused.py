"""Refuses the settings of a matrix that would have no effect, since the cells would pass without them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from envbuild.config.project import Project
from envbuild.errors import InputError
from envbuild.solver.model import Cell
from envbuild.solver.selector import Selector
from envbuild.solver.spec import FrameworkSpec


def refuse_unused_settings(project: Project, cells: Sequence[Cell]) -> None:
    """Raise InputError for a check or an override that matches no cell, or for files that nothing would use."""
    example = next((cell for cell in cells if not cell.reasons), None)
    if example is None:
        return  # Every cell is rejected, and the rejections say more.
    hint = f"mend its conditions or remove it; a cell here is {example.id}"
    for check in project.suite.checks:
        if not any(map(check.when.matches_cell, cells)):
            raise InputError(f"the check {check.name!r} matches no cell", "so it would never run", hint)
    for number, override in enumerate(project.context.overrides, 1):
        if not any(map(_for_any_release(override.when).matches_cell, cells)):
            raise InputError(f"[[override]] number {number} matches no cell", "so no image would get it", hint)
    _refuse_unused_sources_and_files(cells)


def _refuse_unused_sources_and_files(cells: Sequence[Cell]) -> None:
    """Raise InputError if a cell has sources or files, and no cell has a way to put them into an image."""
    cell_by_image = {cell.chosen.image: cell for cell in cells if not cell.reasons}
    can_use_sources = any(image.steps for image in cell_by_image)
    can_use_files = any(image.steps or image.dockerfile or image.templates for image in cell_by_image)
    for image, cell in cell_by_image.items():
        if image.sources and not can_use_sources:
            what = f"{cell.id} has the source {image.sources[0].name!r}, but no step"
            raise InputError(what, "only a step can put a source into an image", "add an [[image.step]]")
        if image.files and not can_use_files:
            why = "only a step or a Dockerfile instruction can put them into an image"
            raise InputError(f"{cell.id} has `files`, but nothing uses them", why, 'add dockerfile = "COPY . /app"')


def unmatched_overrides(project: Project, cells: Sequence[Cell]) -> list[int]:
    """Return the numbers of the overrides that are waiting for another release, counting from 1."""
    overrides = enumerate(project.context.overrides, 1)
    return [number for number, override in overrides if not any(map(override.when.matches_cell, cells))]


def _for_any_release(when: Selector) -> Selector:
    """Drop the conditions that a gate's candidate may come to meet: an override can be waiting for a new release."""
    return replace(when, framework=tuple(FrameworkSpec(spec.framework) for spec in when.framework), cuda=(), cudnn=())
