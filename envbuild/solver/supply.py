"""Where a cell's CUDA, cuDNN and compilers come from: NVIDIA's wheels, conda-forge, or an nvidia/cuda base."""

from __future__ import annotations

import re
from typing import NamedTuple

from envbuild.catalog import data_file
from envbuild.catalog.model import Build, Cuda, Cudnn
from envbuild.solver.model import Cell, Stack
from envbuild.util.versions import Ver, dotted, ver

FIRST_NVCC = (12,)  # conda-forge's earlier toolkits have no compiler
# The libstdc++ of Debian 12 and Ubuntu 22.04 runs what this gcc builds.
_USUAL_GCC = 12
_USUAL_ARCHITECTURES = ((7, 5), (8, 0), (9, 0), (10, 0), (12, 0))
_NVIDIA_TAG = re.compile(
    r"(?:^|/)nvidia/cuda:(?P<cuda>\d+\.\d+)[\d.]*(?:-cudnn(?P<cudnn>\d*))?-(?P<kind>base|runtime|devel)-"
)


class NvidiaBase(NamedTuple):
    cuda: Ver
    cudnn: Ver  # the major, where the tag has it
    has_nvcc: bool


def nvidia_base(base: str) -> NvidiaBase | None:
    if not (found := _NVIDIA_TAG.search(base)):
        return None
    return NvidiaBase(ver(found["cuda"]), ver(found["cudnn"]) if found["cudnn"] else (), found["kind"] == "devel")


def installs_cuda_itself(build: Build) -> bool:
    own_index = build.index is not None and not build.index.flat
    return build.bundled or own_index or any(need.hard for need in build.needs.values())


def cuda_has_wheels(build: Build, cuda: Cuda) -> bool:
    brings_it = cuda.version[:2] == build.cuda and (build.bundled or any(need.hard for need in build.needs.values()))
    return bool(cuda.toolkit or not cuda.known or brings_it)


def cudnn_has_wheels(build: Build, cuda: Cuda, cudnn: Cudnn | None) -> bool:
    return cudnn is None or not cudnn.known or build.bundled or cuda.version[0] in cudnn.wheels


def from_conda(build: Build, cuda: Cuda, cudnn: Cudnn | None) -> bool:
    """Both or neither: each side's cuDNN brings a cuBLAS of its own."""
    if not cuda.on_conda or (cuda_has_wheels(build, cuda) and cudnn_has_wheels(build, cuda, cudnn)):
        return False
    return (cudnn is None or cudnn.on_conda) and not installs_cuda_itself(build)


def conda_cuda(stack: Stack) -> list[str]:
    """The conda packages that make up the cell's CUDA and cuDNN."""
    names, libraries = data_file("cuda")["conda"]["names"], {it for build in stack.builds for it in build.libraries}
    specs = [f"cudnn={dotted(stack.cudnn.version[:3])}"] if stack.cudnn else []
    if stack.cuda.version < (12,):
        return [f"cudatoolkit={dotted(stack.cuda.version[:2])}", *specs, *(["nccl"] if "nccl" in libraries else [])]
    parts = sorted(names[it] for it in libraries if it in names)
    headers = [f"{it}-dev" for it in parts if it != "nccl" and stack.image.devel]
    return [f"cuda-version={dotted(stack.cuda.version[:2])}", *specs, *parts, *headers]


def needs_nvcc(stack: Stack) -> bool:
    base = nvidia_base(stack.image.base)
    return stack.image.devel and bool(stack.cuda.version) and not (base and base.has_nvcc)


def toolchain(stack: Stack, glibc: Ver) -> list[str]:
    """The conda packages of gcc and nvcc, if the cell has those."""
    image = stack.image
    if not (image.devel or image.gcc):
        return []
    gcc = image.gcc or min(stack.cuda.gcc or _USUAL_GCC, _USUAL_GCC)
    # Its own C library keeps nvcc from the headers of a base that is newer than this CUDA.
    subdir = stack.image.platform.conda_subdir
    specs = [f"gxx_impl_{subdir}={gcc}", f"sysroot_{subdir}={'2.28' if glibc >= (2, 28) else '2.17'}", "make"]
    if needs_nvcc(stack):
        specs += [f"cuda-version={dotted(stack.cuda.version[:2])}", *data_file("cuda")["conda"]["compiler"]]
    return specs


def build_architectures(cell: Cell) -> list[Ver]:
    """What to compile for: each target, or the nearest below it that this CUDA knows. With none, the usual ones."""
    known, found = cell.chosen.cuda.targets, set()
    for capability in (target.gpu.capability for target in cell.serves if target.gpu):
        below = [it for it in known if it <= capability]
        found.update(sorted(below, key=lambda it: (it[0] == capability[0], it))[-1:])
    return sorted(found) or [it for it in _USUAL_ARCHITECTURES if it in known] or list(known[-1:])


def is_compiled_for(cell: Cell, capability: Ver) -> bool:
    """False where the image's own binaries were built for other GPUs. The newest of those has PTX too."""
    image = cell.chosen.image
    if not (image.devel and image.binaries and cell.cuda):
        return True
    built = build_architectures(cell)
    return capability >= built[-1] or any(it[0] == capability[0] and it <= capability for it in built)
