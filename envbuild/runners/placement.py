"""Whether a cell is tested on this host's GPUs, and on how many, and waiting for those to be free."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from filelock import FileLock, Timeout

from envbuild.config.project import Project
from envbuild.solver.model import Cell
from envbuild.solver.supply import is_compiled_for
from envbuild.suite.device import Device
from envbuild.util.cache import cache_dir
from envbuild.util.files import fingerprint
from envbuild.util.progress import Progress


def why_cpu_only(cell: Cell) -> str | None:
    """A second framework that has no CUDA runs on the CPU beside the first, and holds nothing back."""
    for build in cell.chosen.builds:
        recipe = build.framework.recipe
        if recipe and recipe.why_cpu_only and (recipe.uses_cuda or build is cell.chosen.build):
            return f"the recipe of {build.framework.name} {recipe.why_cpu_only}"
    return None


def lacks_multi_gpu(cell: Cell) -> bool:
    """Such a cell is tested on one GPU, so that its certificate claims no more."""
    recipes = [it.framework.recipe for it in cell.chosen.builds if it.framework.recipe and it.framework.uses_cuda]
    return any("multi-gpu" not in (*it.adapter_checks, *(command.name for command in it.commands)) for it in recipes)


def place(cell: Cell, device: Device, project: Project) -> tuple[Device, str | None]:
    """The device for this cell, with a word for the user where that isn't simply what the host has."""
    if device.kind == "gpu" and (why := why_cpu_only(cell)):
        return Device(why=why), f"testing on the CPU, because {why}"
    if not device.gpus:
        return device, None
    model = device.gpus[0].model
    alike = [it for it in cell.serves if it.gpu is None or (model and it.gpu.capability == model.capability)]
    here = device.gpus[0].target(any(target.forward_compatibility for target in alike))
    objections = [it.message for it in project.solver().judge.machine(cell.chosen, here) if it.level == "reject"]
    if model and not is_compiled_for(cell, model.capability):
        objections.append(f"its binaries were not compiled for the {model.name}")
    # With no target declared, the cell is for this host, and has to show what it does here.
    if objections and cell.serves:
        why = f"it is for other machines: {objections[0]}"
        return Device(why=why), f"testing on the CPU, because {why}"
    if device.count > 1 and lacks_multi_gpu(cell):
        return device.first(1), "testing on one GPU, because its recipe has no multi-gpu check"
    wanted = max((target.gpus or 0 for target in alike), default=0)
    if wanted > device.count:
        return device, f"a target asks for {wanted} GPUs, and this run covers {device.count}"
    return (device.first(wanted) if 0 < wanted < device.count and not device.ids else device), None


@contextlib.contextmanager
def reserved(device: Device, host: Device, progress: Progress) -> Iterator[Device]:
    """One run on a GPU at a time, among all that share the cache. One that needs only some takes any that are free."""
    if device.kind == "cpu":
        yield device
        return
    names = host.slices or [gpu.uuid for gpu in host.gpus] or ["all"]
    count = len(names) if device == host else device.count
    if not (held := _take(names, count)):
        with progress.step("wait for a free GPU", quiet=True):
            while not (held := _take(names, count)):
                time.sleep(0.2)
    try:
        gpus = tuple(gpu for gpu in host.gpus if gpu.uuid in held)
        yield device if device == host else replace(device, gpus=gpus, ids=tuple(held))
    finally:
        for lock in held.values():
            lock.release()


def _take(names: Sequence[str], count: int) -> dict[str, FileLock]:
    """All of them or none, so that two runs never hold half each."""
    folder, held = cache_dir() / "gpus", dict[str, FileLock]()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "choosing.lock"):
        for name in names:
            with contextlib.suppress(Timeout):
                (lock := FileLock(folder / f"{fingerprint(name)[:16]}.lock")).acquire(blocking=False)
                held[name] = lock
            if len(held) == count:
                return held
        for lock in held.values():
            lock.release()
    return {}
