"""Examines this host: engine, toolkit, GPUs, driver, disk, and the newest stacks that it can run."""

from __future__ import annotations

import contextlib
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from envbuild.catalog import Catalog, frameworks
from envbuild.catalog.platform import AMD64
from envbuild.diagnose.advice import diagnose_text
from envbuild.engine import Engine
from envbuild.errors import MachineError, redact
from envbuild.images.disk import nearest_folder
from envbuild.pipeline.services import Services
from envbuild.runners.docker_gpus import ROUTES, choose_device
from envbuild.solver.fixes import Checker, Query
from envbuild.solver.model import Cell, Request, Target
from envbuild.solver.spec import FrameworkSpec
from envbuild.suite import nvidia_smi
from envbuild.util.cache import cache_dir
from envbuild.util.files import human_size
from envbuild.util.versions import dotted, older, ver

ONE_CELL = 20_000_000_000  # a torch cell's downloads, its image, and the engine's copy of it while loading


@dataclass(frozen=True)
class Item:
    name: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


def examine(services: Services) -> tuple[list[Item], list[Cell]]:
    gpus, said = nvidia_smi.host_gpus()
    present, catalog = bool(gpus) or nvidia_smi.has_gpu(), Catalog()
    engine, items = None, []
    try:
        engine = services.engine()
        items.append(_engine(engine))
    except MachineError as error:
        items.append(Item("engine", "problem", str(error), error.hint))
    items += _hardware(catalog, gpus, said, present)
    if engine:
        items.append(_toolkit(engine, present))
    items += _disks(engine)
    if not shutil.which("mmdebstrap") and platform.system() == "Linux":
        fix = "sudo apt-get install mmdebstrap"
        items.append(Item("bootstrap", "note", "mmdebstrap is missing; only bootstrap: bases need it", fix))
    return items, _newest(catalog, gpus[0].target() if gpus else Target())


def _engine(engine: Engine) -> Item:
    info = engine.info
    store = "the containerd store" if engine.uses_containerd else info.get("Driver")
    detail = f"{'Podman' if engine.is_podman else 'Docker'} {info.get('ServerVersion')} with {store}"
    detail += f", at {redact(str(engine.endpoint))}" if engine.endpoint.origin else ""
    detail += "" if engine.is_local else ", taken to be on another machine"
    if info.get("OSType") != "linux" or info.get("Architecture") not in (AMD64.machine, AMD64.oci):
        fix = f"set DOCKER_HOST to a Linux {AMD64.title} engine; solving and locking work here as it is"
        return Item("engine", "problem", f"{detail}, for {info.get('OSType')}/{info.get('Architecture')}", fix)
    return Item("engine", "ok", detail)


def _hardware(catalog: Catalog, gpus: list[nvidia_smi.HostGpu], said: str, present: bool) -> Iterator[Item]:
    if not present:
        yield Item(
            "gpu", "note", "this host has no NVIDIA GPU", "cells can be verified here; certify them on a GPU host"
        )
    elif not gpus:
        known = [finding.fix for finding in diagnose_text(said) if finding.cause != "harmless"]
        yield Item("gpu", "ok", "an NVIDIA GPU is on the PCI bus")
        yield Item("driver", "problem", said, known[0] if known else "install NVIDIA's driver, then reboot")
    else:
        for gpu in gpus:
            capability = gpu.capability or (gpu.model and dotted(gpu.model.capability)) or "unknown"
            yield Item("gpu", "ok", f"{gpu.index}: {gpu.name}, compute capability {capability}")
        yield _driver(catalog, gpus[0])


def _driver(catalog: Catalog, gpu: nvidia_smi.HostGpu) -> Item:
    driver, cudas = ver(gpu.driver), [catalog.cuda(minor) for minor in catalog.cuda_minors]
    native = [cuda for cuda in cudas if cuda.driver and not older(driver, cuda.driver)]
    runs = [cuda for cuda in cudas if (floor := catalog.driver_floor(cuda)) and not older(driver, floor)]
    if not any(cuda.toolkit for cuda in runs):
        fix = f"install driver {catalog.cuda_data['floors']['11']} or later"
        if any(cuda.on_conda for cuda in runs):
            return Item("driver", "problem", f"{gpu.driver} runs CUDA up to {runs[-1]}, which only recipes use", fix)
        return Item("driver", "problem", f"{gpu.driver} is too old for any image", fix)
    more = f", and up to {runs[-1]} in minor-version compatibility mode" if runs[-1] is not native[-1] else ""
    return Item("driver", "ok", f"{gpu.driver} runs CUDA up to {native[-1]}{more}")


def _toolkit(engine: Engine, present: bool) -> Item:
    try:
        device = choose_device(engine, "gpu", None)
    except MachineError as error:
        if present and engine.is_local:
            known = [finding.fix for finding in diagnose_text(error.why) if finding.cause != "harmless"]
            return Item("toolkit", "problem", str(error), known[0] if known else error.hint)
        return Item("toolkit", "note", "the engine offers no GPU")
    return Item("toolkit", "ok", f"containers get GPUs through {ROUTES[device.route or '']}")


def _disks(engine: Engine | None) -> Iterator[Item]:
    places = {cache_dir(): "free some, or move the cache with ENVBUILD_CACHE"}
    if engine and engine.data_folder:
        places[engine.data_folder] = "free some (`docker system df` shows what Docker holds), or move its data-root"
    for folder, fix in places.items():
        with contextlib.suppress(OSError):
            free = shutil.disk_usage(nearest_folder(folder)).free
            detail = f"{human_size(free)} free for {folder}"
            if free < ONE_CELL:
                yield Item("disk", "problem", f"{detail}; one cell can take {human_size(ONE_CELL)}", fix)
            else:
                yield Item("disk", "ok", detail)


def _newest(catalog: Catalog, target: Target) -> list[Cell]:
    checker = Checker(catalog)
    return [checker.check(Query(Request(FrameworkSpec(it)), target.gpu, target.driver)) for it in frameworks().values()]
