"""Decides where a cell's CUDA, cuDNN and compilers come from: NVIDIA's wheels, conda-forge, or an nvidia/cuda base."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from envbuild.catalog import data_file
from envbuild.catalog.model import Build, Cuda, Cudnn
from envbuild.solver.model import Cell, Stack
from envbuild.util.versions import Ver, dotted, ver

FIRST_NVCC = (12,)  # conda-forge's earlier toolkits have no compiler
# The libstdc++ of Debian 12 and Ubuntu 22.04 runs what this gcc builds.
_USUAL_GCC = 12
_FIRST_SPLIT_TOOLKIT = (12,)  # before it, conda-forge has all of CUDA in one package
_USUAL_ARCHITECTURES = ((7, 5), (8, 0), (9, 0), (10, 0), (12, 0))
_NVIDIA_TAG = re.compile(
    r"(?:^|/)nvidia/cuda:(?P<cuda>\d+\.\d+)[\d.]*(?:-cudnn(?P<cudnn>\d*))?-(?P<kind>base|runtime|devel)-"
)


class NvidiaBase(NamedTuple):
    """What the tag of an nvidia/cuda image says that it holds."""

    cuda: Ver
    cudnn: Ver  # the major, where the tag has it
    has_nvcc: bool


def nvidia_base(base: str) -> NvidiaBase | None:
    """Read the tag of an nvidia/cuda image. Return None for any other base."""
    tag = _NVIDIA_TAG.search(base)
    if tag is None:
        return None
    cudnn = ver(tag["cudnn"]) if tag["cudnn"] else ()
    return NvidiaBase(ver(tag["cuda"]), cudnn, has_nvcc=tag["kind"] == "devel")


def installs_cuda_itself(build: Build) -> bool:
    """Tell whether installing a build always brings a CUDA, inside its wheel or as its dependencies."""
    return build.bundled or build.has_own_index or build.has_hard_needs


def cuda_has_wheels(build: Build, cuda: Cuda) -> bool:
    """Tell whether pip can supply this CUDA for a build. One that the catalog lacks is assumed to have wheels."""
    comes_with_build = cuda.version[:2] == build.cuda and (build.bundled or build.has_hard_needs)
    return bool(cuda.toolkit) or not cuda.known or comes_with_build


def cudnn_has_wheels(build: Build, cuda: Cuda, cudnn: Cudnn | None) -> bool:
    """Tell whether pip can supply this cuDNN, if any. One that the catalog doesn't know is assumed to have wheels."""
    return cudnn is None or not cudnn.known or build.bundled or cuda.version[0] in cudnn.wheels


def from_conda(build: Build, cuda: Cuda, cudnn: Cudnn | None) -> bool:
    """Tell whether CUDA and cuDNN come from conda-forge, for lack of wheels.

    Either both do or neither does, since each side's cuDNN brings a cuBLAS of its own.
    """
    if not cuda.on_conda or (cuda_has_wheels(build, cuda) and cudnn_has_wheels(build, cuda, cudnn)):
        return False
    return (cudnn is None or cudnn.on_conda) and not installs_cuda_itself(build)


def conda_cuda(stack: Stack) -> list[str]:
    """List the conda packages that make up a stack's CUDA and cuDNN."""
    libraries = {library for build in stack.builds for library in build.libraries}
    minor = dotted(stack.cuda.version[:2])
    cudnn = [f"cudnn={dotted(stack.cudnn.version[:3])}"] if stack.cudnn else []
    if stack.cuda.version < _FIRST_SPLIT_TOOLKIT:
        nccl = ["nccl"] if "nccl" in libraries else []
        return [f"cudatoolkit={minor}", *cudnn, *nccl]
    conda_names = data_file("cuda")["conda"]["names"]
    packages = sorted(conda_names[library] for library in libraries if library in conda_names)
    headers = [f"{package}-dev" for package in packages if package != "nccl"] if stack.image.devel else []
    return [f"cuda-version={minor}", *cudnn, *packages, *headers]


def needs_nvcc(stack: Stack) -> bool:
    """Tell whether nvcc has to be installed: the image is a devel one with CUDA, and its base has no nvcc."""
    base = nvidia_base(stack.image.base)
    base_has_nvcc = base is not None and base.has_nvcc
    return stack.image.devel and bool(stack.cuda.version) and not base_has_nvcc


def toolchain(stack: Stack, glibc: Ver) -> list[str]:
    """List the conda packages of gcc and nvcc, if the stack's image has those."""
    image = stack.image
    if not (image.devel or image.gcc):
        return []
    gcc = image.gcc or min(stack.cuda.gcc or _USUAL_GCC, _USUAL_GCC)
    # A C library of its own keeps nvcc from the headers of a base that is newer than this CUDA.
    sysroot = "2.28" if glibc >= (2, 28) else "2.17"
    subdir = image.platform.conda_subdir
    specs = [f"gxx_impl_{subdir}={gcc}", f"sysroot_{subdir}={sysroot}", "make"]
    if needs_nvcc(stack):
        specs += [f"cuda-version={dotted(stack.cuda.version[:2])}", *data_file("cuda")["conda"]["compiler"]]
    return specs


def build_architectures(cell: Cell) -> list[Ver]:
    """List the compute capabilities to compile for: each target's, or the nearest below it that the CUDA knows.

    A cell without such targets gets the usual ones, or failing those the newest that its CUDA knows.
    """
    known = cell.chosen.cuda.targets
    for_targets = set()
    for capability in (target.gpu.capability for target in cell.serves if target.gpu):
        if not_newer := [architecture for architecture in known if architecture <= capability]:
            for_targets.add(max(not_newer))
    usual: list[Ver] = [architecture for architecture in _USUAL_ARCHITECTURES if architecture in known]
    return sorted(for_targets) or usual or list(known[-1:])


def cubin_serves(compiled: Iterable[Ver], capability: Ver) -> bool:
    """Tell whether a cubin for any of these architectures runs on a GPU: one of its major, from its minor up."""
    return any(architecture[0] == capability[0] and architecture <= capability for architecture in compiled)


def is_compiled_for(cell: Cell, capability: Ver) -> bool:
    """Tell whether the binaries that an image compiled itself run on a GPU. It is true of an image that has none."""
    image = cell.chosen.image
    if not (image.devel and image.binaries and cell.cuda):
        return True
    architectures = build_architectures(cell)
    # The newest architecture gets PTX too, which serves every later GPU.
    return capability >= architectures[-1] or cubin_serves(architectures, capability)
