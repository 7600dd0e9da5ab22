"""The catalog's records. The solver caches by their identity, so each is made once."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.version import Version

from envbuild.catalog.nvidia import Need
from envbuild.catalog.recipe import Limit, Recipe, Release
from envbuild.util.versions import Range, Ver, dotted

PYPI = "pypi"
CONDA = "conda-forge"


@dataclass(frozen=True, eq=False)
class Cuda:
    version: Ver  # a minor, or one update of it where the user named one
    known: bool
    driver: Ver | None = None
    weak_driver: bool = False
    toolkit: str | None = None  # the cuda-toolkit release that has its wheels
    companions: Mapping[str, str] = field(default_factory=dict)
    on_conda: bool = False  # as one package, which is how it was before CUDA 12
    gcc: int | None = None  # the highest that its nvcc accepts
    targets: tuple[Ver, ...] = ()  # the compute capabilities that it compiles for
    assumed: bool = False  # only its wheels are known, and its GPUs and drivers are taken from the release before

    def __str__(self) -> str:
        return dotted(self.version)


NO_CUDA = Cuda((), known=True)


@dataclass(frozen=True)
class CudnnSeries:
    range: Range
    cuda: Range
    lowest: Ver
    highest: Ver | None
    weak: bool
    source: str


@dataclass(frozen=True, eq=False)
class Cudnn:
    version: Ver
    known: bool
    series: CudnnSeries | None
    wheels: Mapping[int, Ver] = field(default_factory=dict)  # CUDA major -> the glibc that its wheel needs
    on_conda: bool = False
    assumed: bool = False  # only its wheels are known, and its GPUs are taken from the releases before

    def __str__(self) -> str:
        return dotted(self.version[:3])


@dataclass(frozen=True)
class Index:
    """Where a build that PyPI lacks is published."""

    name: str
    url: str
    projects: tuple[str, ...]
    flat: bool = False


@dataclass(frozen=True, eq=False)
class Framework:
    name: str
    libraries: tuple[str, ...]  # NVIDIA components that it must be able to load
    components: tuple[str, ...]  # more that its images hold
    uses_cudnn: bool
    cuda_home: bool  # it looks for headers or tools under /usr/local/cuda
    install_note: str
    data: Mapping[str, Any]
    recipe: Recipe | None = None

    @functools.cached_property
    def uses_cuda(self) -> bool:
        return self.recipe is None or self.recipe.uses_cuda


def unread_recipe(name: str, uses_cudnn: bool = False) -> Framework:
    """A framework that is known by its name alone. It allows any CUDA."""
    anything = Limit((Range(()),), "of any release")
    release = Release("0", cuda=anything, cudnn=anything if uses_cudnn else None)
    return Framework(name, (), (), uses_cudnn, False, "", {"smoke": {"lacks": ["compile"]}}, Recipe(Path(), (release,)))


@dataclass(frozen=True, eq=False)
class Build:
    """One release of a framework, compiled for one CUDA."""

    framework: Framework
    version: Version
    cuda: Ver  # the oldest minor that it runs on
    requirements: tuple[str, ...]
    extras: tuple[str, ...]
    index: Index | None = None
    known: bool = True
    yanked: bool = False
    pythons: tuple[Ver, ...] = ()
    glibc: Ver = ()
    needs: Mapping[str, Need] = field(default_factory=dict)
    ranges: bool = False  # its maker allows any later CUDA and cuDNN of the same major
    default_cuda: Ver = ()
    cudnn: Ver = ()
    default_cudnn: Ver = ()
    bundled: bool = False  # CUDA and cuDNN are inside its wheel
    numpy: str = ""
    numpy_abi: str = ""
    cubins: tuple[str, ...] = ()
    ptx: Ver | None = None
    jit: bool = False  # it compiles its kernels with the cell's toolkit
    lowest: Ver | None = None
    highest: Ver | None = None
    weak: frozenset[str] = frozenset()
    sources: Mapping[str, str] = field(default_factory=dict)
    limits: Release | None = None  # of a recipe's
    assumed: bool = False  # the GPUs that it serves are taken from another release

    @property
    def libraries(self) -> tuple[str, ...]:
        return self.framework.libraries

    @functools.cached_property
    def release(self) -> str:
        return str(self.version)

    def __str__(self) -> str:
        return f"{self.framework.name} {self.version}"

    @property
    def label(self) -> str:
        return str(self) if self.limits else f"{self} for CUDA {self.cuda[0] if self.ranges else dotted(self.cuda)}"

    def source(self, fact: str) -> str:
        return self.sources.get(fact) or self.sources["metadata"]
