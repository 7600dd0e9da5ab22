"""Builds and tests one cell with one thing varied. The solver's rules are off: only what runs counts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from envbuild.catalog.checks import BUILD
from envbuild.catalog.recipe import NUMBER
from envbuild.errors import EnvbuildError, InputError, MachineError
from envbuild.gate.candidates import Candidate, single
from envbuild.gate.halving import Mark, first_bad
from envbuild.net.simple import list_wheels
from envbuild.net.uv import Uv
from envbuild.pipeline.main_job import build_matrix
from envbuild.pipeline.options import BuildOptions
from envbuild.pipeline.selection import Selection, select
from envbuild.pipeline.services import Services
from envbuild.results.run import Run
from envbuild.solver.image import PLACEHOLDER
from envbuild.solver.judge import all_rules
from envbuild.solver.matrix import Matrix
from envbuild.solver.model import glibc_of
from envbuild.solver.overrides import Override
from envbuild.solver.search import Context
from envbuild.solver.spec import FrameworkSpec, check_requirement, framework_names
from envbuild.solver.supply import from_conda
from envbuild.util.versions import dotted, parse_version, ver

_REPOSITORY = "envbuild-bisect"  # a broken image must never take the cell's own tag


@dataclass(frozen=True)
class BisectStep:
    release: str
    mark: Mark
    detail: str
    run: Run | None = None


def _with_package(context: Context, name: str, release: str) -> Context:
    """In place of whatever the matrix asks of that package."""

    def others(packages: Sequence[str]) -> tuple[str, ...]:
        return tuple(it for it in packages if canonicalize_name(Requirement(PLACEHOLDER.sub("1", it)).name) != name)

    overrides = [
        Override(it.when, {**it.settings, "packages": others(it.settings.get("packages", ()))})
        for it in context.overrides
    ]
    image = replace(context.image, packages=(*others(context.image.packages), f"{name}=={release}"))
    return replace(context, image=image, overrides=tuple(overrides))


class Bisection:
    def __init__(
        self, selection: Selection, subject: str, check: str | None, options: BuildOptions, services: Services
    ) -> None:
        if len(cells := selection.allowed) != 1:
            why = f"{len(cells)} are selected" + (f", such as {cells[0].id}" if cells else "")
            raise InputError("bisect works on one cell", why, "name it with --only")
        self.selection, self.cell, self.check, self.progress = selection, cells[0], check, services.progress
        self.services = services
        self.options = replace(options, repository=_REPOSITORY)
        named = framework_names(selection.project.catalog.recipes).get(subject.lower())
        self._frameworks = {it.framework.name: it.framework for it in self.cell.chosen.builds}
        if named and named.name not in self._frameworks:
            raise InputError(f"{self.cell.id} is not a cell of {named.name}")
        self.subject = (
            named.name if named else self.cell.framework if subject == "framework" else str(canonicalize_name(subject))
        )
        self.steps: list[BisectStep] = []
        self._seed, self._earlier, self._tags = selection.lock, [single(self.cell.request)], set[str]()

    def run(self, good: str, bad: str | None) -> list[str]:
        """Both ends are tried first, since a wrong one would make any answer wrong."""
        releases = self._between(good, bad)
        self.progress.say(f"Bisecting {len(releases)} releases of {self.subject} in {self.cell.id}.")
        try:
            for release, expected in ((releases[0], "good"), (releases[-1], "bad")):
                if (found := self._mark(release)) != expected:
                    state = {"good": "passes", "bad": "fails", "skip": "can't be tried"}[found]
                    hint = f"choose another --{expected}"
                    raise EnvbuildError(f"{self.subject} {release} {state}", self.steps[-1].detail, hint)
            return first_bad(releases, self._mark)
        finally:
            for tag in self._tags:
                self.services.engine().discard(tag)

    def _releases(self) -> list[str]:
        catalog, stack = self.selection.project.catalog, self.cell.chosen
        if self.subject in dict(self.cell.request.axes):
            values = {value for cell in self.selection.cells if (value := cell.axes.get(self.subject))}
            return sorted((value for value in values if re.fullmatch(NUMBER, value)), key=ver)
        if self.subject == "cuda" and stack.cuda.version:
            return [
                dotted(minor) for minor in catalog.cuda_minors if (it := catalog.cuda(minor)).toolkit or it.on_conda
            ]
        if self.subject == "cudnn":
            cudnns = map(catalog.cudnn, catalog.cudnn_releases) if stack.cudnn else ()
            served = [it for it in cudnns if stack.cuda.version[0] in it.wheels or from_conda(*stack[:2], it)]
            return list(dict.fromkeys(map(str, served)))
        if self.subject == "cuda":
            return []
        if self.subject in self._frameworks:
            return list(map(str, sorted({it.version for it in catalog.builds(self.subject) if not it.yanked})))
        try:
            check_requirement(self.subject)
        except ValueError as error:
            raise InputError(str(error)) from None
        http = self.services.http()
        default, *others = Uv(http, self.selection.project.folder).index_urls
        listing = next(filter(None, (list_wheels(http, url, self.subject) for url in (*others, default))), {})
        return [
            str(version)
            for version, wheels in listing.items()
            if any(
                not it.yanked and it.python in (None, stack.python[:2]) and it.glibc <= glibc_of(self.cell)
                for it in wheels
            )
        ]

    def _between(self, good: str, bad: str | None) -> list[str]:
        releases = self._releases()
        first, last = self._place(releases, good), self._place(releases, bad) if bad else len(releases) - 1
        if first >= last:
            raise InputError(f"the good release, {releases[first]}, must be older than the bad one, {releases[last]}")
        return releases[first : last + 1]

    def _place(self, releases: list[str], typed: str) -> int:
        """That release, or else the last of that series."""
        try:
            text = (
                dotted(parse_version(self.subject, typed)[:3]) if self.subject in ("cuda", "cudnn") else typed.strip()
            )
            wanted = Version(text)
        except (ValueError, InvalidVersion) as error:
            raise InputError(str(error)) from None
        exact = [place for place, release in enumerate(releases) if Version(release) == wanted]
        if found := exact or [place for place, release in enumerate(releases) if release.startswith(f"{text}.")]:
            return found[-1]
        why = f"those for this cell run from {releases[0]} to {releases[-1]}" if releases else "no release suits it"
        raise InputError(f"there is no {self.subject} {typed} for {self.cell.id}", why)

    def _selection_with(self, release: str) -> Selection:
        project, subject, axes = self.selection.project, self.subject, dict(self.cell.request.axes)
        context = project.context
        if subject in self._frameworks:
            candidate = Candidate(FrameworkSpec(self._frameworks[subject]).pinned(release))
        elif subject in ("cuda", "cudnn"):
            candidate = Candidate(None, *(ver(release) if subject == axis else () for axis in ("cuda", "cudnn")))
        else:
            candidate = Candidate(cudnn=self.cell.chosen.cudnn.version if self.cell.chosen.cudnn else ())
            if subject in axes:
                axes[subject] = release
            else:
                context = _with_package(context, subject, release)
        rules = frozenset(rule.name for rule in all_rules(project.context.rules))
        context = replace(context, targets=self.cell.serves, ignored=rules)
        request = candidate.applied_to(self.cell)._replace(axes=tuple(axes.items()))
        # Earlier trials stay in the matrix, so that this one shares their layers and their other packages.
        matrix = Matrix(single(request), (), tuple(self._earlier))
        project = replace(project, matrix=matrix, context=context, scratch="bisect")
        self._earlier.append(single(request))
        cell_id = project.solver().solve(request).id
        project = replace(project, suite=replace(project.suite, stands_for={cell_id: [self.cell]}))
        return select(project, [cell_id], lock=self._seed)

    def _mark(self, release: str) -> Mark:
        trial = self._selection_with(release)
        summary = build_matrix(trial, self.options, self.services)
        (result,) = summary.cells
        self._tags.update(filter(None, [result.image, f"{_REPOSITORY}:{result.id}"]))
        if result.reasons:
            step = BisectStep(release, "skip", result.reasons[0].message)
        else:
            self._seed = summary.lock
            step = self._judged(release, summary.attempts[0])
        self.steps.append(step)
        self.progress.say(f"{self.subject} {release}: {step.mark}")
        return step.mark

    def _judged(self, release: str, run: Run) -> BisectStep:
        if run.status == "error":
            raise MachineError(f"{self.subject} {release} couldn't be tried", run.error or "", "run again")
        if run.failures and run.failures[0].name == BUILD:
            return BisectStep(release, "skip", run.failures[0].detail, run)
        if self.check and all(check.name != self.check for check in run.checks):
            raise InputError(
                f"this run has no check {self.check!r}", f"it has {', '.join(it.name for it in run.checks)}"
            )
        if failures := [check for check in run.failures if self.check in (None, check.name)]:
            return BisectStep(release, "bad", f"{failures[0].name}: {failures[0].detail}", run)
        return BisectStep(release, "good", "", run)
