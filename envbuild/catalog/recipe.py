"""Records of what users describe themselves: a framework's recipe, and an extra axis."""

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

Settings = Mapping[str, Any]  # some of the fields of ImageSettings
NUMBER = r"[0-9]{1,5}(?:\.[0-9]{1,5}){0,2}"
KERNELS = ("conv", "pooling", "matmul")  # an adapter has at least one of these checks
_LONGEST_WORD = 24
_HASH_DIGITS = 6


@dataclass(frozen=True)
class Axis:
    """An extra axis of a matrix, with the image settings that a value on it brings."""

    name: str
    settings: Settings  # with {value} to be filled in
    pattern: str = NUMBER
    example: str = 'a version such as "1.6"'
    probe: tuple[str, ...] = ()  # a command that prints the version that an image has

    def check(self, value: str) -> None:
        """Raise ValueError, with a message for the user, unless this is a value of the axis."""
        if not re.fullmatch(self.pattern, value):
            raise ValueError(f"{value!r} is not a value of the {self.name} axis; give {self.example}")


def find_axis(name: str, axes: Mapping[str, Axis]) -> Axis:
    """Return the axis of this name, or raise ValueError with a message for the user."""
    if name not in axes:
        listed = f"; there are {', '.join(axes)}, and [axis.NAME] defines another"
        raise ValueError(f"unknown axis {name!r}{did_you_mean(name, axes) or listed}")
    return axes[name]


def axis_word(name: str, value: str | None) -> str:
    """Return an axis and its value as a cell's id has them, such as julia1.6 or mpi_openmpi4.1."""
    value = value or ""
    joined = re.sub(r"(?<=[a-z])[:=](?=[0-9])", "", value.lower())  # openmpi=4.1 becomes openmpi4.1
    word = re.sub(r"[^a-z0-9.]+", "_", joined)
    if len(word) > _LONGEST_WORD:
        digest = hashlib.sha256(value.encode()).hexdigest()
        suffix = f"_{digest[:_HASH_DIGITS]}"
        word = word[: _LONGEST_WORD - len(suffix)] + suffix
    separator = "_" if word[:1].isalpha() else ""
    return name + separator + word


@dataclass(frozen=True)
class AxisCondition:
    """A condition on an extra axis: a prefix or a range if its values are versions, and otherwise a glob."""

    text: str
    range: Range | None

    @classmethod
    def parse(cls, text: str) -> AxisCondition:
        is_range = re.match(r"[<>=!0-9]", text) is not None
        return cls(text, Range.parse("valid", text) if is_range else None)

    def matches(self, value: str | None) -> bool:
        """Tell whether a value meets the condition. A glob may match the whole value, or the part before its `=`."""
        if value is None:
            return False
        if self.range is None:
            return any(fnmatch.fnmatchcase(text, self.text) for text in (value, value.partition("=")[0]))
        return bool(re.fullmatch(NUMBER, value)) and ver(value) in self.range


@dataclass(frozen=True)
class Limit:
    """The versions that a release works with, and how its author wrote them."""

    ranges: tuple[Range, ...]
    text: str

    def __contains__(self, version: tuple[int, ...]) -> bool:
        return any(version in allowed for allowed in self.ranges)


@dataclass(frozen=True, eq=False)
class Release:
    """One release in a recipe: its image settings, and the versions that it works with."""

    version: str
    settings: tuple[Settings, ...] = ()
    cuda: Limit | None = None  # None if it computes on the CPU alone
    cudnn: Limit | None = None
    python: Limit | None = None
    gpu: Limit | None = None
    axes: Mapping[str, tuple[AxisCondition, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Command:
    """A recipe's check that runs a command or a script, which reports in the suite's JSON lines."""

    name: str
    command: tuple[str, ...] = ()
    script: str | None = None
    numerical: bool = False
    gpu_only: bool = False
    timeout: int | None = None


@dataclass(frozen=True, eq=False)
class Recipe:
    """A user's recipe.toml: the releases of a framework, and how to check them."""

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
        """List the checks that compare computed numbers with a reference."""
        kernels = [name for name in self.adapter_checks if name in KERNELS]
        return [*kernels, *(command.name for command in self.commands if command.numerical)]

    @property
    def why_cpu_only(self) -> str | None:
        """Return why the recipe can't be certified on a GPU, as the end of a sentence, or None if it can."""
        if not self.uses_cuda:
            return "names no CUDA"
        if not (self.adapter or any(command.name == "gpu-visible" for command in self.commands)):
            return "has no gpu-visible check"
        return None if self.numerical else "has no numerical check"
