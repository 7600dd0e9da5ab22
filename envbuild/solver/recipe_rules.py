"""Rules on what a recipe's releases allow, on compilers, and on the stack that an nvidia/cuda base brings.

The docstring of a rule is shown to users, and the names of its parameters matter: see `rules`.
"""

from __future__ import annotations

from envbuild.catalog import Catalog
from envbuild.catalog.model import Build, Cuda, Cudnn
from envbuild.catalog.recipe import Limit
from envbuild.solver.image import ImageSettings
from envbuild.solver.model import Target
from envbuild.solver.rules import Problem, rejection_level, rule
from envbuild.solver.supply import FIRST_NVCC, nvidia_base
from envbuild.util.versions import Ver, dotted, driver_text, older, ver

_TAG_SOURCE = "the base's tag"


def _outside(build: Build, title: str, limit: Limit | None, version: Ver) -> Problem | None:
    """Return a problem if a version is outside a recipe's limit. `title` says what it is a version of."""
    if limit is None or version in limit:
        return None
    return Problem(f"{build} needs {title} {limit.text}, not {dotted(version[:3])}", build.source("metadata"))


@rule("recipe-cuda", "cuda")
def recipe_cuda(_: Catalog, build: Build, cuda: Cuda) -> Problem | None:
    """A recipe's release allows this CUDA."""
    return _outside(build, "CUDA", build.recipe_release.cuda, cuda.version) if build.recipe_release else None


@rule("recipe-cudnn", "cudnn")
def recipe_cudnn(_: Catalog, build: Build, cudnn: Cudnn | None) -> Problem | None:
    """A recipe's release allows this cuDNN."""
    return (
        _outside(build, "cuDNN", build.recipe_release.cudnn, cudnn.version) if build.recipe_release and cudnn else None
    )


@rule("recipe-python", "python")
def recipe_python(_: Catalog, build: Build, python: Ver) -> Problem | None:
    """A recipe's release allows this Python."""
    return _outside(build, "Python", build.recipe_release.python, python) if build.recipe_release else None


@rule("recipe-gpu", "gpu")
def recipe_gpu(_: Catalog, build: Build, target: Target) -> Problem | None:
    """A recipe's release allows this GPU."""
    if not (build.recipe_release and target.gpu):
        return None
    problem = _outside(build, "compute capability", build.recipe_release.gpu, target.gpu.capability)
    return problem._replace(level=rejection_level(target.gpu.weak)) if problem else None


@rule("recipe-axis", "framework")
def recipe_axis(_: Catalog, build: Build, python: Ver, image: ImageSettings) -> Problem | None:
    """The cell has each extra axis that a recipe's release names, with a value that it allows."""
    if build.recipe_release is None:
        return None
    for name, conditions in build.recipe_release.axes.items():
        value = image.axis_values.get(name)
        if not any(condition.matches(value) for condition in conditions):
            wanted = " or ".join(condition.text for condition in conditions)
            actual = f"not {value}" if value else f"and the cell has no axes.{name}"
            return Problem(f"{build} needs {name} {wanted}, {actual}", build.source("metadata"), axis=name)
    return None


@rule("devel-cuda", "cuda", images_only=True)
def devel_cuda(catalog: Catalog, build: Build, cuda: Cuda, cudnn: Cudnn | None, image: ImageSettings) -> Problem | None:
    """The nvcc of a devel image can be had."""
    base = nvidia_base(image.base)
    if not image.devel or cuda.version >= FIRST_NVCC or (base and base.has_nvcc):
        return None
    message = f"conda-forge has no nvcc for CUDA {cuda}; a devel image needs CUDA 12, or an nvidia/cuda devel base"
    return Problem(message, catalog.cuda_data["sources"]["conda"])


@rule("cuda-gcc", "gcc")
def cuda_gcc(catalog: Catalog, build: Build, cuda: Cuda, cudnn: Cudnn | None, image: ImageSettings) -> Problem | None:
    """The nvcc of a devel image accepts its gcc."""
    if not (image.devel and image.gcc and cuda.gcc) or ver(image.gcc)[0] <= cuda.gcc:
        return None
    message = f"the nvcc of CUDA {cuda} takes gcc {cuda.gcc} at most, not {image.gcc}"
    return Problem(message, catalog.cuda_data["sources"]["gcc"])


@rule("base-cuda", "base")
def base_cuda(_: Catalog, build: Build, cuda: Cuda, cudnn: Cudnn | None, image: ImageSettings) -> Problem | None:
    """An nvidia/cuda base has the cell's CUDA and cuDNN."""
    base = nvidia_base(image.base)
    if base is None:
        return None
    if base.cuda != cuda.version[:2]:
        return Problem(f"{image.base} brings CUDA {dotted(base.cuda)}, and the cell has {cuda}", _TAG_SOURCE)
    if base.cudnn and cudnn and base.cudnn != cudnn.version[:1]:
        return Problem(f"{image.base} brings cuDNN {dotted(base.cudnn)}, and the cell has {cudnn}", _TAG_SOURCE)
    return None


@rule("base-driver", "driver")
def base_driver(catalog: Catalog, image: ImageSettings, target: Target) -> Problem | None:
    """Warns of a driver that an nvidia/cuda base may refuse, although its libraries would run."""
    base = nvidia_base(image.base)
    wanted_driver = catalog.cuda(base.cuda).driver if base else None
    if not (wanted_driver and target.driver):
        return None
    branch = wanted_driver[0]
    if not older(target.driver, (branch,)):
        return None
    message = f"{image.base} asks for driver {branch}, and may refuse to start on {driver_text(target.driver)}"
    return Problem(message, "NVIDIA_REQUIRE_CUDA in the nvidia/cuda images", "warn")
