"""KeyedLock one request into a cell: the first stack that no rule rejects, or the reasons why there is none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Final, NamedTuple

from envbuild.catalog import Catalog, shipped_axes
from envbuild.catalog.gpus import Gpu
from envbuild.catalog.model import Build
from envbuild.catalog.recipe import Axis
from envbuild.errors import InputError, did_you_mean
from envbuild.solver.image import ImageSettings
from envbuild.solver.judge import RuleSet, all_rules
from envbuild.solver.model import Cell, Reason, Request, Stack, Target
from envbuild.solver.options import AxisCandidates
from envbuild.solver.overrides import Override, Parts, SettingsByStack
from envbuild.solver.rules import FIELDS
from envbuild.solver.selector import MACHINE_AXES, DataRule
from envbuild.solver.spec import FrameworkSpec
from envbuild.util.versions import Ver, dotted, starts_with

BUILD: Final = 0
CUDA: Final = 1
CUDNN: Final = 2
PYTHON: Final = 3


@dataclass(frozen=True)
class Context:
    """Everything but the request that bears on a verdict."""

    targets: tuple[Target, ...] = ()
    image: ImageSettings = field(default_factory=ImageSettings)
    overrides: tuple[Override, ...] = ()
    rules: tuple[DataRule, ...] = ()
    ignored: frozenset[str] = frozenset()
    pypi_only: bool = False
    for_images: bool = True
    axes: Mapping[str, Axis] = field(default_factory=shipped_axes)


class _Trial(NamedTuple):
    stack: Stack
    found: tuple[Reason, ...]
    rejections: list[Reason]


class Solver:
    def __init__(self, catalog: Catalog, context: Context, options: AxisCandidates | None = None) -> None:
        names = [rule.name for rule in all_rules(context.rules)]
        for name in sorted(context.ignored - set(names)):
            raise InputError(f"there is no rule {name!r}{did_you_mean(name, names)}", hint="envbuild catalog rules")
        self.catalog, self.context = catalog, context
        self.options = options or AxisCandidates(catalog, context.pypi_only)
        self.judge = RuleSet(catalog, context.rules, context.ignored, context.for_images)
        self._images = SettingsByStack(context.image, context.overrides, context.axes)

    def solve(self, request: Request) -> Cell:
        builds = self.options.builds(request.spec, request.cuda)
        if not builds:
            return Cell(request, None, (self._no_release(request.spec),))
        if request.spec.partner and not self.options.partners(request.spec.partner, ()):
            return Cell(request, None, (self._no_release(request.spec.partner, pypi_only=True),))
        targets = self.context.targets
        misses: list[_Trial] = []
        best = self._search(request, builds, targets, misses)
        if best is None and len(targets) > 1 and not _hopeless(request, misses):
            # No stack serves them all: take in as many as can be served together, in the order given.
            misses.clear()
            served: list[Target] = []
            for target in targets:
                if trial := self._search(request, builds, [*served, target], misses):
                    best = trial
                    served.append(target)
        odd = bool(request.spec.variant) and self._is_odd(request, (best or misses[0]).stack)
        if best is None:
            if len(misses) == 1:
                return Cell(request, misses[0].stack, tuple(dict.fromkeys(misses[0].rejections)), odd_build=odd)
            nearest = min(misses, key=lambda miss: (bool(_weight(miss)[0]), len(miss.rejections)))
            return Cell(request, nearest.stack, _explain(nearest, misses, len(targets) > 1), odd_build=odd)
        if not targets:
            return Cell(request, best.stack, (), best.found, (), (), odd)
        return self._with_targets(request, best.stack, odd)

    def architectures(self, stack: Stack) -> list[Ver]:
        """The compute capabilities on which no rule rejects this stack."""
        targets = {
            it: Target(Gpu("sm_{}{}".format(*it), (it[0], it[1]), "")) for it in sorted(self.catalog.capabilities)
        }
        found = {capability: self.judge.machine(stack, target) for capability, target in targets.items()}
        return [capability for capability, reasons in found.items() if all(it.level != "reject" for it in reasons)]

    def _with_targets(self, request: Request, stack: Stack, odd: bool) -> Cell:
        warnings, serves, unserved = self.judge.stack(stack), [], []
        for target in self.context.targets:
            found = self.judge.machine(stack, target)
            if found and (rejections := tuple(reason for reason in found if reason.level == "reject")):
                unserved.append((target, rejections))
            else:
                serves.append(target)
                warnings += found
        return Cell(request, stack, (), tuple(dict.fromkeys(warnings)), tuple(serves), tuple(unserved), odd)

    def _search(
        self, request: Request, builds: Sequence[Build], targets: Sequence[Target], misses: list[_Trial]
    ) -> _Trial | None:
        """The first release that works beyond doubt, with the axes that draw the fewest warnings on it."""
        doubted = None
        # A release's builds compete with each other, so that the one that suits the driver wins.
        for release in (group for _, group in groupby(builds, lambda build: build.version)):
            best = None
            for trial in (trial for build in release for trial in self._trials(request, build, targets)):
                if trial.rejections:
                    misses.append(trial)
                elif not trial.found:
                    return trial
                elif best is None or _weight(trial) < _weight(best):
                    best = trial
            if best and not _weight(best)[0]:
                return best
            if best and (doubted is None or _weight(best)[0] < _weight(doubted)[0]):
                doubted = best
        return doubted

    def _trials(self, request: Request, build: Build, targets: Sequence[Target]) -> Iterator[_Trial]:
        """Each stack of a build in turn, less those that would only repeat the last one's objections."""
        options, partner = self.options, request.spec.partner
        pythons = options.pythons(build, request.python)
        cudas = options.cudas(build, request.cuda, bool(partner))
        for cuda in cudas:
            cudnns = options.cudnns(build, cuda.version[0] if cuda.version else 0, request.cudnn)
            for cudnn in cudnns:
                for python in pythons:
                    if partner:
                        tried = self._with_partners(request, (build, cuda, cudnn, python), targets)
                        yield min(tried, key=lambda trial: len(trial.rejections))
                    else:
                        tried = [self._trial((build, cuda, cudnn, python), request, None, targets)]
                        yield tried[0]
                    if len(cudas) == len(cudnns) == len(pythons) == 1:
                        return
                    free = (True, len(request.cuda) < 2, len(cudnns) > 1, len(pythons) > 1)
                    depth = max(self._depth_of(trial, free) for trial in tried)
                    depth = max(depth, CUDA) if partner else depth  # another CUDA takes another build of the partner
                    if depth < PYTHON:
                        break
                if depth < CUDNN:
                    break
            if depth < CUDA:
                break

    def _trial(self, parts: Parts, request: Request, partner: Build | None, targets: Sequence[Target]) -> _Trial:
        stack = Stack(*parts, self._images.of(parts, request.axes, partner))
        found = self.judge.stack(stack)
        for target in targets:
            found += self.judge.machine(stack, target)
        return _Trial(stack, found, [reason for reason in found if reason.level == "reject"] if found else [])

    def _with_partners(self, request: Request, parts: Parts, targets: Sequence[Target]) -> list[_Trial]:
        """The first that passes. Otherwise all that were tried, which is one if the first framework fails alone."""
        spec, tried = request.spec.partner, []
        assert spec
        hopeless = self._trial(parts, request, None, targets).rejections
        # Where this CUDA has no build of it, any other draws the rule that says so.
        for partner in self.options.partners(spec, parts[CUDA].version) or self.options.partners(spec, ()):
            tried.append(self._trial(parts, request, partner, targets))
            if hopeless or not tried[-1].rejections:
                return tried[-1:]
        return tried

    def _depth_of(self, trial: _Trial, free: tuple[bool, ...]) -> int:
        depths = [self._depth(reason.rule, free) for reason in trial.rejections or trial.found]
        return min(depths) if trial.rejections else max(depths)

    def _depth(self, rule: str, free: tuple[bool, ...]) -> int:
        """The innermost axis whose next value could change what this rule says."""
        reads = self.judge.reads[rule]
        everything = "image" in reads and self._images.vary
        return max(place for place in range(4) if free[place] and (not place or everything or FIELDS[place] in reads))

    def _is_odd(self, request: Request, stack: Stack) -> bool:
        plain = FrameworkSpec(request.spec.framework).pinned(stack.build.version)
        usual = self.options.builds(plain, stack.cuda.version)
        return not usual or not starts_with(usual[0].cuda, request.spec.variant)

    def _no_release(self, spec: FrameworkSpec, pypi_only: bool = False) -> Reason:
        builds = self.catalog.builds(spec.framework.name)
        matching = [build for build in builds if spec.versions.contains(build.version)]
        if recipe := spec.framework.recipe:
            message = f"no release matches {spec}; its recipe has {', '.join(it.version for it in recipe.releases)}"
            return Reason("framework-release", "framework", message, recipe.path.name)
        if matching:
            cudas = ", ".join(map(dotted, sorted({build.cuda for build in matching})))
            where = " on PyPI" if pypi_only or self.context.pypi_only else ""
            message = f"there is no build {spec}{where}; that release's builds are for CUDA {cudas}"
        else:
            message = f"no release matches {spec}; the catalog has {builds[-1].version} to {builds[0].version}"
        return Reason("framework-release", "framework", message, "envbuild's catalog")


def _hopeless(request: Request, misses: Sequence[_Trial]) -> bool:
    """Whether no axis is left to choose, and every build is rejected on any machine."""
    fixed = min(len(request.cuda), len(request.cudnn), len(request.python)) >= 2
    return fixed and all(any(reason.axis not in MACHINE_AXES for reason in miss.rejections) for miss in misses)


def _weight(trial: _Trial) -> tuple[int, int]:
    return sum(reason.level == "doubt" for reason in trial.found), len(trial.found)


def _explain(nearest: _Trial, misses: Sequence[_Trial], several_targets: bool) -> tuple[Reason, ...]:
    """The nearest miss's reasons, and one more for every stack that those rules alone would let through."""
    reasons = dict.fromkeys(nearest.rejections)
    if several_targets:
        reasons |= dict.fromkeys(reason for miss in misses if miss.stack == nearest.stack for reason in miss.rejections)
    cited = {reason.rule for reason in reasons}
    for miss in misses:
        if cited.isdisjoint(reason.rule for reason in miss.rejections):
            reasons |= dict.fromkeys(miss.rejections)
            cited.update(reason.rule for reason in miss.rejections)
    return tuple(reasons)
