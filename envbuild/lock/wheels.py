"""One cell's wheels: resolved by uv under the cell's pins, then held to what uv can't see."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from envbuild.catalog import Catalog
from envbuild.catalog.model import Build
from envbuild.catalog.nvidia import (
    TOOLKIT,
    Need,
    applicable,
    component_of,
    cuda_major_of,
    is_exact,
    project_of,
    read_needs,
    toolkit_components,
)
from envbuild.errors import redact
from envbuild.lock.downloads.cache import Store
from envbuild.lock.file import LockedFile
from envbuild.lock.origins import Origins
from envbuild.net.uv import UnsatisfiableError, Uv, Wheel, WheelQuestion
from envbuild.net.wheelinfo import UNREADABLE, WheelInfo
from envbuild.solver.demands import hashes_by_package
from envbuild.solver.model import Reason, Stack
from envbuild.solver.pins import Pins, Toolkit, own_toolkit, pins_for
from envbuild.solver.search import Context
from envbuild.util.pools import thread_pool
from envbuild.util.versions import Ver, dotted, starts_with

_HASH_SOURCE = "the requirements file"
ALWAYS = ("numpy", "pip")  # the suite needs one, and people need the other


class RejectedError(Exception):
    def __init__(self, rule: str, axis: str, message: str, source: str = "uv, on the packages' metadata") -> None:
        super().__init__(redact(message))
        self.reason = Reason(rule, axis, redact(message), source)


@dataclass(frozen=True)
class Resolved:
    files: list[LockedFile]
    forced: dict[str, str]


class Supplied(NamedTuple):
    """What conda-forge has put into the image already."""

    packages: Mapping[str, str]
    cuda: bool


NOTHING = Supplied({}, False)


class WheelResolver:
    def __init__(
        self, catalog: Catalog, uv: Uv, store: Store, context: Context, say: Callable[[str], None] = lambda note: None
    ) -> None:
        """`say` gets a note wherever a package doesn't come from the index that was named for it."""
        self.catalog, self.uv, self.store, self.ignored = catalog, uv, store, context.ignored
        self._origins = Origins(uv, context.pypi_only, say)

    def resolve(
        self,
        stack: Stack,
        python: Ver,
        glibc: Ver,
        preferences: Mapping[str, str],
        conda: Supplied = NOTHING,
        refresh: bool = False,
    ) -> Resolved:
        """Choose the cell's wheels. Raises RejectedError if these packages can't share an image."""
        image = stack.image
        question = WheelQuestion(
            (), python, glibc, stack.build.index, dependencies=False, platform=image.platform, refresh=refresh
        )
        own = {}
        for build in stack.builds:
            question, own[build] = self._framework_wheels(question, build, stack)
        requires = {it: [line for _, info in found.values() for line in info.requires] for it, found in own.items()}
        needs = {it: read_needs(lines, python, it.extras) for it, lines in requires.items()}
        pins = self._pins(stack, needs, question, conda)
        extras = {
            it.name: f"[{','.join(sorted(it.extras))}]" for it in applicable(requires[stack.build], python) if it.extras
        }
        wanted = [*(line for it in stack.builds for line in it.requirements), *ALWAYS, *_lines(pins.required)]
        bare = replace(
            question,
            requirements=wanted,
            constraints=[*_lines(pins.constraints), *self._numpy_limits(stack)],
            overrides=[f"{name}{extras.get(name, '')}{pin}" for name, pin in pins.overrides.items()],
            excludes=sorted(conda.packages),
            preferences=preferences,
            dependencies=True,
        )
        question = replace(
            bare,
            requirements=[*bare.requirements, *image.packages],
            constraints=[*bare.constraints, *image.constraints],
            overrides=[*bare.overrides, *image.replacements],
            excludes=[*bare.excludes, *image.exclusions],
        )
        try:
            chosen = self._ask(question, stack, "package" if image.packages else "framework")
        except RejectedError:
            if image.packages:  # where the framework fails by itself, the user's packages are not to blame
                self._ask(bare, stack, "framework")
            raise
        forced = {name: chosen[name][0].version for name in pins.overrides if name in chosen}
        roots = applicable(question.requirements, python)
        _hold_others_to(forced, "the cell's is", roots, chosen, set(own[stack.build]), python)
        _hold_others_to(conda.packages, "conda-forge supplies", roots, chosen, set(), python)
        for name in hashes_by_package(image.hashes, python).keys() & conda.packages.keys():
            raise RejectedError("hash", "package", f"{name} has a --hash, and conda-forge supplies it", _HASH_SOURCE)
        if image.partner:
            _hold_partner_to(chosen, image.partner, needs[image.partner])
        _refuse_other_cudas(chosen, stack, conda.cuda)
        _refuse_clashing_paths(chosen)
        return Resolved([file for file, _ in chosen.values()], forced)

    def _framework_wheels(self, question: WheelQuestion, build: Build, stack: Stack) -> tuple[WheelQuestion, Chosen]:
        """Return the wheels of a framework itself, and a question that goes on finding those very wheels.

        An index may offer a build for the CPU under the CUDA build's own version. The default index is then asked.
        """
        found = self._ask(replace(question, requirements=build.requirements), stack, "framework")
        default = self.uv.search_path(stack.image.indexes).default
        if _lacks_cuda(build, found, question.python) and default:
            question = replace(question, origins={**question.origins, **dict.fromkeys(found, default)})
            found = self._ask(replace(question, requirements=build.requirements), stack, "framework")
        if _lacks_cuda(build, found, question.python):
            message = f"the index's {build} is not the CUDA build, as it asks for none of NVIDIA's libraries"
            raise RejectedError("resolution", "framework", message, "the wheel's metadata")
        return question, found

    def _pins(
        self, stack: Stack, needs: Mapping[Build, Mapping[str, Need]], question: WheelQuestion, conda: Supplied
    ) -> Pins:
        if not stack.cuda.version:
            return Pins()
        if conda.cuda:  # its toolkit has no ptxas
            needed = any("cuda-nvcc" in it.framework.components for it in stack.builds)
            return Pins({project_of("cuda-nvcc", stack.cuda.version[0]): ""} if needed else {})
        toolkit = own_toolkit(self.catalog, stack, needs[stack.build]) or self._new_toolkit(stack, question)
        return pins_for(self.catalog, stack, needs, toolkit)

    def resolve_without_cuda(self, stack: Stack, glibc: Ver) -> None:
        """For a stack whose CUDA comes from NVIDIA's installers. Raises RejectedError like `resolve`."""
        wanted = [*(line for it in stack.builds for line in it.requirements), *stack.image.packages]
        self._ask(
            WheelQuestion(wanted, stack.python, glibc, stack.build.index, self._numpy_limits(stack)), stack, "package"
        )

    def newest_release_with(self, stack: Stack, glibc: Ver, versions: object) -> Version | None:
        """The framework's release that uv would pick beside the extra packages."""
        if not stack.build.requirements:
            return None
        project = Requirement(stack.build.requirements[0]).name
        try:
            found = self.uv.resolve(WheelQuestion([f"{project}{versions}", *stack.image.packages], stack.python, glibc))
        except UnsatisfiableError:
            return None
        return Version(found[project][0].version)

    def _numpy_limits(self, stack: Stack) -> list[str]:
        """A weak or ignored limit still picks the default, but gives way to a NumPy that the user names."""
        named = any(it.name == "numpy" and it.specifier for it in applicable(stack.image.packages, stack.python))
        firm = [it for it in stack.builds if it.known and "numpy-abi" not in {*it.weak, *self.ignored}]
        return [f"numpy{it.numpy_abi}" for it in stack.builds if it.numpy_abi and (it in firm or not named)]

    def _new_toolkit(self, stack: Stack, question: WheelQuestion) -> Toolkit | None:
        if stack.cuda.known:
            return None
        found = self._ask(replace(question, requirements=[f"{TOOLKIT}=={stack.cuda}.*"], index=None), stack, "cuda")
        file, info = found[TOOLKIT]
        return Toolkit(file.version, toolkit_components(info.requires))

    def _ask(self, question: WheelQuestion, stack: Stack, axis: str) -> Chosen:
        """Resolve a question, and read each chosen wheel's metadata. A rejection blames the given axis."""
        if not question.requirements:
            return {}
        try:
            found = self._origins.resolve(question, stack)
        except UnsatisfiableError as error:
            raise RejectedError("resolution", axis, str(error)) from None
        hashes = hashes_by_package(stack.image.hashes, question.python)
        with thread_pool(8) as pool:
            picked = pool.map(lambda name: self._pick(found[name], hashes.get(name)), found)
            return {file.name: (file, info) for file, info in picked}

    def _pick(self, wheels: Sequence[Wheel], sha256s: frozenset[str] | None) -> tuple[LockedFile, WheelInfo]:
        """Return the best of a package's wheels that has one of the user's hashes, if the user gave any."""
        for wheel in wheels:
            file, info = self._inspect(wheel)
            if sha256s is None or file.sha256 in sha256s:
                return file, info
        message = f"{file.filename} has the sha256 {file.sha256}, which is not among the hashes given for {file.name}"
        raise RejectedError("hash", "package", message, _HASH_SOURCE)

    def _inspect(self, wheel: Wheel) -> tuple[LockedFile, WheelInfo]:
        try:
            return self.store.inspect(wheel)
        except UNREADABLE as error:
            raise RejectedError("resolution", "package", f"{wheel.filename} is not a valid wheel: {error}") from None


Chosen = Mapping[str, tuple[LockedFile, WheelInfo]]


def _lacks_cuda(build: Build, wheels: Chosen, python: Ver) -> bool:
    """Tell whether wheels need nothing of NVIDIA's, although this build is known to need that to be installed."""
    requires = [line for _, info in wheels.values() for line in info.requires]
    return any(need.hard for need in build.needs.values()) and not read_needs(requires, python, build.extras)


def _lines(pins: Mapping[str, str]) -> list[str]:
    return [name + pin for name, pin in pins.items()]


def _hold_others_to(
    forced: Mapping[str, str], whose: str, roots: list[Requirement], chosen: Chosen, own: set[str], python: Ver
) -> None:
    """uv's overrides and excludes silence every package's pin, but only those of `own` were meant."""
    if not forced:
        return
    pending: list[tuple[str, Requirement]] = [("the cell", it) for it in roots]
    pending += [("the cell", Requirement(name)) for name in chosen]
    seen = set()
    while pending:
        who, wanted = pending.pop()
        if wanted.name in forced and who not in own and not _allows(wanted.specifier, forced[wanted.name]):
            message = f"{who} needs {wanted.name}{wanted.specifier}, and {whose} {forced[wanted.name]}"
            raise RejectedError("resolution", "package", message)
        if wanted.name in chosen and (key := (wanted.name, frozenset(wanted.extras))) not in seen:
            seen.add(key)
            requires = applicable(chosen[wanted.name][1].requires, python, sorted(wanted.extras))
            pending += [(wanted.name, it) for it in requires]


def _allows(specifier: SpecifierSet, version: str) -> bool:
    try:
        return specifier.contains(Version(version), True)
    except InvalidVersion:  # conda's numbers are freer
        return not specifier


def _hold_partner_to(chosen: Chosen, partner: Build, needs: Mapping[str, Need]) -> None:
    """The ranges of its CUDA extras, which the resolver never saw. The rules have judged CUDA itself and cuDNN."""
    has = {component_of(name): file for name, (file, _) in chosen.items()}
    for component, need in needs.items():
        file, judged = has.get(component), component in ("cuda-runtime", "cudnn", TOOLKIT) or is_exact(need.specifier)
        if file and not judged and not _allows(SpecifierSet(need.specifier), file.version):
            message = f"{partner} needs {file.name}{need.specifier}, and the cell's is {file.version}"
            raise RejectedError("resolution", "package", message, "the packages' metadata")


def _refuse_other_cudas(chosen: Chosen, stack: Stack, from_conda: bool) -> None:
    source = "the resolved packages"
    if from_conda or not stack.cuda.version:
        for name in (name for name in chosen if component_of(name) not in (None, "cuda-nvcc")):
            has = f"takes CUDA {stack.cuda} from conda-forge" if from_conda else "names no CUDA"
            raise RejectedError("mixed-cuda", "package", f"the packages bring {name}, and the cell {has}", source)
        return
    major = stack.cuda.version[0]
    for name, (file, _) in chosen.items():
        if (other := cuda_major_of(name, file.version)) and other != major:
            message = f"{name} {file.version} belongs to CUDA {other}, and one image can't mix it with CUDA {major}"
            raise RejectedError("mixed-cuda", "package", message, source)
    found = {component_of(name): Version(file.version).release for name, (file, _) in chosen.items()}
    named = {"cuda-runtime": stack.cuda.version[:2], "cudnn": stack.cudnn.version if stack.cudnn else ()}
    for component, version in named.items():
        if component in found and not starts_with(found[component], version):
            message = f"the packages bring {component} {dotted(found[component])}, and the cell names {dotted(version)}"
            raise RejectedError("mixed-cuda", "package", message, source)
    if "cuda-runtime" not in found and not stack.build.bundled:
        raise RejectedError("mixed-cuda", "cuda", f"no wheel supplies CUDA {stack.cuda} to {stack.build}", source)


def _refuse_clashing_paths(chosen: Chosen) -> None:
    owners: dict[str, tuple[str, list[int]]] = {}
    for name, (_, info) in chosen.items():
        for path, content in info.files.items():
            installed = re.sub(r"^[^/]+\.data/(?:(?:purelib|platlib)/|(?=(\w)))", lambda it: "../" * bool(it[1]), path)
            owner, other = owners.setdefault(installed, (name, content))
            if other != content and "__pycache__/" not in path:
                message = f"{owner} and {name} install different files at {installed}"
                raise RejectedError("clashing-files", "package", message, "the wheels' file lists")
