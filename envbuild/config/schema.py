# mypy: disable-error-code="valid-type"
"""The shape of matrix.toml. The JSON Schema for editors is generated from these models and their docstrings."""

from __future__ import annotations

import datetime
from typing import Any, Literal

from packaging.specifiers import SpecifierSet
from pydantic import Field, ValidationInfo, field_validator, model_validator

from envbuild.catalog.recipe import axis_word
from envbuild.config import values
from envbuild.config.addons import AddonTable
from envbuild.config.json_schema import json_schema_of
from envbuild.config.kubernetes import ClusterSettings
from envbuild.config.probes import PackageTable, ProbeTable
from envbuild.config.slurm import SlurmJobTable, SlurmTable
from envbuild.config.tables import (
    AxisTable,
    CommandTable,
    Conditions,
    ImageTable,
    Lines,
    MatrixImageTable,
    Platforms,
    RuleTable,
    SomeConditions,
    SomeLines,
    Table,
)
from envbuild.config.values import Tables, any_number_of, checked, one_or_more, version

FORMAT = 1
_ROOM_FOR_AXES = 48  # characters of a cell's id that the extra axes may take

Cuda = version("cuda")
Cudnn = version("cudnn")
Driver = version("driver")
Frameworks: Any = one_or_more(values.FRAMEWORKS)
Cudas = one_or_more(Cuda)
Cudnns = one_or_more(Cudnn)
Pythons = one_or_more(version("python"))
Cubins = one_or_more(values.CUBIN)
ObjectNames = any_number_of(values.OBJECT_NAME)
Specifier = checked(SpecifierSet)


class AxesTable(Table):
    """These are the axes of [matrix] or of an [[include]]. Each combination of their values is a cell."""

    framework: Frameworks
    """PEP 440 requirements, such as "torch==2.8.0". A range takes the newest release that fits the cell.
    "torch + jax" puts two in one image."""
    cuda: Cudas = ["auto"]
    """CUDA versions, such as "12.8", "12.8.1" or "12"."""
    cudnn: Cudnns = ["auto"]
    """cuDNN versions, such as "9.10". "auto" is the release that the framework ships or was tested with."""
    python: Pythons = ["auto"]
    """Python versions, such as "3.12" or "3.12.7"."""
    platform: Platforms | None = None
    """Either or both of "amd64" and "arm64". By default they are those of the targets, or else amd64."""
    axes: dict[str, SomeLines] = {}
    """Extra axes: julia, mpi, gcc, numpy, base, flavour, or one of your own."""

    @field_validator("axes")
    @classmethod
    def _check_axes(cls, axes: dict[str, list[str]], info: ValidationInfo) -> dict[str, list[str]]:
        """Refuse unknown axes and values, and values that would make the cells' ids ambiguous or too long."""
        longest_addition = 0
        for name, texts in axes.items():
            for text in texts:
                values.vocabulary(info).axis(name).check(text)
                if name == "base":
                    values.check_base(text)
            id_words = {axis_word(name, text) for text in texts}
            if len(id_words) < len(set(texts)):
                raise ValueError(f"two values of {name} would give cells the same id")
            longest_addition += len("-") + max(map(len, id_words))
        if longest_addition > _ROOM_FOR_AXES:
            raise ValueError("these make a cell's id too long for a tag; move an axis with one value to [image]")
        return axes


class TargetTable(Table):
    """A [[target]] is a kind of machine that the images are for."""

    gpu: values.GPU | None = None
    """A name, "sm_80", "8.0", or an instance type such as "p4d.24xlarge"."""
    driver: Driver | None = None
    """A driver version such as "550.127.05", or a branch such as "550"."""
    platform: values.PLATFORM | None = None
    """Its processor. Write "arm64" for an Arm host with a GPU that x86-64 hosts have too."""
    gpus: int | None = Field(default=None, ge=1, le=64)
    """Certify on this many GPUs."""
    forward_compatibility: bool = False
    """The image gets NVIDIA's forward-compatibility libraries, so an older driver may do."""
    name: values.LINE = ""
    """What to call it in reports."""
    node_selector: dict[str, values.LINE] = {}
    """On Kubernetes, the labels of its nodes, in place of NVIDIA's."""
    slurm: SlurmJobTable = SlurmJobTable.model_construct()
    """On Slurm, what its jobs ask for, in place of what [slurm] says."""

    @model_validator(mode="after")
    def _names_a_machine(self) -> TargetTable:
        if self.gpu is None and self.driver is None:
            raise ValueError("a target needs a gpu or a driver")
        return self


class OverrideTable(ImageTable, SomeConditions):
    """An [[override]] gives more image settings to the cells that meet its conditions."""


class SolveTable(Table):
    """These settings limit what the solver may choose."""

    pypi_only: bool = False
    """Use only PyPI's builds, for sites that reach no other index."""
    as_of: datetime.date | None = None
    """Use only releases that existed on this day, such as 2022-08-01."""


class GpuTable(Table):
    """A [[gpu]] describes a GPU that the catalog lacks."""

    name: values.LINE
    capability: values.CAPABILITY
    datacenter: bool | None = None
    """Whether it qualifies for forward compatibility."""
    source: values.LINE = ""


class FactTable(Table):
    """A [[fact]] corrects what the catalog says about some builds of a framework."""

    framework: values.FRAMEWORK
    """The builds that it is about, such as "torch==2.7.*+cu128"."""
    cuda: Cuda | None = None
    """The oldest CUDA that they run on."""
    cudnn: Cudnn | None = None
    """The oldest cuDNN that they run on."""
    pythons: Pythons | None = None
    cubins: Cubins | None = None
    ptx: values.CAPABILITY | None = None
    numpy_abi: Specifier | None = None
    """The NumPy releases that they work with, such as "<2"."""
    source: values.LINE = ""


class CheckTable(CommandTable, Conditions):
    """A [[smoke.check]] is a check of your own, for the cells that meet its conditions. It passes by exiting 0."""


class SmokeTable(Table):
    """These are the smoke suite's limits, and your own checks."""

    memory: values.SIZE | None = None
    """The container's memory limit, such as "8g"."""
    timeout: int = Field(default=300, ge=1)
    """Seconds that one check may take."""
    cifar10_images: int = Field(default=5000, ge=2000, le=50000)
    cifar10_epochs: int = Field(default=1, ge=1, le=1000)
    check: Tables[CheckTable] = []
    """Your own checks. Each is required of the cells that it matches."""
    package: Tables[PackageTable] = []
    """How to test packages whose metadata doesn't tell."""
    probe: Tables[ProbeTable] = []
    """Your own probes of packages. They take the place of envbuild's for the same package."""


class WaiveTable(SomeConditions):
    """A waiver lets the cells that meet its conditions fail without closing the gate, until a date."""

    checks: Lines = []
    """The checks that may fail. If none are named, any may."""
    reason: values.LINE = Field(min_length=1)
    until: datetime.date
    """Its last day, such as 2027-03-31."""


class GateTable(Table):
    """These settings say what the gate counts as a regression."""

    slowdown: float = Field(default=1.25, gt=1)
    """A training step that takes more than this many times as long, on the same GPU model, is a regression."""
    waive: Tables[WaiveTable] = []
    """Known failures that don't close the gate."""


class TolerationTable(Table):
    """A toleration, as Kubernetes defines it, lets the Jobs run on tainted nodes."""

    key: values.LINE | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: values.LINE | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class KubernetesTable(Table):
    """These settings say where and how Jobs run on a Kubernetes cluster."""

    context: values.LINE | None = None
    """A context of your kubeconfig. The default is its current one."""
    namespace: values.OBJECT_NAME | None = None
    """The namespace of the Jobs. The default is the context's."""
    tolerations: Tables[TolerationTable] = []
    runtime_class: values.OBJECT_NAME | None = None
    pull_secrets: ObjectNames = []
    patch: values.LINE | None = None
    """A YAML file that is merged into the pod template."""
    in_flight: int = Field(default=ClusterSettings.in_flight, ge=1)
    """The most Jobs that may be under way at once."""
    schedule_timeout: int = Field(default=ClusterSettings.schedule_timeout, ge=1, le=10**7)
    """Seconds that a Job may be stuck, as when no node matches."""
    queue_timeout: int = Field(default=ClusterSettings.queue_timeout, ge=1, le=10**7)
    """Seconds that a Job may wait for a busy GPU, a queue or its image."""


class MatrixFile(Table):
    """A matrix file says which cells to solve, what goes into their images, and how to test them."""

    format: Literal[1] = 1
    name: values.PROJECT_NAME | None = None
    """The project's name. Its images are also tagged NAME:ID."""
    recipes: Lines = []
    """Files that describe more frameworks."""
    matrix: AxesTable
    axis: dict[str, AxisTable] = {}
    """Extra axes of your own."""
    target: Tables[TargetTable] = []
    """Machines that the images are for. A cell is kept if it serves at least one."""
    exclude: Tables[SomeConditions] = []
    include: Tables[AxesTable] = []
    image: MatrixImageTable = MatrixImageTable.model_construct()
    override: Tables[OverrideTable] = []
    """More [image] settings for the cells that match. Lists add up; other values replace."""
    solve: SolveTable = SolveTable.model_construct()
    rule: Tables[RuleTable] = []
    """Your own rules."""
    gpu: Tables[GpuTable] = []
    """GPUs that the catalog lacks."""
    fact: Tables[FactTable] = []
    """Corrections to the catalog."""
    addon: Tables[AddonTable] = []
    """Your own facts about packages that are compiled against a framework, or need the system's libraries."""
    smoke: SmokeTable = SmokeTable.model_construct()
    gate: GateTable = GateTable.model_construct()
    kubernetes: KubernetesTable = KubernetesTable.model_construct()
    slurm: SlurmTable = SlurmTable.model_construct()


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a matrix file."""
    return json_schema_of(MatrixFile, "envbuild matrix.toml")
