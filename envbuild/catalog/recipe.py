"""What users describe themselves: a framework's recipe, and an extra axis."""

from __future__ import annotations

import fnmatch
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envbuild.errors import did_you_mean
from envbuild.util.versions import Range, ver

Settings = Mapping[str, Any]  # some of the fields of an Image
NUMBER = r"[0-9]{1,5}(?:\.[0-9]{1,5}){0,2}"
KERNELS = ("conv", "pooling", "matmul")  # an adapter has at least one of these checks
_LONGEST_WORD = 24


@dataclass(frozen=True)
class Axis:
    name: str
    settings: Settings  # with {value} to be filled in
    pattern: str = NUMBER
    example: str = 'a version such as "1.6"'
    probe: tuple[str, ...] = ()  # a command that prints the version that an image has

    def check(self, value: str) -> None:
        if not re.fullmatch(self.pattern, value):
            raise ValueError(f"{value!r} is not a value of the {self.name} axis; give {self.example}")


def find_axis(name: str, axes: Mapping[str, Axis]) -> Axis:
    if name not in axes:
        listed = f"; there are {', '.join(axes)}, and [axis.NAME] defines another"
        raise ValueError(f"unknown axis {name!r}{did_you_mean(name, axes) or listed}")
    return axes[name]


def axis_word(name: str, value: str | None) -> str:
    """An axis as a cell's id has it: julia1.6, mpi_openmpi4.1."""
    word = re.sub(r"[^a-z0-9.]+", "_", re.sub(r"(?<=[a-z])[:=](?=[0-9])", "", (value or "").lower()))
    if len(word) > _LONGEST_WORD:
        word = f"{word[: _LONGEST_WORD - 7]}_{hashlib.sha256((value or '').encode()).hexdigest()[:6]}"
    return name + "_" * word[:1].isalpha() + word


@dataclass(frozen=True)
class AxisCondition:
    """A prefix or a range, for an axis of versions. A glob, for any other."""

    text: str
    range: Range | None

    @classmethod
    def parse(cls, text: str) -> AxisCondition:
        return cls(text, Range.parse("valid", text) if re.match(r"[<>=!0-9]", text) else None)

    def takes(self, value: str | None) -> bool:
        if value is None:
            return False
        if self.range is None:
            return any(fnmatch.fnmatchcase(it, self.text) for it in (value, value.partition("=")[0]))
        return bool(re.fullmatch(NUMBER, value)) and ver(value) in self.range


@dataclass(frozen=True)
class Limit:
    """The versions that a release works with, and how its author wrote them."""

    ranges: tuple[Range, ...]
    text: str

    def __contains__(self, version: tuple[int, ...]) -> bool:
        return any(version in each for each in self.ranges)


@dataclass(frozen=True, eq=False)
class Release:
    version: str
    settings: tuple[Settings, ...] = ()
    cuda: Limit | None = None  # None if it computes on the CPU alone
    cudnn: Limit | None = None
    python: Limit | None = None
    gpu: Limit | None = None
    axes: Mapping[str, tuple[AxisCondition, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Command:
    """A check that reports in the suite's JSON lines."""

    name: str
    command: tuple[str, ...] = ()
    script: str | None = None
    numerical: bool = False
    gpu_only: bool = False
    timeout: int | None = None


@dataclass(frozen=True, eq=False)
class Recipe:
    path: Path
    releases: tuple[Release, ...]
    adapter: str | None = None
    adapter_checks: tuple[str, ...] = ()
    commands: tuple[Command, ...] = ()
    files: tuple[str, ...] = ()  # that its checks need

    @property
    def uses_cuda(self) -> bool:
        return self.releases[0].cuda is not None

    @property
    def numerical(self) -> list[str]:
        kernels = [name for name in self.adapter_checks if name in KERNELS]
        return [*kernels, *(command.name for command in self.commands if command.numerical)]

    @property
    def why_cpu_only(self) -> str | None:
        if not self.uses_cuda:
            return "names no CUDA"
        if not (self.adapter or any(command.name == "gpu-visible" for command in self.commands)):
            return "has no gpu-visible check"
        return None if self.numerical else "has no numerical check"
