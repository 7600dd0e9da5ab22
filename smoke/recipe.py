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
    """A recipe's framework. By default it finds CUDA as the first of the image's `binaries` does, or as Python does."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.device)
        self.plan = plan

    def release(self) -> str:
        """Return the framework's version, as the framework itself gives it."""
        raise Failed("The recipe's adapter has no release().")

    def build(self) -> Build:
        major, minor = (*base.release(self.plan.expect.cuda or ""), 0, 0)[:2]
        cudnn = base.release(self.plan.expect.cudnn or "")
        binaries = elf.matching(self.plan.binaries)
        finder = os.path.realpath([*binaries, sys.executable][0])
        return Build(major, cudnn[0] if cudnn else None, self.plan.libraries, finder, binaries, minor)

    def versions(self) -> Versions:
        return Versions(self.release(), *self._cuda_versions())

    def _cuda_versions(self) -> tuple[str | None, str | None]:
        build = self.build()
        cudnn = loader.locate(f"libcudnn.so.{build.cudnn_major}", build.loader) if build.cudnn_major else None
        return loader.runtime_version(build) if build.cuda_major else None, cudnn and loader.cudnn_version_of(cudnn)

    def gpu_count(self) -> int:
        return len(driver.gpus())

    def trainer(self, weights: Sequence[Array]) -> Trainer:
        raise Unavailable("The recipe's adapter has no trainer().")

    def compile_with_nvrtc(self, target: str) -> None:
        """Have the image's NVRTC build a kernel for a compute capability."""
        build = self.build()
        nvrtc_compile(loader.locate(loader.library_names(build, ["cuda-nvrtc"])[0], build.loader), target)


class _Commands(Adapter):
    """For a recipe that has only commands."""

    def versions(self) -> Versions:
        cuda, cudnn = self._cuda_versions()
        if "versions" not in self.plan.commands:
            return Versions(None, cuda, cudnn)
        said = commands.report("versions", self.plan).data
        if not said.get("framework"):
            raise Failed('The versions command gave no "framework" in its data.')
        return Versions(
            str(said["framework"]),
            str(said["cuda"]) if said.get("cuda") else cuda,
            str(said["cudnn"]) if said.get("cudnn") else cudnn,
        )

    def run(self, *arguments: object, **options: object) -> Computed:
        raise Unavailable("The recipe has no adapter.")


def load(plan: Plan) -> Adapter:
    assert plan.recipe
    if not plan.recipe.adapter:
        return _Commands(plan)
    name = f"smoke_recipe_{plan.framework}"
    spec = importlib.util.spec_from_file_location(name, os.path.join(plan.recipe.folder, plan.recipe.adapter))
    if not (spec and spec.loader):
        raise Failed(f"The adapter {plan.recipe.adapter} is not a Python file.")
    sys.path.append(plan.recipe.folder)  # last, so that an adapter named after its framework doesn't hide that
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    own = [it for it in vars(module).values() if isinstance(it, type) and it.__module__ == name]
    classes = [it for it in own if issubclass(it, Adapter)]
    if len(classes) != 1:
        raise Failed(f"{plan.recipe.adapter} has {len(classes)} subclasses of smoke.recipe.Adapter, and needs one.")
    return classes[0](plan)
