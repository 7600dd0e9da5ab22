"""The answer to `envbuild check`: the solver's verdict, held against the resolver where extra packages are named."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

from envbuild.errors import MachineError
from envbuild.pipeline.services import Services
from envbuild.solver.fixes import MOST_FIXES, Checker, Fix, Query, package_fixes, wording
from envbuild.solver.install import Install, install_for
from envbuild.solver.model import Cell, Reason, glibc_of
from envbuild.solver.supply import from_conda
from envbuild.util.versions import dotted, driver_text

if TYPE_CHECKING:
    from envbuild.lock.wheels import WheelResolver

MOST_RESOLUTIONS = 4  # of neighbouring releases; each takes a second or more


@dataclass(frozen=True)
class CheckAnswer:
    cell: Cell
    fixes: Sequence[Fix] = ()
    install: Install | None = None
    driver: str | None = None  # the oldest that runs its CUDA

    @property
    def verdict(self) -> Literal["ok", "rejected", "unknown"]:
        return "rejected" if self.cell.reasons else "unknown" if self.cell.support == "unknown" else "ok"

    def json(self) -> dict[str, Any]:
        cell = self.cell.json()
        return {
            "verdict": self.verdict,
            "cell": {**cell, "status": "rejected" if self.cell.reasons else "planned"},
            "reasons": cell["reasons"],
            "warnings": cell["warnings"],
            "fixes": [fix.json() for fix in self.fixes],
            "driver_floor": self.driver,
            "install": self.install.commands if self.install else [],
            "notes": self.install.notes if self.install else [],
        }


class CombinationChecker:
    def __init__(self, checker: Checker, folder: Path, services: Services) -> None:
        self._services = services
        self.checker, self.folder = checker, folder
        self._conflicts: dict[object, Reason | None] = {}
        self._unreachable: set[str | None] = set()

    def answer(self, query: Query) -> CheckAnswer:
        cell = self.checker.check(query)
        if cell.reasons:
            return CheckAnswer(cell, self._fixes_of_rules(query))
        try:
            cell = self._installable(query, cell)
        except MachineError as error:
            message = f"the extra packages couldn't be resolved: {error.what}: {' '.join(error.why.split())[:200]}"
            warning = Reason("resolution", "package", message, "uv", "unknown")
            cell = cell._replace(warnings=(*cell.warnings, warning))
        if cell.reasons:
            return CheckAnswer(cell, self._working(query, self._fixes_of_packages(query)))
        install = install_for(self.checker.catalog, cell)
        if query.request.cudnn and cell.cudnn is None:
            install.notes.append(f"--cudnn has no effect, as {cell.framework} doesn't need cuDNN.")
        floor = self.checker.catalog.driver_floor(cell.chosen.cuda) if cell.cuda else None
        return CheckAnswer(cell, (), install, driver_text(floor) if floor else None)

    @functools.cached_property
    def _resolver(self) -> WheelResolver:
        from envbuild.lock.wheels import WheelResolver
        from envbuild.net.uv import Uv

        store = self._services.store()
        return WheelResolver(self.checker.catalog, Uv(store.http, self.folder), store, self.checker.context)

    def _conflict(self, cell: Cell) -> Reason | None:
        stack = cell.chosen
        if not stack.image.packages or stack.image.conda:  # what conda supplies is known only once it is locked
            return None
        from envbuild.lock.conflicts import RejectedError

        key = cell.id, stack.build, stack.image.packages, stack.image.glibc
        if key not in self._conflicts:
            try:
                unpublished = any(warning.rule in ("cuda-wheels", "cudnn-wheels") for warning in cell.warnings)
                if unpublished or from_conda(*stack[:3]):
                    self._resolver.resolve_without_cuda(stack, glibc_of(cell))
                else:
                    self._resolver.resolve(stack, stack.python, glibc_of(cell), {})
                self._conflicts[key] = None
            except RejectedError as error:
                self._conflicts[key] = error.reason
        return self._conflicts[key]

    def _installable(self, query: Query, cell: Cell) -> Cell:
        """The packages have a say in the axes that the user left open."""
        conflict = self._conflict(cell)
        if conflict is None:
            return cell
        for change in self._neighbours(query, cell, within=True):
            if (other := self.checker.passes(query.changed(change))) and self._resolves(other):
                return other
        return cell.rejected(conflict)

    def _neighbours(self, query: Query, cell: Cell, within: bool) -> Iterator[dict[str, str]]:
        """Other releases and Pythons, nearest first: those that the query allows, or those that it rules out."""
        request, build = query.request, cell.chosen.build
        releases = list(dict.fromkeys(it.version for it in self.checker.catalog.builds(cell.framework)))
        here = sum(release > build.version for release in releases)
        nearest = sorted(releases, key=lambda release: abs(releases.index(release) - here))
        hinted = None
        with contextlib.suppress(MachineError):
            versions = request.spec.versions if within else ""
            hinted = self._resolver.newest_release_with(cell.chosen, glibc_of(cell), versions)
        for release in [*(it for it in releases if it == hinted), *nearest[:MOST_RESOLUTIONS]]:
            if request.spec.versions.contains(release) == within and release != build.version:
                yield {"framework": str(request.spec.pinned(release))}
        if within == (len(request.python) < 2):
            for python in sorted(build.pythons, key=lambda it: abs(it[1] - cell.chosen.python[1])):
                yield {"python": dotted(python)}
        if within == (len(request.cuda) < 2):
            for other in self.checker.catalog.builds(cell.framework):
                if other.version == build.version and other.cuda[:1] != build.cuda[:1]:
                    yield {"cuda": dotted(other.default_cuda or other.cuda)}

    def _fixes_of_packages(self, query: Query) -> Iterator[dict[str, Any]]:
        yield from self._neighbours(query, self.checker.check(query), within=False)
        yield from package_fixes(query)

    def _working(self, query: Query, changes: Iterator[dict[str, Any]]) -> list[Fix]:
        """The first change to each option that passes both the rules and the resolver."""
        fixes: dict[tuple[str, ...], Fix] = {}
        for change in changes:
            cell = None if tuple(change) in fixes else self.checker.passes(query.changed(change))
            if cell and self._resolves(cell):
                fixes[tuple(change)] = Fix(wording(query, change), change, cell)
        return list(fixes.values())[:MOST_FIXES]

    def _resolves(self, cell: Cell) -> bool:
        """What can't be checked is not offered, and an index that doesn't answer is asked once."""
        index = cell.chosen.build.index
        host = urlsplit(index.url).netloc if index else None
        try:
            return not (cell.chosen.image.packages and host in self._unreachable) and not self._conflict(cell)
        except MachineError:
            self._unreachable.add(host)
            return False

    def _fixes_of_rules(self, query: Query) -> list[Fix]:
        fixes = self.checker.fixes(query)
        if not query.packages:
            return fixes
        if working := self._working(query, (dict(fix.change) for fix in fixes)):
            return working
        if self.checker.passes(bare := replace(query, packages=())):
            return self._working(query, iter(package_fixes(query)))
        return self._working(query, ({**fix.change, "with": []} for fix in self.checker.fixes(bare)))
