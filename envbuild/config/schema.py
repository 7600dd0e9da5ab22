# mypy: disable-error-code="valid-type"
"""The shape of matrix.toml. The JSON Schema for editors is generated from these models."""

from __future__ import annotations

import datetime
from typing import Any, Literal

from packaging.specifiers import SpecifierSet
from pydantic import Field, ValidationInfo, field_validator, model_validator

from envbuild.catalog.recipe import axis_word
from envbuild.config import values
from envbuild.config.kubernetes import ClusterSettings
from envbuild.config.tables import (
    AxisTable,
    CommandTable,
    Conditions,
    ImageTable,
    Lines,
    RuleTable,
    SomeConditions,
    SomeLines,
    Table,
)
from envbuild.config.values import Tables, checked, one_or_more, version

FORMAT = 1
_ROOM_FOR_AXES = 48  # in a cell's id

Frameworks: Any = one_or_more(values.FRAMEWORKS, 1)
Cudas, Cudnns, Pythons = (one_or_more(version(axis), 1) for axis in ("cuda", "cudnn", "python"))
Cuda, Cudnn, Driver = map(version, ("cuda", "cudnn", "driver"))
Cubins = one_or_more(values.CUBIN, 1)
ObjectNames = one_or_more(values.OBJECT_NAME)
Specifier = checked(SpecifierSet, numbers=False)


class AxesTable(Table):
    framework: Frameworks
    """PEP 440 requirements, such as "torch==2.8.0". A range takes the newest release that fits the cell.
    "torch + jax" puts two in one image."""
    cuda: Cudas = ["auto"]
    """Such as "12.8", "12.8.1" or "12"."""
    cudnn: Cudnns = ["auto"]
    """Such as "9.10". "auto" is the release that the framework ships or was tested with."""
    python: Pythons = ["auto"]
    """Such as "3.12" or "3.12.7"."""
    axes: dict[str, SomeLines] = {}
    """Extra axes: julia, mpi, gcc, numpy, base, flavour, or one of your own."""

    @field_validator("axes")
    @classmethod
    def _are_known(cls, axes: dict[str, list[str]], info: ValidationInfo) -> dict[str, list[str]]:
        for name, texts in axes.items():
            for text in texts:
                values.vocabulary(info).axis(name).check(text)
                if name == "base":
                    values.check_base(text)
            if len({axis_word(name, text) for text in texts}) < len(set(texts)):
                raise ValueError(f"two values of {name} would give cells the same id")
        if sum(max(len(axis_word(name, it)) + 1 for it in texts) for name, texts in axes.items()) > _ROOM_FOR_AXES:
            raise ValueError("these make a cell's id too long for a tag; move an axis with one value to [image]")
        return axes


class TargetTable(Table):
    gpu: values.GPU | None = None
    """A name, "sm_80", "8.0", or an instance type such as "p4d.24xlarge"."""
    driver: Driver | None = None
    """Such as "550.127.05", or a branch such as "550"."""
    gpus: int | None = Field(default=None, ge=1, le=64)
    """Certify on this many GPUs."""
    forward_compatibility: bool = False
    """The machine has NVIDIA's cuda-compat package, so an older driver may do."""
    name: values.LINE = ""
    """What to call it in reports."""
    node_selector: dict[str, values.LINE] = {}
    """On Kubernetes, the labels of its nodes, in place of NVIDIA's."""

    @model_validator(mode="after")
    def _names_a_machine(self) -> TargetTable:
        if self.gpu is None and self.driver is None:
            raise ValueError("a target needs a gpu or a driver")
        return self


class OverrideTable(ImageTable, SomeConditions):
    pass


class SolveTable(Table):
    pypi_only: bool = False
    """Use only PyPI's builds, for sites that reach no other index."""


class GpuTable(Table):
    name: values.LINE
    capability: values.CAPABILITY
    datacenter: bool | None = None
    """Whether it qualifies for forward compatibility."""
    source: values.LINE = ""


class FactTable(Table):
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
    """It passes by exiting 0."""


class SmokeTable(Table):
    memory: values.SIZE | None = None
    """The container's memory limit, such as "8g"."""
    timeout: int = Field(default=300, ge=1)
    """Seconds that one check may take."""
    cifar10_images: int = Field(default=5000, ge=2000, le=50000)
    cifar10_epochs: int = Field(default=1, ge=1, le=1000)
    check: Tables[CheckTable] = []
    """Your own checks. Each is required of the cells that it matches."""


class WaiveTable(SomeConditions):
    checks: Lines = []
    """The checks that may fail. Default: any."""
    reason: values.LINE = Field(min_length=1)
    until: datetime.date
    """Its last day, such as 2027-03-31."""


class GateTable(Table):
    slowdown: float = Field(default=1.25, gt=1)
    """A training step that takes more than this many times as long, on the same GPU model, is a regression."""
    waive: Tables[WaiveTable] = []
    """Known failures that don't close the gate."""


class TolerationTable(Table):
    key: values.LINE | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: values.LINE | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class KubernetesTable(Table):
    context: values.LINE | None = None
    """Of your kubeconfig. Default: its current one."""
    namespace: values.OBJECT_NAME | None = None
    """Default: the context's."""
    tolerations: Tables[TolerationTable] = []
    runtime_class: values.OBJECT_NAME | None = None
    pull_secrets: ObjectNames = []
    patch: values.LINE | None = None
    """A YAML file that is merged into the pod template."""
    in_flight: int = Field(default=ClusterSettings.in_flight, ge=1)
    """The most Jobs at once."""
    schedule_timeout: int = Field(default=ClusterSettings.schedule_timeout, ge=1, le=10**7)
    """Seconds that a Job may be stuck, as when no node matches."""
    queue_timeout: int = Field(default=ClusterSettings.queue_timeout, ge=1, le=10**7)
    """Seconds that it may wait for a busy GPU, a queue or its image."""


class MatrixFile(Table):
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
    image: ImageTable = ImageTable()
    override: Tables[OverrideTable] = []
    """More [image] settings for the cells that match. Lists add up; other values replace."""
    solve: SolveTable = SolveTable()
    rule: Tables[RuleTable] = []
    """Your own rules."""
    gpu: Tables[GpuTable] = []
    """GPUs that the catalog lacks."""
    fact: Tables[FactTable] = []
    """Corrections to the catalog."""
    smoke: SmokeTable = SmokeTable()
    gate: GateTable = GateTable()
    kubernetes: KubernetesTable = KubernetesTable()


def json_schema() -> dict[str, Any]:
    schema = MatrixFile.model_json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "envbuild matrix.toml"}
