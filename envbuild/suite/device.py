"""The device that a run computes on: the CPU, or some GPUs and the way in which a container gets them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from envbuild.engine import NO_GPUS, Gpus
from envbuild.results.run import DeviceKind
from envbuild.suite.nvidia_smi import HostGpu


@dataclass(frozen=True)
class Device:
    kind: DeviceKind = "cpu"
    why: str = ""  # for the CPU
    route: str | None = None  # None outside a container
    ids: tuple[str, ...] = ()  # empty for all
    gpus: tuple[HostGpu, ...] = ()  # empty until they have been identified, or if they can't be
    asked: int = 0  # of a cluster, which chooses them

    @property
    def count(self) -> int:
        """0 if it isn't known."""
        return len(self.ids or self.gpus) or self.asked

    @property
    def identity(self) -> list[object]:
        return [self.kind, self.count, sorted({(gpu.name, gpu.driver) for gpu in self.gpus}), self.slices]

    @property
    def slices(self) -> list[str]:
        """MIG instances, which differ from their GPU in size."""
        return [it for it in self.ids if ":" in it or it.startswith("MIG-")]

    @property
    def access(self) -> Gpus:
        if self.kind == "cpu":
            return NO_GPUS
        listed = ",".join(self.ids)
        if self.route is None:
            return Gpus({"CUDA_VISIBLE_DEVICES": listed, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if listed else {})
        environment = {"NVIDIA_VISIBLE_DEVICES": listed or "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
        if self.route == "runtime":
            return Gpus(environment, runtime="nvidia")
        if self.route == "request":
            which = {"DeviceIDs": list(self.ids)} if self.ids else {"Count": -1}
            return Gpus(environment, request={**which, "Capabilities": [["gpu", "compute", "utility"]]})
        names = [f"nvidia.com/gpu={it}" for it in self.ids or ["all"]]
        return Gpus(NO_GPUS.environment, request={"Driver": "cdi", "DeviceIDs": names})

    @property
    def docker_flags(self) -> str:
        flags = {"runtime": "--runtime nvidia ", "request": "--gpus all ", "cdi": "--device nvidia.com/gpu=all "}
        return flags.get(self.route or "", "")

    def first(self, count: int) -> Device:
        gpus = self.gpus[:count]
        return replace(self, gpus=gpus, ids=tuple(gpu.uuid for gpu in gpus))

    def __str__(self) -> str:
        if self.kind == "cpu":
            return "the CPU"
        if not self.gpus:
            return "the GPU"
        return f"{self.count} x {self.gpus[0].name}, driver {self.gpus[0].driver}"
