"""The conditions of an exclude, an override or a rule that is written as data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from envbuild.catalog.gpus import Gpu, find_gpu
from envbuild.catalog.model import Build, Framework
from envbuild.catalog.recipe import AxisCondition
from envbuild.solver.model import Cell, Level, Target
from envbuild.solver.spec import FrameworkSpec, parse_framework
from envbuild.util.versions import Range, Ver, starts_with, ver

AXES = ("framework", "cuda", "cudnn", "python")
MACHINE_AXES = ("gpu", "driver")


@dataclass(frozen=True, eq=False)
class Selector:
    """Every key that is given must match, and a key matches if any of its values does."""

    framework: tuple[FrameworkSpec, ...] = ()
    cuda: tuple[Range, ...] = ()
    cudnn: tuple[Range, ...] = ()
    python: tuple[Range, ...] = ()
    gpu: tuple[Range | Gpu, ...] = ()
    driver: tuple[Range, ...] = ()
    axes: Mapping[str, tuple[AxisCondition, ...]] = field(default_factory=dict)

    @classmethod
    def parse(cls, row: Mapping[str, Any], gpus: Sequence[Gpu] = (), recipes: Sequence[Framework] = ()) -> Selector:
        def values(key: str) -> list[str]:
            value = row.get(key) or []
            return [value] if isinstance(value, str) else list(value)

        ranges = {
            key: tuple(Range.parse(key, text) for text in values(key)) for key in ("cuda", "cudnn", "python", "driver")
        }
        return cls(
            framework=tuple(parse_framework(text, recipes) for text in values("framework")),
            axes={name: tuple(map(AxisCondition.parse, texts)) for name, texts in (row.get("axes") or {}).items()},
            gpu=tuple(parse_gpu_condition(text, gpus) for text in values("gpu")),
            **ranges,
        )

    @property
    def keys(self) -> list[str]:
        return [key for key in (*AXES, *self.axes, *MACHINE_AXES) if key in self.axes or getattr(self, key)]

    def takes_release(self, name: str, version: Version | None, build_cuda: Ver) -> bool:
        return not self.framework or any(
            spec.framework.name == name
            and starts_with(build_cuda, spec.variant)
            and (not spec.versions or (version is not None and spec.versions.contains(version, prereleases=True)))
            for spec in self.framework
        )

    def takes_build(self, build: Build | None) -> bool:
        return build is not None and self.takes_release(build.framework.name, build.version, build.cuda)

    def takes_axes(self, values: Mapping[str, str | None]) -> bool:
        return all(any(it.takes(values.get(name)) for it in conditions) for name, conditions in self.axes.items())

    def takes_name(self, name: str) -> bool:
        """For a framework of which nothing more is known."""
        return not self.framework or any(spec.framework.name == name for spec in self.framework)

    def takes(self, axis: str, version: Ver | None) -> bool:
        ranges: tuple[Range, ...] = getattr(self, axis)
        return not ranges or any(version and version in each for each in ranges)

    def takes_built(self, name: str, version: Version, cuda: Ver, cudnn: Ver | None, python: Ver) -> bool:
        """For an image that is known by its versions alone."""
        axes = {"cuda": cuda, "cudnn": cudnn, "python": python}
        return self.takes_release(name, version, cuda) and all(map(self.takes, axes, axes.values()))

    def takes_machine(self, target: Target) -> bool:
        gpu = target.gpu
        if self.gpu and not (gpu and any(_same_gpu(gpu, each) for each in self.gpu)):
            return False
        return self.takes("driver", target.driver)

    def test(self, field: str) -> Callable[[Any], bool]:
        """The condition on one field of a Stack, or on the target."""
        if field == "build":
            return self.takes_build
        if field == "image":
            return lambda image: self.takes_axes(image.axis_values)
        if field == "target":
            return self.takes_machine
        return lambda value: self.takes(field, getattr(value, "version", value))

    def takes_cell(self, cell: Cell) -> bool:
        version = cell.stack.build.version if cell.stack and cell.version else None
        first = self.takes_release(cell.framework, version, cell.stack.build.cuda if cell.stack else ())
        if not (first or (cell.stack and self.takes_build(cell.stack.image.partner))):
            return False
        if self.axes and not self.takes_axes(cell.axes):
            return False
        texts = {axis: getattr(cell, axis) for axis in AXES[1:] if getattr(self, axis)}
        return all(self.takes(axis, ver(text) if text else None) for axis, text in texts.items())


def parse_gpu_condition(text: str, gpus: Sequence[Gpu]) -> Range | Gpu:
    """Compute capabilities (`8.6`, `<7.5`, `12`), or one model."""
    if set(text) <= set("0123456789.<>=!, ") and not (text.strip().isdigit() and int(text) > 20):
        return Range.parse("capability", text)
    return find_gpu(text, gpus)


def _same_gpu(gpu: Gpu, condition: Range | Gpu) -> bool:
    if isinstance(condition, Range):
        return gpu.capability in condition
    return gpu.capability == condition.capability if condition.name.startswith("sm_") else gpu.name == condition.name


@dataclass(frozen=True)
class DataRule:
    name: str
    when: Selector
    message: str
    source: str
    level: Level = "reject"
    images_only: bool = False

    @classmethod
    def parse(cls, row: Mapping[str, Any], gpus: Sequence[Gpu] = (), recipes: Sequence[Framework] = ()) -> DataRule:
        level, images_only = row.get("level", "reject"), row.get("images-only", False)
        return cls(row["name"], Selector.parse(row, gpus, recipes), row["message"], row["source"], level, images_only)
