# mypy: disable-error-code="valid-type"
"""The tables that matrix files and recipes both have. Their docstrings go into the JSON Schemas for editors."""

from __future__ import annotations

from typing import Any, Literal

from packaging.utils import canonicalize_name
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from envbuild.catalog.build_rules import BuildRules
from envbuild.catalog.recipe import AxisCondition
from envbuild.config import values
from envbuild.config.values import Tables, any_number_of, one_or_more, version, version_range
from envbuild.solver.image import DEFAULT_BASE
from envbuild.util.shell import strict_script

Frameworks = one_or_more(values.FRAMEWORK)
CudaRanges = one_or_more(version_range("cuda"))
CudnnRanges = one_or_more(version_range("cudnn"))
PythonRanges = one_or_more(version_range("python"))
DriverRanges = one_or_more(version_range("driver"))
GpuConditions = one_or_more(values.GPU_CONDITION)
Platforms = one_or_more(values.PLATFORM)
SomeLines = one_or_more(values.LINE)
Glibc = version("glibc")
Requirements = any_number_of(values.REQUIREMENT)
AptPackages = any_number_of(values.APT)
CondaPackages = any_number_of(values.CONDA)
Globs = any_number_of(values.GLOB)
Names: Any = any_number_of(values.NAME)
Lines: Any = any_number_of(values.LINE)
Paths: Any = any_number_of(values.INSIDE)

# A table can pick cells by these keys.
CONDITIONS = ("framework", "cuda", "cudnn", "python", "platform", "gpu", "driver", "axes")


class Table(BaseModel):
    """The base of every table. It refuses unknown keys, and takes a key with dashes or with underscores."""

    # A table that is a default is made with `model_construct`, which doesn't build its validator while envbuild starts.
    model_config = ConfigDict(
        defer_build=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
    )


class AxisConditions(Table):
    """These conditions pick cells by their extra axes."""

    axes: dict[str, SomeLines] = {}
    """Conditions on extra axes, such as axes.julia = "<1.6"."""

    @field_validator("axes")
    @classmethod
    def _check_axes(cls, axes: dict[str, list[str]], info: ValidationInfo) -> dict[str, list[str]]:
        for name, texts in axes.items():
            values.vocabulary(info).axis(name)  # This raises an error for an unknown axis.
            for text in texts:
                AxisCondition.parse(text)
        return axes


class Conditions(AxisConditions):
    """These conditions pick the cells that meet all of them. With none, every cell is picked."""

    framework: Frameworks | None = None
    """Frameworks or their releases, such as "jax" or "torch<2.6"."""
    cuda: CudaRanges | None = None
    """CUDA versions, such as "12" or ">=12.4,<13"."""
    cudnn: CudnnRanges | None = None
    python: PythonRanges | None = None
    platform: Platforms | None = None
    """Either "amd64" or "arm64"."""


class SomeConditions(Conditions):
    """These conditions pick the cells that meet all of them. At least one has to be given."""

    @model_validator(mode="after")
    def _has_a_condition(self) -> SomeConditions:
        if not any(getattr(self, key, None) for key in CONDITIONS):
            raise ValueError("this matches every cell; give a framework, cuda, cudnn or python")
        return self


class RuleTable(SomeConditions):
    """A [[rule]] rejects the cells that meet its conditions, or warns of them."""

    name: values.NAME
    message: values.LINE
    level: Literal["reject", "warn"] = "reject"
    source: values.LINE = ""
    gpu: GpuConditions | None = None
    """A model, or compute capabilities such as "<7.5"."""
    driver: DriverRanges | None = None


class SourceTable(Table):
    """A source is an archive or a git commit that the build steps need. It has to be pinned."""

    name: values.INSIDE
    """The folder that it is unpacked into, in the steps' working folder."""
    url: values.ADDRESS = ""
    """An archive's address, or its path from this file."""
    pypi: values.PYPI_PROJECT = ""
    """A project on the package index. Its file is found by sha256."""
    sha256: values.SHA256 = ""
    git: values.ADDRESS = ""
    commit: values.COMMIT = ""

    @model_validator(mode="after")
    def _is_pinned(self) -> SourceTable:
        if sum(map(bool, (self.url, self.pypi, self.git))) != 1:
            raise ValueError("give one of url, pypi and git")
        pin = self.commit if self.git else self.sha256
        if not pin or (self.commit and self.sha256):
            raise ValueError("git takes a commit, and url and pypi take a sha256")
        return self


class StepTable(Table):
    """A step is a script that runs while the image is built."""

    run: values.SCRIPT
    """Lines for bash, run as root. The step fails as soon as a line, or any part of a pipe, fails."""
    gpu: bool = False
    """Give it the host's GPUs. On a host that has none, the cell is an error."""
    network: bool = False
    """Let it use the network. What it fetches is not locked."""


class BuildTable(Table):
    """An [image.build.NAME] table says what a package needs in order to be built from source."""

    requires: Requirements = []
    """More build tools. The framework's name gives the build the cell's framework."""
    env: dict[values.VARIABLE, values.LINE] = {}
    """Environment variables for the build."""
    cuda: bool | None = None
    """Whether it compiles GPU code. By default its setup.py tells."""
    memory_per_job: values.SIZE | None = None
    """The most memory that one compiler takes, such as "8g". It limits how many run at once."""

    def rules(self, package: str) -> BuildRules:
        """Return this table as the rules for a package."""
        return BuildRules(
            package=canonicalize_name(package),
            requires=tuple(self.requires),
            env=tuple(self.env.items()),
            cuda=self.cuda,
            memory_per_job=values.parse_size(self.memory_per_job) if self.memory_per_job else None,
        )


class ImageTable(Table):
    """These settings say what an image holds beside the framework, CUDA, cuDNN and Python."""

    base: values.BASE = DEFAULT_BASE
    """Any glibc image, or "bootstrap:bookworm", which is made here without a registry."""
    glibc: Glibc | None = None
    """The base's glibc, where envbuild doesn't know the base."""
    packages: Requirements = []
    """More Python packages. One that has no wheel is built from source."""
    build: dict[values.PYPI_PROJECT, BuildTable] = {}
    """What some packages need in order to be built from source, by their names."""
    requirements: Lines = []
    """Files that list more Python packages: "requirements.txt", or "pyproject.toml[train]" with its extras."""
    conda: CondaPackages = []
    """Packages from conda-forge, such as "ffmpeg=7"."""
    conda_omit: Names = []
    """Dependencies of the conda packages to leave out."""
    apt: AptPackages = []
    """More Debian or Ubuntu packages."""
    compilers: bool = True
    """Install the base's gcc and g++, which torch.compile needs."""
    infiniband: bool = False
    """Install the user-space libraries with which NCCL uses InfiniBand and RoCE."""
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
    """Dockerfile instructions, built after the steps."""
    templates: values.LINE = ""
    """A folder of templates that take the place of envbuild's."""
    binaries: Globs = []
    """Paths in the image whose GPU code has to serve each target."""


class MatrixImageTable(ImageTable):
    """These settings say what an image holds beside the framework, CUDA, cuDNN and Python."""

    project: values.LINE = ""
    """The folder of your own code, such as ".". It is the image's last layer, at /workspace."""
    project_files: Paths = []
    """Files and folders of the project that go in although they are large or ignored."""
    project_install: bool | None = None
    """Whether to install the project as `pip install -e` does. By default it is installed if it has packaging."""


class AxisTable(Table):
    """An [axis.NAME] table defines an extra axis of the matrix."""

    image: ImageTable
    """What a value adds to [image], with {value} in its place."""
    words: Names = []
    """Its values, if they are words. Otherwise it takes versions."""
    probe: list[str] = []
    """A program and its arguments. Its output has to show the version."""


class CommandTable(Table):
    """A check runs either a script or a command in the image."""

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
        """The program and arguments that run the command. A script has none."""
        if isinstance(self.command, str):
            return ("/bin/sh", "-c", strict_script(self.command))
        return tuple(self.command or ())

    @property
    def needed_files(self) -> list[str]:
        """The files and folders that the check needs, with its script among them."""
        return [*self.files, self.script] if self.script else list(self.files)
