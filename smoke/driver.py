"""What the NVIDIA driver says, asked without any framework."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import re
from pathlib import Path
from typing import Any

from smoke.outcome import Failed

LIBRARY = "libcuda.so.1"


def has_nvidia_device(root: Path = Path("/")) -> bool:
    """Return whether this machine has an NVIDIA GPU, even one whose driver is broken or missing."""
    if glob.glob(str(root / "dev/nvidia[0-9]*")) or (root / "usr/lib/wsl/lib" / LIBRARY).exists():
        return True
    for device in (root / "sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
    return False


def version() -> str | None:
    """Return the driver's version, such as 550.127.05."""
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            text = ctypes.create_string_buffer(96)
            status = nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
            if status == 0:
                return text.value.decode()
    with contextlib.suppress(OSError):
        match = re.search(
            r"NVRM version:.*?\s(\d{3,}\.\d+(?:\.\d+)?)\s", Path("/proc/driver/nvidia/version").read_text()
        )
        if match:
            return match.group(1)
    return None


def _call(cuda: ctypes.CDLL, function: str, *arguments: object) -> None:
    status = getattr(cuda, function)(*arguments)
    if status:
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function} failed: {(name.value or b'error').decode()} ({status})")


def _devices(cuda: ctypes.CDLL) -> list[ctypes.c_int]:
    count = ctypes.c_int()
    _call(cuda, "cuDeviceGetCount", ctypes.byref(count))
    devices = [ctypes.c_int() for _ in range(count.value)]
    for index, device in enumerate(devices):
        _call(cuda, "cuDeviceGet", ctypes.byref(device), index)
    return devices


def gpus() -> list[dict[str, str]]:
    """Return the name and compute capability of each visible GPU. Raise OSError if the driver can't be used."""
    cuda = ctypes.CDLL(LIBRARY)
    _call(cuda, "cuInit", 0)
    found = []
    for device in _devices(cuda):
        name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
        _call(cuda, "cuDeviceGetName", name, len(name), device)
        _call(cuda, "cuDeviceGetAttribute", ctypes.byref(major), 75, device)  # COMPUTE_CAPABILITY_MAJOR
        _call(cuda, "cuDeviceGetAttribute", ctypes.byref(minor), 76, device)  # COMPUTE_CAPABILITY_MINOR
        found.append({"name": name.value.decode(), "capability": f"{major.value}.{minor.value}"})
    return found


def survey(expected: int | None) -> dict[str, Any]:
    """Return the data of gpu-visible. Fail unless the driver shows the GPUs that are expected."""
    try:
        found = gpus()
    except OSError as error:
        raise Failed(f"No GPU is visible: {error}.", {"gpus": [], "driver": version()}) from error
    data: dict[str, Any] = {"gpus": found, "driver": version()}
    if not found:
        raise Failed("No GPU is visible: the driver lists none.", data)
    if is_exclusive():
        data["exclusive"] = True
    if expected not in (None, len(found)):
        raise Failed(f"The driver shows {len(found)} GPU(s), but {expected} are expected.", data)
    if not data["driver"]:
        raise Failed("Neither NVML nor /proc/driver/nvidia gives the driver's version.", data)
    return data


def is_exclusive() -> bool:
    """Return whether the first visible GPU takes one process at a time."""
    cuda, mode = ctypes.CDLL(LIBRARY), ctypes.c_int()
    _call(cuda, "cuInit", 0)
    _call(cuda, "cuDeviceGetAttribute", ctypes.byref(mode), 20, _devices(cuda)[0])  # COMPUTE_MODE
    return mode.value == 3  # EXCLUSIVE_PROCESS


def capability() -> tuple[int, int]:
    """Return the compute capability of the first visible GPU."""
    major, minor = gpus()[0]["capability"].split(".")
    return int(major), int(minor)


def gpus_in_use() -> list[int]:
    """Return the GPUs on which this process holds a context, without loading or starting the driver."""
    try:
        cuda = ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)
        devices = _devices(cuda)
    except OSError:  # not loaded, or never initialised
        return []
    used = []
    for index, device in enumerate(devices):
        flags, active = ctypes.c_uint(), ctypes.c_int()
        _call(cuda, "cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            used.append(index)
    return used
