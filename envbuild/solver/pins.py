"""Chooses which of NVIDIA's wheels a cell gets, so that its CUDA and cuDNN are the ones that it names.

A *component* is one of NVIDIA's libraries, such as `cublas`. A *project* is its name on PyPI for one CUDA major, such
as `nvidia-cublas-cu12`. A framework's *needs* are its requirements on components.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.catalog import Catalog
from envbuild.catalog.model import Build
from envbuild.catalog.nvidia import SEPARATE, TOOLKIT, Need, is_exact, lower_bound, project_of
from envbuild.solver.model import Stack
from envbuild.util.versions import dotted, starts_with, ver

# If a framework doesn't pin cuda-toolkit itself, its pins of these tell which update of CUDA it was made with.
_IDENTIFYING_COMPONENTS = ("cuda-runtime", "cublas", "cuda-nvrtc")
_FULL_CUDNN_PARTS = 4  # as in 9.10.2.21


@dataclass(frozen=True)
class Toolkit:
    """One update of CUDA, with the version of each of its components."""

    version: str
    components: Mapping[str, str]


@dataclass
class Pins:
    """What the resolver is told about NVIDIA's wheels. Each field maps a project to a specifier."""

    required: dict[str, str] = field(default_factory=dict)  # to install beside the framework
    constraints: dict[str, str] = field(default_factory=dict)  # to hold to, should anything ask for them
    overrides: dict[str, str] = field(default_factory=dict)  # to put in place of the framework's own pins


def toolkit_for(catalog: Catalog, stack: Stack, needs: Mapping[str, Need]) -> Toolkit | None:
    """Return the update of the cell's CUDA that the framework itself pins, and otherwise that CUDA's usual one."""
    pinned = {component: lower_bound(need.specifier) for component, need in needs.items() if is_exact(need.specifier)}
    identifying = [component for component in _IDENTIFYING_COMPONENTS if component in pinned]
    if TOOLKIT in pinned:
        identifying = [TOOLKIT]
    for update, components in catalog.toolkits.items():
        if not identifying or not starts_with(ver(update), stack.cuda.version):
            continue
        versions = {component: ver(version) for component, version in components.items()}
        versions.setdefault(TOOLKIT, ver(update)[:3])
        if all(versions.get(component) == pinned[component] for component in identifying):
            return Toolkit(update, components)
    usual = stack.cuda.toolkit
    return Toolkit(usual, catalog.toolkits[usual]) if usual else None


def pins_for(
    catalog: Catalog, stack: Stack, needs: Mapping[Build, Mapping[str, Need]], toolkit: Toolkit | None
) -> Pins:
    """Return the pins for a stack of one framework or two.

    The first framework decides each release that it has a say in. A second one adds what the first lacks.
    """
    first_needs = needs[stack.build]
    pins = _pins_of_build(catalog, stack, first_needs, toolkit)
    partner = stack.image.partner
    if partner is None or not partner.framework.uses_cuda:
        return pins
    major = stack.cuda.version[0]
    decided = {project_of(component, major) for component, need in first_needs.items() if _is_binding(need)}
    partner_pins = _pins_of_build(catalog, stack._replace(build=partner), needs[partner], toolkit)
    for project, partner_pin in partner_pins.required.items():
        first_pin = pins.required.get(project) or pins.constraints.pop(project, "")
        if project in pins.overrides:
            continue
        if project in decided:
            pins.required[project] = first_pin
        else:
            pins.required[project] = max(first_pin, partner_pin, key=lambda pin: lower_bound(pin) or ())
    return pins


def _pins_of_build(catalog: Catalog, stack: Stack, needs: Mapping[str, Need], toolkit: Toolkit | None) -> Pins:
    """Return the pins for `stack.build` alone."""
    pins = Pins()
    if stack.build.bundled and not needs:
        return pins
    major = stack.cuda.version[0]
    wanted = _wanted_components(stack, needs)
    versions = dict(stack.cuda.companions)
    if toolkit:
        versions |= {**toolkit.components, TOOLKIT: toolkit.version}
    pins_cells_cuda = _pins_cells_cuda(stack, needs, toolkit)

    for component in sorted({*wanted, *versions}):
        need = needs.get(component)
        if component == "cudnn":
            pin = _cudnn_pin(stack, need)
        elif need and _is_binding(need) and (pins_cells_cuda or component in SEPARATE):
            pin = need.specifier
        elif component in versions:
            pin = f"=={_raised_to_need(catalog, component, major, versions[component], need)}"
        else:
            pin = need.specifier if need else ""

        project = project_of(component, major)
        comes_with_framework = need is not None and need.hard
        is_published = toolkit is None or component in versions or component in SEPARATE
        if need and comes_with_framework and pin != need.specifier and not _satisfies(pin, need):
            pins.overrides[project] = pin
        elif component in wanted and component != TOOLKIT and is_published and not comes_with_framework:
            pins.required[project] = pin
        elif pin:
            pins.constraints[project] = pin
    return pins


def _is_binding(need: Need) -> bool:
    """Tell whether a framework insists on a need, by always installing it or by naming one release."""
    return need.hard or is_exact(need.specifier)


def _wanted_components(stack: Stack, needs: Mapping[str, Need]) -> set[str]:
    """Return the components that the image should hold for `stack.build`."""
    wanted = set(needs)
    # A framework that installs CUDA itself gets nothing added: it would not load the rest.
    if not any(need.hard for need in needs.values()):
        wanted.update(stack.build.framework.libraries, stack.build.framework.components)
    if stack.image.devel:  # A devel image needs their headers.
        wanted |= {"cuda-runtime", "cublas"}
    return wanted


def _pins_cells_cuda(stack: Stack, needs: Mapping[str, Need], toolkit: Toolkit | None) -> bool:
    """Tell whether the framework's own pins already are the cell's CUDA."""
    anchor = TOOLKIT if TOOLKIT in needs else "cuda-runtime"
    if anchor not in needs or not is_exact(needs[anchor].specifier):
        return False
    pinned = lower_bound(needs[anchor].specifier) or ()
    if pinned[:2] != stack.cuda.version[:2]:
        return False
    if len(stack.cuda.version) == 2 or toolkit is None:
        return True
    # The cell names one update of the minor, so the pins have to agree with that update.
    versions = {**toolkit.components, TOOLKIT: toolkit.version}
    compared = [component for component in (anchor, "cublas") if component in needs]
    return all(_satisfies(versions[component], needs[component]) for component in compared)


def _cudnn_pin(stack: Stack, need: Need | None) -> str:
    """Return the specifier for the cell's cuDNN. A cell without one leaves it to the framework."""
    if stack.cudnn is None:
        return need.specifier if need else ""
    pin = f"=={dotted(stack.cudnn.version)}"
    return pin if len(stack.cudnn.version) == _FULL_CUDNN_PARTS else f"{pin}.*"


def _satisfies(pin: str, need: Need) -> bool:
    """Tell whether a version, given bare or as a pin, is one that a need allows."""
    return Version(pin.removeprefix("==").removesuffix(".*")) in SpecifierSet(need.specifier)


def _raised_to_need(catalog: Catalog, component: str, major: int, version: str, need: Need | None) -> str:
    """Return a component's version, or the first later one that the framework's range allows if it is too old.

    JAX on CUDA 12.1, for example, needs the ptxas of 12.6.
    """
    if need is None or is_exact(need.specifier) or _satisfies(version, need):
        return version
    if component == "cuda-runtime":  # The runtime is what makes the cell's CUDA, so it is never raised.
        return version
    known = catalog.library_versions(project_of(component, major)) or [
        components[component]
        for update, components in catalog.toolkits.items()
        if ver(update)[0] == major and component in components
    ]
    later = [other for other in known if Version(other) > Version(version) and _satisfies(other, need)]
    return min(later, key=Version, default=version)
