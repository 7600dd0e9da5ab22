"""Where a run computes: whether the engine can hand a container a GPU, by which route, and which GPUs those are."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from envbuild.engine import Engine, Gpus, Launch
from envbuild.errors import InputError, MachineError
from envbuild.images.layers import empty_layer
from envbuild.images.loader import Loader
from envbuild.suite import nvidia_smi
from envbuild.suite.device import Device

INSTALL = (
    "install NVIDIA's driver and the NVIDIA Container Toolkit (nvidia-container-toolkit), run "
    "`sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker"
)
_INSTALL_FOR_PODMAN = (
    "install NVIDIA's driver and the NVIDIA Container Toolkit (nvidia-container-toolkit), run "
    "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, and use a Podman whose Docker API takes CDI devices"
)
ROUTES = {"runtime": "the nvidia runtime", "request": "a device request", "cdi": "CDI"}
_PROBE = "/envbuild-probe"
_NOT_SET_UP = re.compile("could not select device driver|unresolvable CDI|no known GPU vendor|[Uu]nknown.* runtime")
_GPU_ID = re.compile(r"\d{1,3}(:\d{1,2})?|(GPU|MIG)-[\w/-]+")


def parse_gpus(text: str | None, wanted: str = "auto") -> tuple[str, ...]:
    if text and wanted == "cpu":
        raise InputError("--gpus and --device cpu contradict each other")
    typed = (text or "all").strip().strip("\"'").removeprefix("device=")
    ids = () if typed == "all" else tuple(dict.fromkeys(part.strip() for part in typed.split(",")))
    for each in ids:
        if not _GPU_ID.fullmatch(each):
            raise InputError(f"--gpus {text!r} names no devices", hint='give "all", indexes such as 0,1, or UUIDs')
    return ids


def choose_device(engine: Engine, wanted: str, gpus: str | None) -> Device:
    """Downloads nothing. Naming GPUs is asking for them."""
    ids = parse_gpus(gpus, wanted)
    if wanted == "cpu":
        return Device(why="--device cpu was given")
    refusals, loader = [], Loader(engine, alone=True)
    probe = loader.load_scaffold([empty_layer()], {})
    try:
        for device in _candidates(engine, probe.id, ids):
            if (refusal := _refusal(engine, probe.id, device)) is None:
                return device
            refusals.append(refusal)
    finally:
        loader.remove(probe)
    broken = next((it for it in refusals if not _NOT_SET_UP.search(it)), None)
    why = broken or "it has no nvidia runtime, no GPU device driver and no CDI device"
    install = _INSTALL_FOR_PODMAN if engine.is_podman else INSTALL
    if wanted == "gpu" or gpus:
        hint = "hold --gpus against `nvidia-smi -L`, or run `envbuild doctor`" if broken and ids else install
        raise MachineError("the engine can't give a container the GPU", why, hint)
    if engine.is_local and nvidia_smi.has_gpu():
        hint = f"{install}; or pass --device cpu to verify without it"
        raise MachineError("this host has an NVIDIA GPU that the engine can't reach", why, hint)
    return Device(why="the engine offers no GPU" + (f" ({broken})" if broken else ""))


def gpus_for_building(engine: Engine, wanted: str, gpus: str | None) -> Gpus:
    device = choose_device(engine, wanted, gpus)
    if device.kind == "cpu":
        raise MachineError("a build step needs a GPU", device.why, "build this cell on a host that has one")
    return device.access


def device_here(wanted: str, gpus: str | None) -> Device:
    """For a run with no container, where the scheduler may have chosen the GPUs already."""
    ids = parse_gpus(gpus, wanted)
    if wanted == "cpu":
        return Device(why="--device cpu was given")
    if nvidia_smi.has_gpu():
        return Device("gpu", ids=ids)
    if wanted == "gpu" or gpus:
        raise MachineError("this host has no NVIDIA GPU", nvidia_smi.host_gpus()[1], "run it where there is one")
    return Device(why="this host has no NVIDIA GPU")


def _candidates(engine: Engine, image: str, ids: tuple[str, ...]) -> Iterator[Device]:
    if engine.is_podman:  # it ignores a request that it doesn't know, so a route counts only if it can also refuse
        if _refusal(engine, image, Device("gpu", route="cdi", ids=("none-such",))):
            yield Device("gpu", route="cdi", ids=ids)
        return
    for route in ROUTES:
        if route != "runtime" or "nvidia" in (engine.info.get("Runtimes") or ()):
            yield Device("gpu", route=route, ids=ids)


def _refusal(engine: Engine, image: str, device: Device) -> str | None:
    """Start an empty image by this route. If the only complaint is that it has no program, the route works."""
    try:
        with engine.container(Launch(image, [_PROBE], gpus=device.access)) as container:
            container.start()
    except MachineError as error:
        return None if _PROBE in error.why else " ".join(error.why.split())[-400:]
    return None


def identified(device: Device, engine: Engine, image: str) -> Device:
    """Ask nvidia-smi, which the toolkit puts into any container. If it finds nothing, the run's checks will say so."""
    if device.kind == "cpu":
        return device

    def run(arguments: Sequence[str]) -> tuple[int, str]:
        command = ["/bin/sh", "-c", 'PATH="$PATH:/usr/bin:/usr/local/nvidia/bin" exec nvidia-smi "$@"', "sh"]
        return engine.output(Launch(image, [*command, *arguments], gpus=device.access))

    gpus, _ = nvidia_smi.list_gpus(run)
    if len({gpu.name for gpu in gpus}) > 1:
        listed = ", ".join(f"{gpu.index} is a {gpu.name}" for gpu in gpus)
        raise InputError("a run is evidence for one GPU model, and these differ", listed, "pick some with --gpus")
    return replace(device, gpus=tuple(gpus))
