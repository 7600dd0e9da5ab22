"""Which checks a run has, and which of them it must pass. The host decides this, never the image."""

from __future__ import annotations

from dataclasses import dataclass, field

from packaging.specifiers import SpecifierSet

from envbuild.catalog.checks import BUILT_IN
from envbuild.catalog.model import Framework
from envbuild.catalog.recipe import Command, Recipe
from envbuild.config.smoke import UserCheck
from envbuild.results.run import DeviceKind
from envbuild.util.versions import Ver


@dataclass(frozen=True)
class Subject:
    """What is being tested, and what it claims to be."""

    framework: Framework
    version: str | None = None
    expect: dict[str, str | None] = field(default_factory=dict)
    targets: tuple[str, ...] = ()  # compute capabilities
    compilers: bool = True
    is_image: bool = True  # someone's own set-up may rely on its environment
    checks: tuple[UserCheck, ...] = ()
    binaries: tuple[str, ...] = ()
    nvcc: bool = False
    probes: tuple[tuple[str, tuple[str, ...], str], ...] = ()  # name, command and value
    partner: Subject | None = None

    @property
    def runs_in_python(self) -> bool:
        return self.framework.recipe is None or self.framework.recipe.adapter is not None

    @property
    def commands(self) -> tuple[Command, ...]:
        return self.framework.recipe.commands if self.framework.recipe else ()

    def computes(self, name: str) -> bool:
        """Whether the check's results must come from the run's device."""
        numerical = any(command.numerical for command in self.commands if command.name == name)
        return numerical or (name in BUILT_IN and BUILT_IN[name].computes)


def planned_checks(subject: Subject, device: DeviceKind) -> list[str]:
    facts = subject.framework.data.get("smoke", {})
    left_out = {*facts.get("lacks", ()), *(() if subject.compilers else facts.get("need-compilers", ()))}
    if subject.framework.recipe:
        left_out = set(BUILT_IN) - _of_recipe(subject, subject.framework.recipe) - {"devel:nvcc", "pair:one-process"}
    if not subject.nvcc:
        left_out.add("devel:nvcc")
    if not (subject.partner and subject.runs_in_python and subject.partner.runs_in_python):
        left_out.add("pair:one-process")
    if not subject.is_image:
        left_out.add("clean-env")
    if device == "cpu" and not subject.targets:
        left_out.add("architectures")
    if device == "cpu" and "cpu-stand-in" in facts:
        left_out.update(name for name, kind in BUILT_IN.items() if kind.computes)
    # A command runs on both devices unless it says otherwise, or is itself about the device.
    anywhere = {command.name for command in subject.commands} - {"gpu-visible", "cpu-only"}
    names = [
        name
        for name, kind in BUILT_IN.items()
        if name in anywhere or (name not in left_out and kind.only in (None, device))
    ]
    names += [
        *(name for name, _, _ in subject.probes),
        *(it.name for it in subject.commands if it.name not in BUILT_IN),
    ]
    absent = {command.name for command in subject.commands if command.gpu_only and device == "cpu"}
    return [*(name for name in names if name not in absent), *(check.name for check in subject.checks)]


def _of_recipe(subject: Subject, recipe: Recipe) -> set[str]:
    names = {"versions", "clean-env", *recipe.adapter_checks, *(command.name for command in recipe.commands)}
    if recipe.adapter:
        names |= {"gpu-visible", "cpu-only"}
    if recipe.uses_cuda:
        names.add("libraries")
    return names | ({"architectures"} if subject.binaries or subject.framework.uses_cudnn else set())


def required_checks(subject: Subject, device: DeviceKind, capability: Ver | None, gpu_count: int) -> set[str]:
    """A GPU whose capability is not known is excused nothing."""
    optional = subject.framework.data.get("smoke", {}).get("optional", {})
    excused = {name for name, releases in optional.items() if _among(subject.version, releases)}
    if device == "gpu":
        excused.update(name for name, kind in BUILT_IN.items() if capability and capability < kind.capability)
        if gpu_count == 1:
            excused.add("multi-gpu")
    return set(planned_checks(subject, device)) - excused


def _among(version: str | None, releases: str) -> bool:
    return not releases or bool(version and version[0].isdigit() and SpecifierSet(releases).contains(version, True))
