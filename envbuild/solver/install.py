"""The pip command that installs a cell's stack, for people who want no image."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from envbuild.catalog import Catalog
from envbuild.catalog.nvidia import TOOLKIT
from envbuild.solver.model import Cell
from envbuild.solver.pins import Pins, own_toolkit, pins_for
from envbuild.solver.supply import conda_cuda, from_conda


@dataclass(frozen=True)
class Install:
    commands: list[str]
    notes: list[str]


def install_for(catalog: Catalog, cell: Cell) -> Install:
    stack = cell.chosen
    build, framework, needs = stack.build, stack.build.framework, {it: it.needs for it in stack.builds}
    on_conda = from_conda(*stack[:3])
    toolkit = own_toolkit(catalog, stack, build.needs)
    pins = pins_for(catalog, stack, needs, toolkit) if stack.cuda.version and not on_conda else Pins()
    wanted, notes = [line for it in stack.builds for line in it.requirements], []
    brings_its_own = build.bundled or (build.index is not None and not build.index.flat)
    if brings_its_own:  # the catalog doesn't know its pins, so only what the user changed is added
        replaced = cell.support == "compatible"
        forced = {**pins.required, **pins.constraints} if replaced and stack.cuda.version[:2] != build.cuda else {}
        forced |= {name: pin for name, pin in pins.required.items() if replaced and "cudnn" in name}
    elif any(warning.rule in ("cuda-wheels", "cudnn-wheels") for warning in cell.warnings):
        forced = {}
        cudnn = f" and cuDNN {cell.cudnn}" if cell.cudnn else ""
        notes.append(f"Install CUDA {cell.cuda}{cudnn} with NVIDIA's installers: they have no wheels.")
    else:
        wanted += [name + pin for name, pin in pins.required.items()]
        forced = pins.overrides
        if pins.required:  # other NVIDIA wheels depend on this one without naming a release
            wanted += [name + pin for name, pin in pins.constraints.items() if "nvjitlink" in name]
            notes += filter(None, [framework.install_note])
    wanted += dict.fromkeys(f"numpy{it.numpy_abi}" for it in stack.builds if it.numpy_abi and it.known)
    index = ["--find-links" if build.index.flat else "--extra-index-url", build.index.url] if build.index else []
    commands = []
    if specs := [*stack.image.conda, *(conda_cuda(stack) if on_conda else ())]:
        commands.append(shlex.join(["conda", "install", "-c", "conda-forge", *specs]))
    if wanted := [*wanted, *stack.image.packages]:
        commands.append(shlex.join(["pip", "install", *wanted, *index]))
    if on_conda and not build.limits:
        notes.append("Put the conda environment's lib folder on the loader's path.")
    if stack.image.steps or (build.limits and stack.image.env):
        notes.append("Its recipe also has build steps or variables, which only an image gets.")
    if forced := {name: pin for name, pin in forced.items() if name != TOOLKIT}:
        commands.append(shlex.join(["pip", "install", "--no-deps", *(name + pin for name, pin in forced.items())]))
        notes.append(f"The last line replaces releases that {framework.name} pins, so `pip check` will complain.")
    return Install(commands, notes)
