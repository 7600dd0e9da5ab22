"""Rules on whether a stack runs on a GPU and a driver."""

from __future__ import annotations

from collections.abc import Iterable

from envbuild.catalog import Catalog, data_file
from envbuild.catalog.gpus import Gpu
from envbuild.catalog.model import Build, Cuda, Cudnn
from envbuild.catalog.platform import AMD64
from envbuild.solver.model import Target
from envbuild.solver.rules import Problem, rule, weakly
from envbuild.util.versions import Ver, dotted, driver_text, older, ver


def _named(gpu: Gpu) -> str:
    return gpu.name if gpu.name.startswith("sm_") else f"the {gpu.name} (compute capability {dotted(gpu.capability)})"


def _serves(compiled: Iterable[Ver], capability: Ver) -> bool:
    """A cubin runs on its own major, from its own minor up."""
    return any(each[0] == capability[0] and each <= capability for each in compiled)


def has_cubin(build: Build, capability: Ver) -> bool:
    exact = [ver(cubin[:-1]) for cubin in build.cubins if cubin.endswith("a")]
    general = [ver(cubin.rstrip("f")) for cubin in build.cubins if not cubin.endswith("a")]
    return capability in exact or _serves(general, capability)


def _through_ptx(build: Build, capability: Ver) -> bool:
    return build.ptx is not None and build.ptx <= capability and not has_cubin(build, capability)


def _newer_than(catalog: Catalog, cuda: Cuda, capability: Ver) -> bool:
    """Whether the GPU belongs to an architecture that came after this CUDA."""
    targets = catalog.targets_of(cuda.version)
    return cuda.driver is not None and not _serves(targets, capability) and capability > min(targets)


@rule("framework-gpu", "gpu")
def framework_gpu(catalog: Catalog, build: Build, target: Target) -> Problem | None:
    """The build has a cubin or PTX for the GPU."""
    if (gpu := target.gpu) is None:
        return None
    weak = gpu.weak or build.assumed or not build.known
    if build.lowest and gpu.capability < build.lowest:
        message = f"{build} needs compute capability {dotted(build.lowest)} or higher, which rules out {_named(gpu)}"
        return Problem(message, build.source("lowest"), weakly(weak))
    if build.highest and gpu.capability[0] > build.highest[0] and build.known:
        return Problem(f"{build} predates {_named(gpu)}", build.source("highest"), "warn")
    if not build.cubins or has_cubin(build, gpu.capability):
        return None
    source = f"{build.source('cubins')}; {catalog.cuda_data['sources']['coverage']}"
    if _through_ptx(build, gpu.capability):
        message = f"{build.label} reaches {_named(gpu)} only through PTX, so its first start is slow"
        return Problem(message, source, "warn")
    message = f"{build.label} has no kernels for {_named(gpu)}; it has {' '.join(build.cubins)}"
    return Problem(message, source, weakly(weak or "cubins" in build.weak))


@rule("assumed-facts", "gpu")
def assumed_facts(_: Catalog, build: Build, cuda: Cuda, cudnn: Cudnn | None, target: Target) -> Problem | None:
    """The GPUs and drivers that each release serves are known. Where they are only assumed, the verdict is unknown."""
    assumed = [f"CUDA {cuda}"] if cuda.assumed and (target.gpu or target.driver) else []
    if target.gpu and build.assumed and build.known:
        assumed.append(build.label)
    if target.gpu and cudnn and cudnn.assumed:
        assumed.append(f"cuDNN {cudnn}")
    if not assumed:
        return None
    message = f"the catalog only assumes from another release that {' and '.join(assumed)} can run on this machine"
    return Problem(message, build.source("cubins") if build.assumed else "envbuild's catalog", "unknown")


@rule("cuda-gpu", "gpu")
def cuda_gpu(catalog: Catalog, build: Build, cuda: Cuda, target: Target) -> Problem | None:
    """CUDA still supports the GPU, and knows its architecture unless PTX bridges the gap."""
    if (gpu := target.gpu) is None:
        return None
    targets, source = catalog.targets_of(cuda.version), catalog.cuda_data["sources"]["capabilities"]
    if not targets or gpu.capability in targets:
        return None
    first, last = catalog.capabilities.get(gpu.capability, (None, None))
    if gpu.capability < min(targets):
        until = f"; its last is CUDA {dotted(last)}" if last else ""
        return Problem(f"CUDA {cuda} has dropped {_named(gpu)}{until}", source, weakly(gpu.weak))
    if cuda.driver is None:
        return None
    since = f"; its first is CUDA {dotted(first)}" if first else ""
    if _newer_than(catalog, cuda, gpu.capability):
        bridged = _through_ptx(build, gpu.capability) or not (build.jit or build.cubins)
        return Problem(f"CUDA {cuda} predates {_named(gpu)}{since}", source, weakly(gpu.weak or bridged))
    return None


@rule("compiler-gpu", "gpu", images_only=True)
def compiler_gpu(catalog: Catalog, build: Build, cuda: Cuda, target: Target) -> Problem | None:
    """CUDA can compile at run time for the GPU, as the suite's `compile` check has it do."""
    gpu, targets = target.gpu, catalog.targets_of(cuda.version)
    if gpu is None or cuda.driver is None or gpu.capability in targets or not _serves(targets, gpu.capability):
        return None
    first = catalog.capabilities.get(gpu.capability, (None,))[0]
    message = f"CUDA {cuda} can't compile at run time for {_named(gpu)}" + (
        f"; its first is CUDA {dotted(first)}" if first else ""
    )
    # Before CUDA 11.8, torch brings a compiler of its own, or compiles for an earlier GPU of the same major.
    checked = cuda.toolkit and "compile" not in build.framework.data.get("smoke", {}).get("lacks", ())
    return Problem(message, catalog.cuda_data["sources"]["capabilities"], weakly(gpu.weak) if checked else "warn")


@rule("cudnn-gpu", "gpu")
def cudnn_gpu(catalog: Catalog, cuda: Cuda, cudnn: Cudnn | None, target: Target) -> Problem | None:
    """cuDNN still supports the GPU, and is not from before its architecture."""
    if (gpu := target.gpu) is None or cudnn is None or (series := cudnn.series) is None:
        return None
    level = weakly(gpu.weak or series.weak)
    if gpu.capability < series.lowest:
        message = f"cuDNN {cudnn} needs compute capability {dotted(series.lowest)}, which rules out {_named(gpu)}"
        return Problem(message, series.source, level)
    too_new = series.highest is not None and gpu.capability[0] > series.highest[0]
    if too_new or (cuda.version < (12,) and _newer_than(catalog, cuda, gpu.capability)):
        message = f"cuDNN {cudnn} for CUDA {cuda} predates {_named(gpu)}; only cuDNN 9 on CUDA 12 or later runs ahead"
        return Problem(message, data_file("cudnn")["sources"]["newer-gpus"], level)
    return None


def _forward(target: Target) -> bool:
    return target.forward_compatibility and not (target.gpu and target.gpu.datacenter is False)


@rule("cuda-driver", "driver")
def cuda_driver(catalog: Catalog, cuda: Cuda, target: Target) -> Problem | None:
    """The driver is no older than the floor of this CUDA's major."""
    floor, sources = catalog.driver_floor(cuda), catalog.cuda_data["sources"]
    if target.driver is None or floor is None:
        return None
    has = driver_text(target.driver)
    if older(target.driver, floor):
        message = f"CUDA {cuda} needs driver {driver_text(floor)} or later, not {has}"
        if _forward(target) and cuda.version >= (10,):
            package = "cuda-compat-" + "-".join(map(str, cuda.version[:2]))
            message = f"CUDA {cuda} runs on driver {has} only with {package}, on a branch that NVIDIA lists for it"
            listed = target.driver[0] >= catalog.cuda_data["forward-floors"].get(str(cuda.version[0]), 0)
            return Problem(message, sources["forward-compatibility"], "warn" if listed else "doubt")
        if target.forward_compatibility and target.gpu:
            message += f", and the {target.gpu.name} doesn't qualify for forward compatibility"
        return Problem(message, sources["minor-compatibility" if cuda.version >= (11,) else "driver"])
    if cuda.driver and older(target.driver, cuda.driver):
        message = (
            f"driver {has} is older than CUDA {cuda}'s own ({driver_text(cuda.driver)}): it runs in minor-version "
            "compatibility mode, where PTX and features of the newer driver don't work"
        )
        return Problem(message, sources["minor-compatibility"], "warn")
    return None


@rule("ptx-driver", "driver")
def ptx_driver(catalog: Catalog, build: Build, target: Target) -> Problem | None:
    """Where only PTX serves the GPU, the driver is new enough to compile it."""
    if not (target.gpu and target.driver and _through_ptx(build, target.gpu.capability)) or _forward(target):
        return None
    compiler = catalog.cuda(build.cuda)
    if compiler.driver is None or not older(target.driver, compiler.driver):
        return None
    message = f"{build.label} has only PTX for {_named(target.gpu)}, which needs driver {driver_text(compiler.driver)}"
    weak = compiler.weak_driver or "cubins" in build.weak or not build.known
    return Problem(message, catalog.cuda_data["sources"]["minor-compatibility"], weakly(weak))


@rule("gpu-driver", "driver")
def gpu_driver(catalog: Catalog, target: Target) -> Problem | None:
    """The driver's branch lies between the GPU's first and last."""
    if (gpu := target.gpu) is None or target.driver is None:
        return None
    branch, sources = target.driver[0], catalog.cuda_data["sources"]
    if (last := catalog.last_driver(gpu.capability)) and branch > last:
        message = f"driver {branch} has dropped {_named(gpu)}; its last branch is {last}"
        return Problem(message, sources["last-driver"], weakly(gpu.weak))
    if gpu.last_driver and branch > gpu.last_driver:
        return Problem(f"the {gpu.name} is reported to stop at driver {gpu.last_driver}", gpu.source, "warn")
    if gpu.capability in catalog.capabilities:
        first = catalog.cuda(catalog.capabilities[gpu.capability][0])
        if first.driver and branch < first.driver[0] and first.version != catalog.cuda_minors[0]:
            message = f"driver {branch} predates {_named(gpu)}, which came with branch {first.driver[0]}"
            return Problem(
                message, f"{sources['capabilities']}; {sources['driver']}", weakly(gpu.weak or first.weak_driver)
            )
    return None


@rule("gpu-host", "gpu", images_only=True)
def gpu_host(_: Catalog, target: Target) -> Problem | None:
    """The GPU doesn't come only with an Arm processor, which can't run envbuild's images."""
    if target.gpu and target.gpu.arm:
        message = (
            f"the {target.gpu.name} comes with an Arm host; this verdict and envbuild's images are for {AMD64.title}"
        )
        return Problem(message, target.gpu.source)
    return None
