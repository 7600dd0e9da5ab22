"""All that a recipe's adapter imports. These names keep working in later releases."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Sequence

from smoke import commands, driver, elf, loader, network
from smoke.adapters import base
from smoke.adapters.base import Build, Computed, Peers, Trainer, Versions
from smoke.outcome import Failed, Unavailable
from smoke.plan import Plan
from smoke.reference import Array, Op
from smoke.toolchain import nvrtc_compile

__all__ = ["Adapter", "Array", "Computed", "Failed", "Op", "Peers", "Trainer", "Unavailable", "network"]


class Adapter(base.Adapter):
    """The base class of a recipe's adapter.

    By default it finds CUDA's libraries as the first of the image's `binaries` does, or else as Python does.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.device)
        self.plan = plan

    def release(self) -> str:
        """Return the framework's version, as the framework itself gives it."""
        raise Failed("The recipe's adapter has no release().")

    def build(self) -> Build:
        """Describe the framework's binaries from the plan. A major version of 0 means that it uses no CUDA."""
        cuda_major, cuda_minor, *_ = (*base.release(self.plan.expect.cuda or ""), 0, 0)
        cudnn = base.release(self.plan.expect.cudnn or "")
        binaries = elf.matching(self.plan.binaries)
        return Build(
            cuda_major=cuda_major,
            cudnn_major=cudnn[0] if cudnn else None,
            components=self.plan.libraries,
            loader=os.path.realpath(binaries[0] if binaries else sys.executable),
            kernels=binaries,
            cuda_minor=cuda_minor,
        )

    def versions(self) -> Versions:
        return Versions(self.release(), *self._cuda_versions())

    def _cuda_versions(self) -> tuple[str | None, str | None]:
        """Return the versions of the CUDA runtime and of cuDNN that load, with None for one that isn't used."""
        build = self.build()
        cudnn_path = loader.locate(f"libcudnn.so.{build.cudnn_major}", build.loader) if build.cudnn_major else None
        cuda = loader.runtime_version(build) if build.cuda_major else None
        cudnn = loader.cudnn_version_of(cudnn_path) if cudnn_path else None
        return cuda, cudnn

    def gpu_count(self) -> int:
        return len(driver.gpus())

    def trainer(self, weights: Sequence[Array]) -> Trainer:
        raise Unavailable("The recipe's adapter has no trainer().")

    def compile_with_nvrtc(self, target: str) -> None:
        """Have the image's NVRTC build a kernel for a compute capability."""
        build = self.build()
        nvrtc_compile(loader.locate(loader.library_names(build, ["cuda-nvrtc"])[0], build.loader), target)


class _Commands(Adapter):
    """The adapter of a recipe that has only commands."""

    def versions(self) -> Versions:
        """Return the versions that the recipe's versions command reports, or else those of the libraries that load."""
        cuda, cudnn = self._cuda_versions()
        if "versions" not in self.plan.commands:
            return Versions(None, cuda, cudnn)
        reported = commands.run_command("versions", self.plan).data
        if not reported.get("framework"):
            raise Failed('The versions command gave no "framework" in its data.')
        return Versions(
            str(reported["framework"]),
            str(reported["cuda"]) if reported.get("cuda") else cuda,
            str(reported["cudnn"]) if reported.get("cudnn") else cudnn,
        )

    def run(self, *arguments: object, **options: object) -> Computed:
        raise Unavailable("The recipe has no adapter.")


def load(plan: Plan) -> Adapter:
    """Import the adapter of the plan's recipe and return an instance. Its file has to define exactly one."""
    assert plan.recipe
    if not plan.recipe.adapter:
        return _Commands(plan)
    name = f"smoke_recipe_{plan.framework}"
    spec = importlib.util.spec_from_file_location(name, os.path.join(plan.recipe.folder, plan.recipe.adapter))
    if not (spec and spec.loader):
        raise Failed(f"The adapter {plan.recipe.adapter} is not a Python file.")
    sys.path.append(plan.recipe.folder)  # last, so that an adapter named after its framework doesn't hide that
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    defined_there = [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == name]
    classes = [candidate for candidate in defined_there if issubclass(candidate, Adapter)]
    if len(classes) != 1:
        raise Failed(f"{plan.recipe.adapter} has {len(classes)} subclasses of smoke.recipe.Adapter, and needs one.")
    return classes[0](plan)
