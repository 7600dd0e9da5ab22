# mypy: disable-error-code="valid-type"
"""The shape of a recipe file. The JSON Schema for editors is generated from these models and their docstrings."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, model_validator

from envbuild.catalog.recipe import KERNELS
from envbuild.config import tables, values
from envbuild.config.tables import AxisTable, CommandTable, ImageTable, RuleTable, Table
from envbuild.config.values import Tables, one_or_more

FORMAT = 1

Library = Literal[
    "cuda-runtime", "cublas", "cufft", "curand", "cusolver", "cusparse", "cuda-nvrtc", "cuda-cupti", "nccl"
]
AdapterCheck = Literal[
    "compile", "conv", "conv-variants", "pooling", "matmul", "fft", "lstm", "float16", "bfloat16", "jit",
    "cudnn-used", "cifar10", "shared-device", "multi-gpu",
]  # fmt: skip
Versions: Any = one_or_more(values.RELEASE)
Capabilities = one_or_more(values.version_range("capability"))


class ReleaseTable(tables.AxisConditions):
    """A [[release]] says what some versions of the framework work with."""

    version: Versions
    """One version, or several that have all else in common."""
    cuda: tables.CudaRanges | None = None
    """The CUDA versions, such as ">=9.2,<11". Without them, the framework computes on the CPU alone."""
    cudnn: tables.CudnnRanges | None = None
    """The cuDNN versions. Without them, its images have no cuDNN."""
    python: tables.PythonRanges | None = None
    gpu: Capabilities | None = None
    """Compute capabilities, such as ">=3.5"."""
    image: ImageTable = ImageTable.model_construct()
    """More settings for these releases."""


class AdapterTable(Table):
    """The [adapter] names the code through which the suite's own checks drive the framework."""

    file: values.INSIDE
    """A Python file with one subclass of smoke.recipe.Adapter."""
    checks: list[AdapterCheck]
    """The suite's checks that it serves."""
    files: tables.Paths = []

    @model_validator(mode="after")
    def _serves_a_kernel_check(self) -> AdapterTable:
        if not set(KERNELS) & set(self.checks):
            raise ValueError(f"its checks must have one of {', '.join(KERNELS)}")
        return self


class CheckTable(CommandTable):
    """A [[check]] is a script or a command that tests the framework."""

    numerical: bool = False
    """Whether it holds computed results against known ones, and says on which device they were computed."""
    gpu_only: bool = False
    """Leave it out of runs on the CPU."""


class RecipeFile(Table):
    """A recipe describes a framework that the catalog lacks: its releases, and how to install and test it."""

    format: Literal[1] = 1
    name: values.LETTERS
    libraries: list[Library] = []
    """CUDA's libraries that it needs, beside the runtime and cuDNN."""
    release: Tables[ReleaseTable] = Field(min_length=1)
    image: ImageTable = ImageTable.model_construct()
    adapter: AdapterTable | None = None
    check: Tables[CheckTable] = []
    """Commands that report in the suite's JSON lines."""
    axis: dict[str, AxisTable] = {}
    rule: Tables[RuleTable] = []
    """Rules for this framework's cells."""
