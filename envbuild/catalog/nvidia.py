"""How NVIDIA names its wheels, and what a framework's metadata asks of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from envbuild.catalog.platform import AMD64, Platform
from envbuild.util.versions import Ver, dotted

if TYPE_CHECKING:
    from packaging.requirements import Requirement

TOOLKIT = "cuda-toolkit"
# Released apart from the toolkit. Unlike the toolkit's own parts, they kept their -cuNN suffix in CUDA 13.
SEPARATE = ("cudnn", "nccl", "nvshmem", "cusparselt")
_COMPONENT = re.compile(
    r"nvidia-(cuda-(?!python|bindings|core)[a-z-]+?|cu(?:blas|dnn|fft|file|rand|solver|sparse|sparselt)"
    r"|nccl|npp|nv(?:fatbin|jitlink|jpeg|ml-dev|ptxcompiler|shmem|tx|vm))(?:-cu(\d+))?"
)


class Need(NamedTuple):
    specifier: str
    hard: bool  # installed with the framework whatever its extras, so a change has to be forced


def component_of(project: str) -> str | None:
    """`nvidia-cublas-cu12` and `nvidia-cublas` are both `cublas`."""
    if project == TOOLKIT:
        return TOOLKIT
    found = _COMPONENT.fullmatch(project)
    return found[1] if found else None


def project_of(component: str, cuda_major: int) -> str:
    if component == TOOLKIT:
        return TOOLKIT
    suffixed = cuda_major < 13 or component in SEPARATE
    return f"nvidia-{component}-cu{cuda_major}" if suffixed else f"nvidia-{component}"


def cuda_major_of(project: str, version: str) -> int | None:
    """The CUDA major that an NVIDIA wheel belongs to, where its name or number tells."""
    if found := _COMPONENT.fullmatch(project):
        if found[2]:
            return int(found[2])
        if found[1] in ("cuda-runtime", "cuda-nvrtc", "cuda-cupti", "cuda-nvcc", "cublas", "nvjitlink"):
            return int(version.split(".")[0])
    return None


def applicable(
    lines: Iterable[str], python: Ver, extras: Sequence[str] = (), platform: Platform = AMD64
) -> list[Requirement]:
    """The Requires-Dist lines that hold inside an image, whatever machine is asking."""
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    full = dotted((*python, 0)[:3])
    image = {
        "implementation_name": "cpython",
        "implementation_version": full,
        "os_name": "posix",
        "platform_machine": platform.machine,
        "platform_python_implementation": "CPython",
        "platform_release": "0",
        "platform_system": "Linux",
        "python_full_version": full,
        "python_version": dotted(python[:2]),
        "sys_platform": "linux",
    }
    found = []
    for line in lines:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:  # old wheels have lines that only uv's lenient parser takes
            continue
        marker = requirement.marker
        if marker is None or any(marker.evaluate({**image, "extra": extra}) for extra in ("", *extras)):
            requirement.name = canonicalize_name(requirement.name)
            found.append(requirement)
    return found


def read_needs(lines: Sequence[str], python: Ver, extras: Sequence[str]) -> dict[str, Need]:
    """NVIDIA's parts among a framework's requirements.

    Only these are taken from its CUDA extras. That leaves out the TensorRT pins that can't be met in some
    TensorFlow releases, and going by component mends onnxruntime 1.27's misspelt project names.
    """
    hard = {requirement.name for requirement in applicable(lines, python)}
    return {
        component: Need(str(requirement.specifier), requirement.name in hard)
        for requirement in applicable(lines, python, extras)
        if (component := component_of(requirement.name))
    }


def lower_bound(specifier: str) -> Ver | None:
    found = re.search(r"(?:==|>=|~=)(\d+(?:\.\d+)*)", specifier)
    return tuple(map(int, found[1].split("."))) if found else None


def is_exact(specifier: str) -> bool:
    return re.fullmatch(r"==\d+\.\d+[^,]*", specifier) is not None


def toolkit_components(requires: Sequence[str]) -> dict[str, str]:
    return {
        component: dotted(bound)
        for requirement in applicable(requires, (3, 12), ["all"])
        if (component := component_of(requirement.name)) and (bound := lower_bound(str(requirement.specifier)))
    }
