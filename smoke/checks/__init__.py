"""The table of built-in checks. Their modules are imported only in the process that runs them."""

from __future__ import annotations

from typing import NamedTuple


class Check(NamedTuple):
    module: str
    function: str
    devices: tuple[str, ...] = ("cpu", "gpu")  # the runs that include it by default
    starts_workers: bool = False


ONE_PROCESS = "pair:one-process"
CHECKS = {
    "versions": Check("versions", "versions"),
    "gpu-visible": Check("devices", "gpu_visible", ("gpu",)),
    "libraries": Check("libraries", "libraries"),
    "architectures": Check("architectures", "architectures"),
    "compile": Check("compiler", "compile_for_targets"),
    "clean-env": Check(
        "clean_env", "clean_env", (), starts_workers=True
    ),  # asked of images, not of everyone's own set-up
    "conv": Check("kernels", "conv"),
    "conv-variants": Check("kernels", "conv_variants"),
    "pooling": Check("kernels", "pooling"),
    "matmul": Check("kernels", "matmul"),
    "fft": Check("kernels", "fft"),
    "lstm": Check("kernels", "lstm"),
    "float16": Check("kernels", "float16", ("gpu",)),
    "bfloat16": Check("kernels", "bfloat16", ("gpu",)),
    "jit": Check("kernels", "jit"),
    "cudnn-used": Check("kernels", "cudnn_used", ("gpu",)),
    "cifar10": Check("training", "cifar10"),
    "shared-device": Check("parallel", "shared_device", starts_workers=True),
    "multi-gpu": Check("parallel", "multi_gpu", starts_workers=True),
    "cpu-only": Check("devices", "cpu_only", ("cpu",)),
    "devel:nvcc": Check("devel", "nvcc", (), starts_workers=True),
    ONE_PROCESS: Check("pair", "one_process", (), starts_workers=True),
}


def default_checks(device: str) -> list[str]:
    return [name for name, check in CHECKS.items() if device in check.devices]
