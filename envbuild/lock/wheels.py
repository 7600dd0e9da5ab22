"""Chooses one cell's Python packages. uv resolves them under the cell's pins, and what it can't see is checked here."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from envbuild.catalog import Catalog
from envbuild.catalog.model import Build
from envbuild.catalog.nvidia import TOOLKIT, Need, applicable, project_of, read_needs, toolkit_components
from envbuild.catalog.platform import Interpreter
from envbuild.lock import conflicts, questions
from envbuild.lock.asking import HASH_SOURCE, Asker, Offers
from envbuild.lock.conflicts import Chosen, RejectedError
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.lock.file import LockedFile
from envbuild.lock.linking.linker import Linked, Linker
from envbuild.lock.overlaps import ClashError, settle_overlaps
from envbuild.lock.proofs import plain_reasons
from envbuild.lock.refusals import Refusal
from envbuild.lock.sources.addresses import public_address
from envbuild.lock.sources.obtaining import Obtainer
from envbuild.lock.sources.planning import Plan, Workshop
from envbuild.lock.sources.resolving import KnownSdists, SourceResolver
from envbuild.net.uv import Uv
from envbuild.net.wheel_question import UnsatisfiableError, WheelQuestion
from envbuild.solver.asked import is_project_of, place_of
from envbuild.solver.demands import hashes_by_package
from envbuild.solver.model import Stack, Target
from envbuild.solver.pins import Pins, Toolkit, pins_for, toolkit_for
from envbuild.solver.search import Context
from envbuild.solver.stack_rules import before_the_catalog
from envbuild.util.versions import Ver


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """A cell's Python packages."""

    files: list[LockedFile]  # the wheels
    versions: dict[str, str]  # of every package, also of those that are built from source
    bare: set[str]  # the names of those that the cell would have without the user's packages
    forced: dict[str, str]  # the version of each package for which the framework's own pin was overridden
    builds: list[Plan]
    asked_directly: list[str]
    overlaps: list[str]
    linked: Linked


class Supplied(NamedTuple):
    """What conda-forge has put into the image already."""

    packages: Mapping[str, str]
    cuda: bool
    everything: Mapping[str, str]  # the version of every conda package, Python's or not


NOTHING = Supplied({}, False, {})


class _Groundwork(NamedTuple):
    """What is known of a cell before the user's packages are looked at."""

    bare: WheelQuestion
    pins: Pins
    framework_wheels: Chosen  # of its first framework
    needs: Mapping[Build, Mapping[str, Need]]


class WheelResolver:
    """Resolves the packages of one cell at a time. It may be called from several threads."""

    def __init__(
        self,
        catalog: Catalog,
        uv: Uv,
        store: DownloadCache,
        context: Context,
        say: Callable[[str], None] = lambda note: None,
    ) -> None:
        """`say` gets a note wherever the answer is not what the user would take for granted."""
        self.catalog = catalog
        self.uv = uv
        self.store = store
        self.ignored = context.ignored
        self._as_of = context.as_of
        self._say = functools.cache(say)  # many cells share one note
        self._asker = Asker(uv, store, context.pypi_only, self._say)
        self._obtainer = Obtainer(self._asker, context.as_of)
        self._linker = Linker(catalog, store, context.ignored, self._say)
        self._known_sdists: dict[object, KnownSdists] = defaultdict(dict)

    def resolve(
        self,
        stack: Stack,
        python: Ver,
        glibc: Ver,
        preferences: Mapping[str, str],
        conda: Supplied = NOTHING,
        refresh: bool = False,
        workshop: Workshop | None = None,
        targets: Sequence[Target] = (),
    ) -> Resolved:
        """Choose the packages of a cell that serves `targets`. Raises RejectedError if they can't share an image.

        Without a `workshop`, the releases of packages from source are chosen but their builds aren't planned.
        """
        try:
            groundwork = self._groundwork(stack, python, glibc, preferences, conda, refresh)
        except RejectedError as error:
            self._refuse_contradicting_lines(stack, python, glibc, error)
            raise
        resolver = self._source_resolver(stack, groundwork.bare, conda, workshop)
        question = questions.with_packages(groundwork.bare, stack, list(resolver.direct.requirements))
        offers = self._offers_or_refusal(resolver, question, groundwork.bare, stack)
        (chosen, sources), linked = self._linker.link(
            offers, resolver, groundwork.bare, stack, targets, conda.everything
        )

        forced = {name: chosen[name].file.version for name in groundwork.pins.overrides if name in chosen}
        self._refuse_conflicts(chosen, question, stack, groundwork, forced, conda)
        asked_directly = resolver.direct.asked_names()
        wheels = {name: wheel for name, wheel in chosen.items() if wheel.file.is_wheel}
        return Resolved(
            files=[wheel.file for wheel in wheels.values()],
            versions={name: chosen[name].file.version for name in sorted({*wheels, *sources})},
            bare=conflicts.needed_by(
                chosen, applicable(groundwork.bare.requirements, question.interpreter), question.interpreter
            ),
            forced=forced,
            builds=resolver.plans(sources, chosen),
            asked_directly=asked_directly,
            overlaps=self._overlaps(wheels, stack, asked_directly),
            linked=linked,
        )

    def _groundwork(
        self, stack: Stack, python: Ver, glibc: Ver, preferences: Mapping[str, str], conda: Supplied, refresh: bool
    ) -> _Groundwork:
        """Read the frameworks' own wheels, and work out the pins of NVIDIA's from them."""
        question = WheelQuestion(
            (), python, glibc, stack.build.index, dependencies=False, platform=stack.image.platform, refresh=refresh
        )
        wheels = {}
        for build in stack.builds:
            question, wheels[build] = self._framework_wheels(question, build, stack, preferences)
        needs = {
            build: read_needs(questions.requires_of(wheels[build]), question.interpreter, build.extras)
            for build in wheels
        }
        pins = self._pins(stack, needs, question, conda)
        bare = questions.bare_question(
            replace(question, as_of=self._as_of), stack, pins, wheels[stack.build], self.ignored
        )
        bare = replace(bare, excludes=[*bare.excludes, *sorted(conda.packages)], preferences=preferences)
        return _Groundwork(bare, pins, wheels[stack.build], needs)

    def _refuse_contradicting_lines(self, stack: Stack, python: Ver, glibc: Ver, of_framework: RejectedError) -> None:
        """Raise RejectedError if the user's lines have no solution in any cell. It tells the framework's fault too.

        A release from before the catalog has to move whatever the lines are, so no change to those is proposed.
        """
        too_old = next(filter(None, map(before_the_catalog, stack.builds)), None)
        empty = WheelQuestion((), python, glibc, platform=stack.image.platform, as_of=self._as_of, only_binary=())
        resolver = self._source_resolver(stack, empty, NOTHING, None)
        question = questions.with_packages(empty, stack, list(resolver.direct.requirements))
        try:
            self._offers_or_refusal(resolver, question, empty, stack, with_fix=not too_old)
        except RejectedError as error:
            if too_old:
                raise RejectedError("resolution", "framework", f"{too_old.message}. Besides, {error}") from None
            of_lines = str(error).replace("It resolves if you", "That conflict ends if you")
            message = f"{of_lines} The cell has another fault: {of_framework}."
            raise RejectedError("resolution", "package", message) from None
        if too_old:
            raise RejectedError("resolution", "framework", too_old.message) from None

    def _source_resolver(
        self, stack: Stack, bare: WheelQuestion, conda: Supplied, workshop: Workshop | None
    ) -> SourceResolver:
        return SourceResolver(
            self._asker,
            self._obtainer,
            stack,
            bare,
            known=self._known_sdists[bare.python[:2], bare.glibc, bare.platform, workshop is None],
            supplied=conda.packages,
            workshop=workshop,
            say=self._say,
        )

    def _offers_or_refusal(
        self,
        resolver: SourceResolver,
        question: WheelQuestion,
        bare: WheelQuestion,
        stack: Stack,
        with_fix: bool = True,
    ) -> Offers:
        """Resolve a question that has the user's packages, or raise RejectedError with the lines that are to blame."""
        try:
            return resolver.offers(question)
        except UnsatisfiableError as error:
            failure = error
        try:
            resolver.offers(bare)
        except UnsatisfiableError as error:  # Where the framework fails by itself, the user's packages aren't to blame.
            raise RejectedError("resolution", "framework", plain_reasons(error, bare)) from None

        def name_line(line: str) -> str:
            direct = resolver.direct.requirements.get(line)
            place = place_of(stack.image, direct.address if direct else line, otherwise="")
            text = public_address(direct, self.uv.folder) if direct else line.partition(";")[0].strip()
            return f"{text} ({place})" if place else text

        refusal = Refusal(question, bare, resolver.offers, name_line)
        raise RejectedError("resolution", "package", refusal.explain(failure, with_fix))

    def _refuse_conflicts(
        self,
        chosen: Chosen,
        question: WheelQuestion,
        stack: Stack,
        groundwork: _Groundwork,
        forced: Mapping[str, str],
        conda: Supplied,
    ) -> None:
        """Raise RejectedError for what uv couldn't see, as some pins were hidden from it."""
        image = stack.image
        interpreter = question.interpreter
        roots = applicable(question.requirements, interpreter)
        exempt = set(groundwork.framework_wheels)
        conflicts.refuse_silenced_pins(chosen, forced, roots, interpreter, supplier="the cell's is", exempt=exempt)
        conflicts.refuse_silenced_pins(chosen, conda.packages, roots, interpreter, supplier="conda-forge supplies")
        conflicts.refuse_silenced_pins(chosen, questions.stood_for(stack), roots, interpreter, supplier="the cell's is")
        for name in hashes_by_package(image.hashes, interpreter).keys() & conda.packages.keys():
            raise RejectedError("hash", "package", f"{name} has a --hash, and conda-forge supplies it", HASH_SOURCE)
        if image.partner:
            conflicts.refuse_unmet_partner(chosen, image.partner, groundwork.needs[image.partner])
        conflicts.refuse_other_cudas(chosen, stack, conda.cuda)

    def _overlaps(self, wheels: Chosen, stack: Stack, asked_directly: Sequence[str]) -> list[str]:
        """Return a line for each place where wheels share a path. Raises RejectedError if that breaks one of them."""
        files = {name: wheel.info.files for name, wheel in wheels.items()}
        try:
            overlaps = settle_overlaps(files, stack, asked_directly)
        except ClashError as error:
            raise RejectedError("clashing-files", "package", str(error), "the wheels' file lists") from None
        return list(map(str, overlaps))

    def _framework_wheels(
        self, question: WheelQuestion, build: Build, stack: Stack, preferences: Mapping[str, str]
    ) -> tuple[WheelQuestion, Chosen]:
        """Return the wheels of a framework itself, and a question that goes on finding those very wheels.

        An index may offer a build for the CPU under the CUDA build's own version. The default index is then asked.
        """
        found = self._ask(
            replace(question, requirements=build.requirements, preferences=preferences), stack, "framework"
        )
        default = self.uv.search_path(stack.image.indexes).default
        if _lacks_cuda(build, found, question.interpreter) and default:
            question = replace(question, origins={**question.origins, **dict.fromkeys(found, default)})
            found = self._ask(replace(question, requirements=build.requirements), stack, "framework")
        if _lacks_cuda(build, found, question.interpreter):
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
        return pins_for(self.catalog.on(stack.image.platform), stack, needs, toolkit)

    def resolve_without_cuda(self, stack: Stack, glibc: Ver) -> dict[str, str]:
        """Return the releases for a stack whose CUDA is not in wheels, or raise RejectedError if they conflict."""
        question = WheelQuestion(
            (), stack.python, glibc, stack.build.index, platform=stack.image.platform, as_of=self._as_of
        )
        bare = questions.bare_question(question, stack, Pins(), {}, self.ignored)
        resolver = self._source_resolver(stack, bare, NOTHING, None)
        question = questions.with_packages(bare, stack, list(resolver.direct.requirements))
        offers = self._offers_or_refusal(resolver, question, bare, stack)
        resolver.say_what_was_passed_over(offers)
        return {name: files[0].version for name, files in offers.items()}

    def newest_release_with(
        self,
        stack: Stack,
        glibc: Ver,
        versions: object,
        preferences: Mapping[str, str] | None = None,
        conda: Supplied = NOTHING,
        workshop: Workshop | None = None,
    ) -> Version | None:
        """Return the framework's release that uv would pick beside the user's packages, if there is one.

        The framework is asked for last. Otherwise uv would keep its newest release at the cost of ancient add-ons.
        """
        if not stack.build.requirements:
            return None
        project = Requirement(stack.build.requirements[0]).name
        try:
            bare = self._groundwork(stack, stack.python, glibc, preferences or {}, conda, refresh=False).bare
            resolver = self._source_resolver(stack, bare, conda, workshop)
            open_question = replace(bare, requirements=(), constraints=(), overrides=(), index=None, origins={})
            question = questions.with_packages(open_question, stack, list(resolver.direct.requirements))
            add_ons = [
                line
                for line in question.requirements
                if not is_project_of(stack.build.framework, Requirement(line).name.lower())
            ]
            found = resolver.offers(replace(question, requirements=[*add_ons, f"{project}{versions}"]))
        except (UnsatisfiableError, RejectedError):
            return None
        return Version(Version(found[project][0].version).public) if project in found else None

    def _new_toolkit(self, stack: Stack, question: WheelQuestion) -> Toolkit | None:
        """Ask the index for the components of a CUDA release that the catalog lacks. Return None for any other."""
        if stack.cuda.known:
            return None
        found = self._ask(replace(question, requirements=[f"{TOOLKIT}=={stack.cuda}.*"], index=None), stack, "cuda")
        file, info = found[TOOLKIT]
        return Toolkit(file.version, toolkit_components(info.requires))

    def _ask(self, question: WheelQuestion, stack: Stack, axis: str) -> Chosen:
        """Resolve a question that takes only wheels, and read each one's metadata."""
        offers = self._offers(question, stack, axis)
        return self._asker.pick(offers, hashes_by_package(stack.image.hashes, question.interpreter))

    def _offers(self, question: WheelQuestion, stack: Stack, axis: str) -> Offers:
        """Resolve a question that takes only wheels. A rejection blames the given axis."""
        try:
            return self._asker.offers(question, stack)
        except UnsatisfiableError as error:
            raise RejectedError("resolution", axis, plain_reasons(error, question)) from None


def _lacks_cuda(build: Build, wheels: Chosen, interpreter: Interpreter) -> bool:
    """Tell whether wheels need nothing of NVIDIA's, although this build is known to need that to be installed."""
    has_hard_needs = any(need.hard for need in build.needs.values())
    return has_hard_needs and not read_needs(questions.requires_of(wheels), interpreter, build.extras)
