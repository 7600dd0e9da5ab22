"""The newest published image that a machine can run. Tags narrow the field, and only certificates decide."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from envbuild.catalog import Catalog, frameworks
from envbuild.catalog.platform import AMD64
from envbuild.errors import EnvbuildError, InputError, first_few
from envbuild.release.certificate import RefusedError
from envbuild.release.repository import Published, Repository
from envbuild.release.tags import ParsedTag
from envbuild.results.cell import CellResult, Level, selects
from envbuild.solver.machine import bare_cell
from envbuild.solver.model import Reason, Request, Target
from envbuild.solver.search import Context, Solver
from envbuild.solver.selector import MACHINE_AXES, Selector
from envbuild.solver.spec import parse_framework
from envbuild.util.versions import AUTO, dotted, ver


class Machine:
    def __init__(self, target: Target | None) -> None:
        self.target = target

    @functools.cached_property
    def _solvers(self) -> list[Solver]:
        """A tag doesn't say whether its matrix kept to PyPI's builds."""
        catalog, targets = Catalog(), (self.target,) if self.target else ()
        return [Solver(catalog, Context(targets, pypi_only=only, for_images=False)) for only in (False, True)]

    def objections(self, listed: ParsedTag) -> list[Reason]:
        if self.target and self.target.gpu and self.target.gpu.arm:
            message = f"it is for {AMD64.title}, and the {self.target.gpu.name} is in an Arm host"
            return [Reason("gpu-host", "gpu", message, self.target.gpu.source)]
        if self.target is None or listed.cuda is None:
            return []
        if listed.framework not in frameworks():  # a recipe's, whose certificate lists its architectures
            cudnn = ver(listed.cudnn) if listed.cudnn else None
            reasons = bare_cell(self._solvers[0].catalog, self.target, ver(listed.cuda), cudnn).reasons
            return [reason for reason in reasons if reason.axis in MACHINE_AXES]
        spec = _spec(f"{listed.framework}=={listed.version}" + (f"+cu{listed.variant}" if listed.variant else ""))
        request = Request(spec, ver(listed.cuda), ver(listed.cudnn) if listed.cudnn else AUTO, ver(listed.python))
        usual = [reason for reason in self._solvers[0].solve(request).reasons if reason.axis in MACHINE_AXES]
        return usual if usual and self._solvers[1].solve(request).reasons else []

    def lacks_kernels(self, row: CellResult) -> str | None:
        """By what was true of the very build when it was published."""
        if self.target and (gpu := self.target.gpu):
            known = {*row.architectures, *(run.capability for run in row.passes("certified"))}
            predates = all(gpu.capability > ver(capability) for capability in row.architectures)
            if dotted(gpu.capability) not in known and not predates:  # of a newer GPU, today's solver knows more
                return f"its certificate doesn't list compute capability {dotted(gpu.capability)}"
        return None


_spec = functools.cache(parse_framework)


@dataclass
class ImageSearch:
    repository: Repository
    level: Level
    wanted: Selector
    machine: Machine
    only: Sequence[str] = ()
    refused: dict[str, RefusedError] = field(default_factory=dict)  # by tag
    _unfit: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def matching(self) -> list[ParsedTag]:
        return [listed for listed in self.repository.listing(self.level) if self._is_wanted(listed)]

    def _is_wanted(self, listed: ParsedTag) -> bool:
        version, cuda, cudnn, python = listed.order
        stack = version, cuda if listed.cuda else (), cudnn if listed.cudnn else None, python
        return selects(self.only, listed.id, listed.framework) and self.wanted.takes_built(listed.framework, *stack)

    def _runnable(self) -> Iterator[ParsedTag]:
        for listed in self.matching:
            if objections := self.machine.objections(listed):
                self._unfit[listed.id] = objections[0].message
            else:
                yield listed

    def fitting(self) -> Iterator[Published]:
        """Newest first."""
        for published in self.repository.valid(self._runnable(), self.level, self.refused):
            if why := self.machine.lacks_kernels(published.row):
                self._unfit[published.row.id] = why
            else:
                yield published

    def best(self) -> Published:
        if len(names := sorted({listed.framework for listed in self.matching})) > 1:
            raise InputError(
                f"{self.repository.name} has images of {', '.join(names)}", hint="pick one with --framework"
            )
        if published := next(self.fitting(), None):
            return published
        raise self.nothing_fits()

    def nothing_fits(self) -> EnvbuildError:
        name, level = self.repository.name, self.level
        if self.matching:
            lines = [*(f"{tag}: {error}" for tag, error in self.refused.items()), *map(": ".join, self._unfit.items())]
            what = f"no {level} image in {name} " + (f"fits {self.machine.target}" if self._unfit else "can be trusted")
            return EnvbuildError(what, first_few(lines, 4), "the newest are named first; --list shows all")
        listing = self.repository.listing(level)
        if listing:
            near = [it for it in listing if self.wanted.takes_name(it.framework)] or listing
            why = "the nearest are:\n" + first_few(list(dict.fromkeys(listed.id for listed in near)), 4)
            return EnvbuildError(f"no {level} image in {name} matches", why, "--list shows all")
        other: Level = "verified" if level == "certified" else "certified"
        hint = f"it has {other} ones: --level {other}" if self.repository.listing(other) else "check its name"
        return EnvbuildError(f"{name} has no {level} image", hint=hint)
