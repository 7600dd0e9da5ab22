"""Which of NVIDIA's wheels a cell gets, so that its CUDA and cuDNN are the ones that it names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.catalog import Catalog
from envbuild.catalog.model import Build
from envbuild.catalog.nvidia import SEPARATE, TOOLKIT, Need, is_exact, lower_bound, project_of
from envbuild.solver.model import Stack
from envbuild.util.versions import dotted, starts_with, ver


@dataclass(frozen=True)
class Toolkit:
    version: str
    components: Mapping[str, str]


@dataclass
class Pins:
    """Each maps a project to a specifier."""

    required: dict[str, str] = field(default_factory=dict)  # to install beside the framework
    constraints: dict[str, str] = field(default_factory=dict)  # to hold to, should anything ask for them
    overrides: dict[str, str] = field(default_factory=dict)  # to put in place of the framework's own pins


def own_toolkit(catalog: Catalog, stack: Stack, needs: Mapping[str, Need]) -> Toolkit | None:
    """The update that the framework itself pins, if the cell's CUDA allows it, and otherwise the cell's."""
    exact = {name: lower_bound(need.specifier) for name, need in needs.items() if is_exact(need.specifier)}
    for text, components in catalog.toolkits.items():
        has = {TOOLKIT: ver(text)[:3], **{name: ver(version) for name, version in components.items()}}
        named = (
            [TOOLKIT]
            if TOOLKIT in exact
            else [name for name in ("cuda-runtime", "cublas", "cuda-nvrtc") if name in exact]
        )
        if named and starts_with(ver(text), stack.cuda.version) and all(has.get(it) == exact[it] for it in named):
            return Toolkit(text, components)
    chosen = stack.cuda.toolkit
    return Toolkit(chosen, catalog.toolkits[chosen]) if chosen else None


def pins_for(
    catalog: Catalog, stack: Stack, needs: Mapping[Build, Mapping[str, Need]], toolkit: Toolkit | None
) -> Pins:
    """The first framework decides each release that it has a say in. A second one adds what it lacks."""
    pins, partner = _plan_pins(catalog, stack, needs[stack.build], toolkit), stack.image.partner
    if partner is None or not partner.framework.uses_cuda:
        return pins
    major = stack.cuda.version[0]
    decided = {
        project_of(name, major) for name, need in needs[stack.build].items() if need.hard or is_exact(need.specifier)
    }
    for project, pin in _plan_pins(catalog, stack._replace(build=partner), needs[partner], toolkit).required.items():
        own = pins.required.get(project) or pins.constraints.pop(project, "")
        if project not in pins.overrides:
            newest = max(own, pin, key=lambda it: lower_bound(it) or ())
            pins.required[project] = own if project in decided else newest
    return pins


def _plan_pins(catalog: Catalog, stack: Stack, needs: Mapping[str, Need], toolkit: Toolkit | None) -> Pins:
    pins = Pins()
    if stack.build.bundled and not needs:
        return pins
    framework, major = stack.build.framework, stack.cuda.version[0]
    # A framework that installs CUDA itself gets nothing added: it would not load the rest.
    wanted = (
        {*needs} if any(need.hard for need in needs.values()) else {*needs, *framework.libraries, *framework.components}
    )
    if stack.image.devel:  # for their headers
        wanted |= {"cuda-runtime", "cublas"}
    versions = {**stack.cuda.companions, **(toolkit.components if toolkit else {})}
    if toolkit:
        versions[TOOLKIT] = toolkit.version
    native = _is_native(stack, needs, toolkit)
    for name in sorted({*wanted, *versions}):
        need, project = needs.get(name), project_of(name, major)
        if name == "cudnn":
            pin = _cudnn_pin(stack, need)
        elif need and (need.hard or is_exact(need.specifier)) and (native or name in SEPARATE):
            pin = need.specifier
        elif name in versions:
            pin = f"=={_no_older(catalog, name, major, versions[name], need)}"
        else:
            pin = need.specifier if need else ""
        if need and need.hard and pin != need.specifier and not _within(pin, need):
            pins.overrides[project] = pin
        elif (
            name in wanted
            and name != TOOLKIT
            and not (need and need.hard)
            and (toolkit is None or name in versions or name in SEPARATE)
        ):
            pins.required[project] = pin
        elif pin:
            pins.constraints[project] = pin
    return pins


def _is_native(stack: Stack, needs: Mapping[str, Need], toolkit: Toolkit | None) -> bool:
    """Whether the framework's own pins already are the cell's CUDA."""
    anchor = TOOLKIT if TOOLKIT in needs else "cuda-runtime"
    if anchor not in needs or not is_exact(needs[anchor].specifier):
        return False
    pinned = lower_bound(needs[anchor].specifier) or ()
    if pinned[:2] != stack.cuda.version[:2]:
        return False
    if len(stack.cuda.version) == 2 or toolkit is None:
        return True
    versions = {**toolkit.components, TOOLKIT: toolkit.version}
    return all(_within(f"=={versions[name]}", needs[name]) for name in (anchor, "cublas") if name in needs)


def _cudnn_pin(stack: Stack, need: Need | None) -> str:
    cudnn = stack.cudnn
    if cudnn is None:
        return need.specifier if need else ""
    return f"=={dotted(cudnn.version)}" + ("" if len(cudnn.version) == 4 else ".*")


def _within(pin: str, need: Need) -> bool:
    return Version(pin.removeprefix("==").removesuffix(".*")) in SpecifierSet(need.specifier)


def _no_older(catalog: Catalog, name: str, major: int, version: str, need: Need | None) -> str:
    """JAX on CUDA 12.1 needs the ptxas of 12.6: take the first release that a framework's range lets in."""
    if need is None or is_exact(need.specifier) or _within(version, need):
        return version
    known: Iterable[str] = catalog.library_versions(project_of(name, major)) or (
        parts[name] for text, parts in catalog.toolkits.items() if ver(text)[0] == major and name in parts
    )
    later = [it for it in known if Version(it) > Version(version) and _within(it, need)]
    # The runtime is what makes the cell's CUDA, so it is never raised.
    return min(later, key=Version) if later and name != "cuda-runtime" else version
