# mypy: disable-error-code="valid-type"
"""The tables that matrix files and recipes both have."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from envbuild.catalog.recipe import AxisCondition
from envbuild.config import values
from envbuild.config.values import Tables, one_or_more, version, version_range
from envbuild.solver.image import DEFAULT_BASE
from envbuild.util.shell import strict_script

Frameworks = one_or_more(values.FRAMEWORK, 1)
CudaRanges, CudnnRanges, PythonRanges, DriverRanges = (
    one_or_more(version_range(axis), 1) for axis in ("cuda", "cudnn", "python", "driver")
)
Glibc = version("glibc")
Requirements, AptPackages, CondaPackages, Globs = map(
    one_or_more, (values.REQUIREMENT, values.APT, values.CONDA, values.GLOB)
)
Names: Any = one_or_more(values.NAME)
Lines: Any = one_or_more(values.LINE)
Paths: Any = one_or_more(values.INSIDE)
GpuConditions, SomeLines = one_or_more(values.GPU_CONDITION, 1), one_or_more(values.LINE, 1)
CONDITIONS = ("framework", "cuda", "cudnn", "python", "gpu", "driver", "axes")


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
        use_attribute_docstrings=True,
    )


class AxisConditions(Table):
    axes: dict[str, SomeLines] = {}
    """Conditions on extra axes, such as axes.julia = "<1.6"."""

    @field_validator("axes")
    @classmethod
    def _are_known(cls, axes: dict[str, list[str]], info: ValidationInfo) -> dict[str, list[str]]:
        for name, texts in axes.items():
            values.vocabulary(info).axis(name)
            for text in texts:
                AxisCondition.parse(text)
        return axes


class Conditions(AxisConditions):
    framework: Frameworks | None = None
    """Such as "jax" or "torch<2.6"."""
    cuda: CudaRanges | None = None
    """Such as "12" or ">=12.4,<13"."""
    cudnn: CudnnRanges | None = None
    python: PythonRanges | None = None


class SomeConditions(Conditions):
    @model_validator(mode="after")
    def _has_a_condition(self) -> SomeConditions:
        if not any(getattr(self, key, None) for key in CONDITIONS):
            raise ValueError("this matches every cell; give a framework, cuda, cudnn or python")
        return self


class RuleTable(SomeConditions):
    name: values.NAME
    message: values.LINE
    level: Literal["reject", "warn"] = "reject"
    source: values.LINE = ""
    gpu: GpuConditions | None = None
    """A model, or compute capabilities such as "<7.5"."""
    driver: DriverRanges | None = None


class SourceTable(Table):
    name: values.INSIDE
    """The folder that it is unpacked into, in the steps' working folder."""
    url: values.ADDRESS = ""
    """An archive's address, or its path from this file."""
    pypi: values.PROJECT = ""
    """A project on the package index. Its file is found by sha256."""
    sha256: values.SHA256 = ""
    git: values.ADDRESS = ""
    commit: values.COMMIT = ""

    @model_validator(mode="after")
    def _is_pinned(self) -> SourceTable:
        if sum(map(bool, (self.url, self.pypi, self.git))) != 1:
            raise ValueError("give one of url, pypi and git")
        if (bool(self.commit), bool(self.sha256)) != (bool(self.git), not self.git):
            raise ValueError("git takes a commit, and url and pypi take a sha256")
        return self


class StepTable(Table):
    run: values.SCRIPT
    """Lines for bash, run as root. The step fails as soon as a line, or any part of a pipe, fails."""
    gpu: bool = False
    """Give it the host's GPUs. With none, the cell is an error."""
    network: bool = False
    """Let it use the network. What it fetches is not locked."""


class ImageTable(Table):
    base: values.BASE = DEFAULT_BASE
    """Any glibc image, or "bootstrap:bookworm", which is made here without a registry."""
    glibc: Glibc | None = None
    """The base's glibc, where envbuild doesn't know the base."""
    packages: Requirements = []
    """More Python packages. Wheels only."""
    requirements: Lines = []
    """Files that list more: "requirements.txt", or "pyproject.toml[train]" with its extras."""
    conda: CondaPackages = []
    """Packages from conda-forge, such as "ffmpeg=7"."""
    conda_omit: Names = []
    """Dependencies of those to leave out."""
    apt: AptPackages = []
    """More Debian or Ubuntu packages."""
    compilers: bool = True
    """Install the base's gcc and g++, which torch.compile needs."""
    flavour: Literal["runtime", "devel"] = "runtime"
    """devel adds nvcc, CUDA's headers, CUDA_HOME and a gcc that this CUDA accepts."""
    gcc: values.GCC = ""
    """A gcc from conda-forge, such as "11"."""
    env: dict[values.VARIABLE, values.LINE] = {}
    """Environment variables. A search path can be extended: PATH = "/opt/tools/bin:$PATH"."""
    source: Tables[SourceTable] = []
    """Archives and git commits for the steps."""
    files: Paths = []
    """Your files and folders, for the steps and the Dockerfile."""
    step: Tables[StepTable] = []
    """Build steps, run in order once the packages are there."""
    dockerfile: values.INSTRUCTIONS = ""
    """Dockerfile instructions, built last."""
    templates: values.LINE = ""
    """A folder of templates that take the place of envbuild's."""
    binaries: Globs = []
    """Paths in the image whose GPU code has to serve each target."""


class AxisTable(Table):
    image: ImageTable
    """What a value adds to [image], with {value} in its place."""
    words: Names = []
    """Its values, if they are words. Otherwise it takes versions."""
    probe: list[str] = []
    """A program and its arguments. Its output has to show the version."""


class CommandTable(Table):
    name: values.NAME
    script: values.LINE | None = None
    """A Python file, relative to this one."""
    command: str | list[str] | None = None
    """A program and its arguments, or lines for bash, none of which may fail."""
    files: Lines = []
    """Files and folders to copy into its working directory."""
    timeout: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _runs_one_thing(self) -> CommandTable:
        if bool(self.script) == bool(self.command):
            raise ValueError("give either a script or a command")
        return self

    @property
    def arguments(self) -> tuple[str, ...]:
        return (
            ("/bin/sh", "-c", strict_script(self.command))
            if isinstance(self.command, str)
            else tuple(self.command or ())
        )

    @property
    def needed(self) -> list[str]:
        return [*self.files, *([self.script] if self.script else [])]
