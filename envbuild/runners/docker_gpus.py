"""Finds out whether the engine can give a container GPUs, by which route, and which GPUs those are."""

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
from envbuild.suite.nvidia_smi import HostGpu

_INSTALL_FOR_DOCKER = (
    "install NVIDIA's driver and the NVIDIA Container Toolkit (nvidia-container-toolkit), run "
    "`sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker"
)
_INSTALL_FOR_PODMAN = (
    "install NVIDIA's driver and the NVIDIA Container Toolkit (nvidia-container-toolkit), run "
    "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, and use a Podman whose Docker API takes CDI devices"
)
# The ways in which a container can be given GPUs, in the order in which they are tried, with their names in messages.
ROUTES = {"runtime": "the nvidia runtime", "request": "a device request", "cdi": "CDI"}
_PROBE = "/envbuild-probe"  # a program that the empty image lacks
_LONGEST_REFUSAL = 400
_NOT_SET_UP = re.compile("could not select device driver|unresolvable CDI|no known GPU vendor|[Uu]nknown.* runtime")
_GPU_ID = re.compile(r"\d{1,3}(:\d{1,2})?|(GPU|MIG)-[\w/-]+")


def parse_gpus(text: str | None, wanted: str = "auto") -> tuple[str, ...]:
    """Return the ids that --gpus names, or none for all GPUs. `wanted` is the value of --device."""
    if text and wanted == "cpu":
        raise InputError("--gpus and --device cpu contradict each other")
    typed = (text or "all").strip().strip("\"'").removeprefix("device=")  # Docker's own spelling is taken too
    if typed == "all":
        return ()
    ids = tuple(dict.fromkeys(part.strip() for part in typed.split(",")))
    if not all(_GPU_ID.fullmatch(gpu_id) for gpu_id in ids):
        raise InputError(f"--gpus {text!r} names no devices", hint='give "all", indexes such as 0,1, or UUIDs')
    return ids


def choose_device(engine: Engine, wanted: str, gpus: str | None) -> Device:
    """Return the device that containers get under these values of --device and --gpus. Nothing is downloaded.

    Raises MachineError if the engine offers no GPU, although one was asked for, was named, or is in this host.
    """
    ids = parse_gpus(gpus, wanted)
    if wanted == "cpu":
        return Device(why="--device cpu was given")
    device, refusals = _try_routes(engine, ids)
    if device is not None:
        return device
    # A route that is set up and still fails says more than one that is missing.
    fault = next((refusal for refusal in refusals if not _NOT_SET_UP.search(refusal)), None)
    why = fault or "it has no nvidia runtime, no GPU device driver and no CDI device"
    install = _INSTALL_FOR_PODMAN if engine.is_podman else _INSTALL_FOR_DOCKER
    if wanted == "gpu" or gpus:
        hint = "hold --gpus against `nvidia-smi -L`, or run `envbuild doctor`" if fault and ids else install
        raise MachineError("the engine can't give a container the GPU", why, hint)
    if engine.is_local and nvidia_smi.has_gpu():
        hint = f"{install}; or pass --device cpu to verify without it"
        raise MachineError("this host has an NVIDIA GPU that the engine can't reach", why, hint)
    return Device(why=f"the engine offers no GPU ({fault})" if fault else "the engine offers no GPU")


def gpus_for_building(engine: Engine, wanted: str, gpus: str | None) -> Gpus:
    """Return the access to GPUs for a build step that needs one. Raises MachineError if there is none."""
    device = choose_device(engine, wanted, gpus)
    if device.kind == "cpu":
        raise MachineError("a build step needs a GPU", device.why, "build this cell on a host that has one")
    return device.access


def device_here(wanted: str, gpus: str | None) -> Device:
    """Return the device for a run with no container, where a job scheduler may have chosen the GPUs already."""
    ids = parse_gpus(gpus, wanted)
    if wanted == "cpu":
        return Device(why="--device cpu was given")
    if nvidia_smi.has_gpu():
        device = Device("gpu", ids=ids)
        return _slice_here(device) if device.slices else device
    if wanted == "gpu" or gpus:
        _, complaint = nvidia_smi.host_gpus()
        raise MachineError("this host has no NVIDIA GPU", complaint, "run it where there is one")
    return Device(why="this host has no NVIDIA GPU")


def _slice_here(device: Device) -> Device:
    """Return a device whose MIG slice is named by its UUID, which is all that CUDA_VISIBLE_DEVICES takes."""
    _require_one_slice(device)
    (typed,) = device.ids
    if typed.startswith("MIG-"):
        return device
    uuids = {gpu.index: gpu.uuid for gpu in nvidia_smi.host_slices()}
    if typed not in uuids:
        raise InputError(f"this host has no MIG slice {typed}", hint="`nvidia-smi -L` lists them")
    return replace(device, ids=(uuids[typed],))


def _require_one_slice(device: Device) -> None:
    """Raise InputError if a MIG slice is named together with any other device."""
    if device.slices and len(device.ids) > 1:
        why = "NCCL can't join a slice to another slice or GPU"
        raise InputError("a run on a MIG slice has no other device", why, f"pass --gpus {device.slices[0]}")


def _try_routes(engine: Engine, ids: tuple[str, ...]) -> tuple[Device | None, list[str]]:
    """Return the device of the first route that works, if any does, and the engine's refusals of those before it."""
    refusals: list[str] = []
    loader = Loader(engine, alone=True)
    (empty_image,) = loader.load_scaffolds([[empty_layer()]], {}, engine.platform)
    try:
        for device in _candidates(engine, empty_image.id, ids):
            refusal = _refusal(engine, empty_image.id, device)
            if refusal is None:
                return device, refusals
            refusals.append(refusal)
    finally:
        loader.remove(empty_image)
    return None, refusals


def _candidates(engine: Engine, image: str, ids: tuple[str, ...]) -> Iterator[Device]:
    """Yield a device for each route that is worth trying on this engine."""
    if engine.is_podman:  # it ignores a request that it doesn't know, so a route counts only if it can also refuse
        if _refusal(engine, image, Device("gpu", route="cdi", ids=("none-such",))):
            yield Device("gpu", route="cdi", ids=ids)
        return
    for route in ROUTES:
        if route != "runtime" or "nvidia" in (engine.info.get("Runtimes") or ()):
            yield Device("gpu", route=route, ids=ids)


def _refusal(engine: Engine, image: str, device: Device) -> str | None:
    """Return the engine's complaint at starting the empty image on a device, or None if the route works.

    The route works if the only complaint is that the image has no program.
    """
    try:
        with engine.container(Launch(image, [_PROBE], gpus=device.access)) as container:
            container.start()
    except MachineError as error:
        return None if _PROBE in error.why else " ".join(error.why.split())[-_LONGEST_REFUSAL:]
    return None


def identified(device: Device, engine: Engine, image: str) -> Device:
    """Return a device with its GPUs filled in. Raises InputError if they are of different models.

    It asks nvidia-smi, which the toolkit puts into any container. If that finds nothing, the run's checks will say so.
    Where no GPUs were named and some are in MIG mode, it takes the others, or else the first slice.
    """
    if device.kind == "cpu":
        return device
    _require_one_slice(device)
    gpus, _ = gpus_in_container(device, engine, image)
    if device.slices:  # the query shows the whole GPU, and the list only the slice that the container has
        slices = nvidia_smi.list_slices(_nvidia_smi_in(device, engine, image), gpus)
        return replace(device, gpus=tuple(slices[:1]))
    if any(gpu.is_split for gpu in gpus):
        return identified(_around_mig(device, gpus), engine, image)
    if len({gpu.name for gpu in gpus}) > 1:
        listed = ", ".join(f"{gpu.index} is a {gpu.name}" for gpu in gpus)
        raise InputError("a run is evidence for one GPU model, and these differ", listed, "pick some with --gpus")
    return replace(device, gpus=tuple(gpus))


def gpus_in_container(device: Device, engine: Engine, image: str) -> tuple[list[HostGpu], str]:
    """Return the GPUs that a container on this device gets and, if there are none, what nvidia-smi printed instead."""
    return nvidia_smi.list_gpus(_nvidia_smi_in(device, engine, image))


def _nvidia_smi_in(device: Device, engine: Engine, image: str) -> nvidia_smi.NvidiaSmi:
    """Return a function that runs nvidia-smi in a container on this device."""

    def run_nvidia_smi(arguments: Sequence[str]) -> tuple[int, str]:
        command = ["/bin/sh", "-c", 'PATH="$PATH:/usr/bin:/usr/local/nvidia/bin" exec nvidia-smi "$@"', "sh"]
        return engine.output(Launch(image, [*command, *arguments], gpus=device.access))

    return run_nvidia_smi


def _around_mig(device: Device, gpus: Sequence[HostGpu]) -> Device:
    """Return the part of a device that CUDA can use, where some of its GPUs are in MIG mode."""
    if device.ids:
        name = next(gpu.name for gpu in gpus if gpu.is_split)
        hint = "name one of its slices, as in --gpus 0:1; `nvidia-smi -L` lists them"
        raise InputError(f"--gpus names a {name} in MIG mode", "CUDA can use only its slices", hint)
    whole = tuple(gpu.uuid for gpu in gpus if not gpu.is_split)
    return replace(device, ids=whole or (f"{gpus[0].index}:0",))
