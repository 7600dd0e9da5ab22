"""The NVIDIA GPUs of this machine, as nvidia-smi and the PCI bus show them."""

from __future__ import annotations

import contextlib
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envbuild.catalog.gpus import Gpu, find_gpu
from envbuild.errors import InputError, MachineError
from envbuild.solver.model import Target
from envbuild.util.versions import dotted, ver

ROOT = Path("/")
_FIELDS = "index,uuid,name,driver_version"
_ROW = re.compile(r"(\d+), (GPU-[\w-]+), (.+?), (\d+(?:\.\d+)+)(?:, (?:(\d+\.\d)|\[.*\]))?")
_WSL_SMI = "usr/lib/wsl/lib/nvidia-smi"


@dataclass(frozen=True)
class HostGpu:
    index: str
    uuid: str
    name: str
    driver: str
    capability: str | None

    @property
    def model(self) -> Gpu | None:
        """The catalog's entry, if it agrees with the driver, and otherwise the bare capability."""
        with contextlib.suppress(InputError):
            known = find_gpu(self.name)
            if self.capability in (None, dotted(known.capability)):
                return known
        with contextlib.suppress(InputError):
            return find_gpu(self.capability or "")
        return None

    def target(self, forward_compatibility: bool = False) -> Target:
        return Target(self.model, ver(self.driver), forward_compatibility=forward_compatibility)


def list_gpus(run: Callable[[Sequence[str]], tuple[int, str]]) -> tuple[list[HostGpu], str]:
    """`run` calls nvidia-smi with those arguments, wherever it is. Returns the GPUs, or what it said instead."""
    said = ""
    for fields in (f"{_FIELDS},compute_cap", _FIELDS):  # drivers before 510 don't know compute_cap
        code, said = run([f"--query-gpu={fields}", "--format=csv,noheader"])
        rows = [found for line in said.splitlines() if (found := _ROW.fullmatch(line.strip()))]
        if rows and not code:
            return [HostGpu(row[1], row[2], row[3], row[4], row[5]) for row in rows], ""
        if "compute_cap" not in said:
            break
    return [], " ".join(said.split())[:300]


def _nvidia_smi(arguments: Sequence[str]) -> tuple[int, str]:
    program = shutil.which("nvidia-smi") or shutil.which(ROOT / _WSL_SMI)
    if not program:
        return 127, "nvidia-smi is not installed"
    try:
        done = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, f"nvidia-smi did not answer: {error}"
    return done.returncode, done.stdout + done.stderr


def host_gpus() -> tuple[list[HostGpu], str]:
    return list_gpus(_nvidia_smi)


def has_gpu() -> bool:
    """True even where the driver is missing or broken."""
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == "0x10de" and kind.startswith("0x03"):  # NVIDIA; a display or 3D controller
                return True
    return any(ROOT.glob("dev/nvidia[0-9]*")) or bool(host_gpus()[0])


def this_machine() -> Target:
    """For `--gpu auto`."""
    gpus, said = host_gpus()
    if not gpus:
        raise MachineError("this host shows no NVIDIA GPU", said, "name one with --gpu, or run `envbuild doctor`")
    if len(names := sorted({gpu.name for gpu in gpus})) > 1:
        raise InputError(f"this host has several GPU models: {', '.join(names)}", hint="name one with --gpu")
    if gpus[0].model is None:
        raise InputError(f"the catalog doesn't know the {gpus[0].name}", hint="give its capability, like --gpu sm_80")
    is_arm = platform.machine() in ("aarch64", "arm64")  # any GPU can sit in such a host
    return replace(gpus[0].target(), gpu=replace(gpus[0].model, arm=True)) if is_arm else gpus[0].target()
