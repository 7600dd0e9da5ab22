"""Chooses one cell's wheels. uv resolves them under the cell's pins, and `conflicts` checks what uv can't see."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from envbuild.catalog import Catalog
from envbuild.catalog.model import Build
from envbuild.catalog.nvidia import (
    TOOLKIT,
    Need,
    applicable,
    project_of,
    read_needs,
    toolkit_components,
)
from envbuild.lock import conflicts
from envbuild.lock.conflicts import Chosen, ChosenWheel, RejectedError
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.lock.file import LockedFile
from envbuild.lock.origins import Origins
from envbuild.net.uv import UnsatisfiableError, Uv, Wheel, WheelQuestion
from envbuild.net.wheelinfo import UNREADABLE, WheelInfo
from envbuild.solver.demands import hashes_by_package
from envbuild.solver.model import Stack
from envbuild.solver.pins import Pins, Toolkit, pins_for, toolkit_for
from envbuild.solver.search import Context
from envbuild.util.pools import thread_pool
from envbuild.util.versions import Ver

_HASH_SOURCE = "the requirements file"
ALWAYS = ("numpy", "pip")  # the suite needs one, and people need the other


@dataclass(frozen=True)
class Resolved:
    """A cell's wheels."""

    files: list[LockedFile]
    forced: dict[str, str]  # the version of each package for which the framework's own pin was overridden


class Supplied(NamedTuple):
    """What conda-forge has put into the image already."""

    packages: Mapping[str, str]
    cuda: bool


NOTHING = Supplied({}, False)


class WheelResolver:
    """Resolves the wheels of one cell at a time. It may be called from several threads."""

    def __init__(
        self,
        catalog: Catalog,
        uv: Uv,
        store: DownloadCache,
        context: Context,
        say: Callable[[str], None] = lambda note: None,
    ) -> None:
        """`say` gets a note wherever a package doesn't come from the index that was named for it."""
        self.catalog = catalog
        self.uv = uv
        self.store = store
        self.ignored = context.ignored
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
        framework_wheels = {}
        for build in stack.builds:
            question, framework_wheels[build] = self._framework_wheels(question, build, stack)
        needs = {
            build: read_needs(_requires(wheels), python, build.extras) for build, wheels in framework_wheels.items()
        }
        pins = self._pins(stack, needs, question, conda)
        without_packages = replace(
            question,
            requirements=[*_framework_requirements(stack), *ALWAYS, *_lines(pins.required)],
            constraints=[*_lines(pins.constraints), *self._numpy_limits(stack)],
            overrides=_override_lines(pins, framework_wheels[stack.build], python),
            excludes=sorted(conda.packages),
            preferences=preferences,
            dependencies=True,
        )
        chosen = self._ask_with_packages(without_packages, stack)

        forced = {name: chosen[name].file.version for name in pins.overrides if name in chosen}
        roots = applicable([*without_packages.requirements, *image.packages], python)
        exempt = set(framework_wheels[stack.build])
        conflicts.refuse_silenced_pins(chosen, forced, roots, python, supplier="the cell's is", exempt=exempt)
        conflicts.refuse_silenced_pins(chosen, conda.packages, roots, python, supplier="conda-forge supplies")
        for name in hashes_by_package(image.hashes, python).keys() & conda.packages.keys():
            raise RejectedError("hash", "package", f"{name} has a --hash, and conda-forge supplies it", _HASH_SOURCE)
        if image.partner:
            conflicts.refuse_unmet_partner(chosen, image.partner, needs[image.partner])
        conflicts.refuse_other_cudas(chosen, stack, conda.cuda)
        conflicts.refuse_clashing_paths(chosen)
        return Resolved([wheel.file for wheel in chosen.values()], forced)

    def _ask_with_packages(self, without_packages: WheelQuestion, stack: Stack) -> Chosen:
        """Add the user's packages to a question, and resolve it."""
        image = stack.image
        question = replace(
            without_packages,
            requirements=[*without_packages.requirements, *image.packages],
            constraints=[*without_packages.constraints, *image.constraints],
            overrides=[*without_packages.overrides, *image.replacements],
            excludes=[*without_packages.excludes, *image.exclusions],
        )
        try:
            return self._ask(question, stack, "package" if image.packages else "framework")
        except RejectedError:
            if image.packages:  # where the framework fails by itself, the user's packages are not to blame
                self._ask(without_packages, stack, "framework")
            raise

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
        """Return the pins that hold NVIDIA's wheels to the cell's CUDA and cuDNN."""
        if not stack.cuda.version:
            return Pins()
        if conda.cuda:  # its toolkit has no ptxas
            needed = any("cuda-nvcc" in build.framework.components for build in stack.builds)
            return Pins({project_of("cuda-nvcc", stack.cuda.version[0]): ""} if needed else {})
        toolkit = toolkit_for(self.catalog, stack, needs[stack.build]) or self._new_toolkit(stack, question)
        return pins_for(self.catalog, stack, needs, toolkit)

    def resolve_without_cuda(self, stack: Stack, glibc: Ver) -> None:
        """Raise RejectedError if the packages conflict in a stack whose CUDA comes from NVIDIA's installers."""
        wanted = [*_framework_requirements(stack), *stack.image.packages]
        question = WheelQuestion(wanted, stack.python, glibc, stack.build.index, self._numpy_limits(stack))
        self._ask(question, stack, "package")

    def newest_release_with(self, stack: Stack, glibc: Ver, versions: object) -> Version | None:
        """Return the framework's release that uv would pick beside the user's packages, if there is one."""
        if not stack.build.requirements:
            return None
        project = Requirement(stack.build.requirements[0]).name
        try:
            found = self.uv.resolve(WheelQuestion([f"{project}{versions}", *stack.image.packages], stack.python, glibc))
        except UnsatisfiableError:
            return None
        return Version(found[project][0].version)

    def _numpy_limits(self, stack: Stack) -> list[str]:
        """Return the frameworks' limits on NumPy.

        A weak or ignored limit still picks the default, but gives way to a NumPy that the user names.
        """
        packages = applicable(stack.image.packages, stack.python)
        is_named = any(package.name == "numpy" and package.specifier for package in packages)
        limits = []
        for build in stack.builds:
            is_firm = build.known and "numpy-abi" not in {*build.weak, *self.ignored}
            if build.numpy_abi and (is_firm or not is_named):
                limits.append(f"numpy{build.numpy_abi}")
        return limits

    def _new_toolkit(self, stack: Stack, question: WheelQuestion) -> Toolkit | None:
        """Ask the index for the components of a CUDA release that the catalog lacks. Return None for any other."""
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
            return {wheel.file.name: wheel for wheel in picked}

    def _pick(self, wheels: Sequence[Wheel], sha256s: frozenset[str] | None) -> ChosenWheel:
        """Return the best of a package's wheels that has one of the user's hashes, if the user gave any."""
        for wheel in wheels:
            file, info = self._inspect(wheel)
            if sha256s is None or file.sha256 in sha256s:
                return ChosenWheel(file, info)
        message = f"{file.filename} has the sha256 {file.sha256}, which is not among the hashes given for {file.name}"
        raise RejectedError("hash", "package", message, _HASH_SOURCE)

    def _inspect(self, wheel: Wheel) -> tuple[LockedFile, WheelInfo]:
        try:
            return self.store.inspect(wheel)
        except UNREADABLE as error:
            raise RejectedError("resolution", "package", f"{wheel.filename} is not a valid wheel: {error}") from None


def _lacks_cuda(build: Build, wheels: Chosen, python: Ver) -> bool:
    """Tell whether wheels need nothing of NVIDIA's, although this build is known to need that to be installed."""
    has_hard_needs = any(need.hard for need in build.needs.values())
    return has_hard_needs and not read_needs(_requires(wheels), python, build.extras)


def _requires(wheels: Chosen) -> list[str]:
    """Return the requirements in the metadata of all these wheels."""
    return [line for wheel in wheels.values() for line in wheel.info.requires]


def _framework_requirements(stack: Stack) -> list[str]:
    return [line for build in stack.builds for line in build.requirements]


def _override_lines(pins: Pins, framework_wheels: Chosen, python: Ver) -> list[str]:
    """Return uv's overrides. Each keeps the extras that the framework asks of its package, or uv would drop them."""
    extras = {}
    for requirement in applicable(_requires(framework_wheels), python):
        if requirement.extras:
            extras[requirement.name] = f"[{','.join(sorted(requirement.extras))}]"
    return [f"{name}{extras.get(name, '')}{pin}" for name, pin in pins.overrides.items()]


def _lines(pins: Mapping[str, str]) -> list[str]:
    return [name + pin for name, pin in pins.items()]
