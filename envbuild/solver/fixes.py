"""The smallest changes that turn a rejected `check` into one that passes. Each is solved again before it is offered."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, zip_longest
from typing import Any

from envbuild.catalog import Catalog
from envbuild.catalog.gpus import Gpu, find_gpu
from envbuild.catalog.nvidia import applicable
from envbuild.solver.image import DEFAULT_BASE, ImageSettings
from envbuild.solver.model import Cell, Request, Target
from envbuild.solver.options import AxisCandidates
from envbuild.solver.search import Context, Solver
from envbuild.solver.spec import FrameworkSpec, parse_frameworks
from envbuild.util.versions import AUTO, Ver, dotted, driver_text, parse_version

Change = Mapping[str, Any]
# From the easiest thing to change to the hardest.
_OPTIONS = ("with", "cudnn", "cuda", "python", "framework", "base", "driver")
_TITLES = {
    "cudnn": "cuDNN ",
    "cuda": "CUDA ",
    "python": "Python ",
    "framework": "",
    "base": "the base ",
    "driver": "driver ",
}
MOST_FIXES = 4


@dataclass(frozen=True)
class Query:
    """The options of `envbuild check`."""

    request: Request
    gpu: Gpu | None = None
    driver: Ver | None = None
    packages: tuple[str, ...] = ()
    base: str = DEFAULT_BASE
    forward_compatibility: bool = False

    def changed(self, change: Change) -> Query:
        request = self.request._replace(
            **{axis: parse_version(axis, change[axis]) for axis in ("cuda", "cudnn", "python") if axis in change}  # type: ignore[arg-type]
        )
        if "framework" in change:
            named = [spec.framework for spec in (request.spec, request.spec.partner) if spec]
            request = request._replace(spec=parse_frameworks(change["framework"], named))
        return replace(
            self,
            request=request,
            gpu=find_gpu(change["gpu"]) if "gpu" in change else self.gpu,
            driver=parse_version("driver", change["driver"]) if "driver" in change else self.driver,
            packages=tuple(change.get("with", self.packages)),
            base=change.get("base", self.base),
        )


@dataclass(frozen=True)
class Fix:
    message: str
    change: Change
    cell: Cell = field(compare=False)

    def json(self) -> dict[str, Any]:
        return {"message": self.message, "change": dict(self.change)}


class Checker:
    def __init__(self, catalog: Catalog, context: Context | None = None) -> None:
        self.catalog = catalog
        self.context = replace(context or Context(), for_images=False, overrides=())
        self._options = AxisCandidates(catalog, self.context.pypi_only)
        self._solvers: dict[object, Solver] = {}

    def check(self, query: Query) -> Cell:
        key = (query.gpu, query.driver, query.packages, query.base, query.forward_compatibility)
        if key not in self._solvers:
            target = Target(query.gpu, query.driver, forward_compatibility=query.forward_compatibility)
            targets = (target,) if query.gpu or query.driver else ()
            image = ImageSettings(base=query.base, packages=query.packages)
            context = replace(self.context, targets=targets, image=image)
            self._solvers[key] = Solver(self.catalog, context, self._options)
        return self._solvers[key].solve(query.request)

    def fixes(self, query: Query) -> list[Fix]:
        """All of the same, least, number of changed options."""
        movable = [option for option in _OPTIONS if _loosened(query, [option]) != query]
        if self.passes(_loosened(query, movable)):
            for size in range(1, len(movable) + 1):
                found = [fix for options in combinations(movable, size) if (fix := self._nearest(query, options))]
                if found:
                    return found[:MOST_FIXES]
        return list(self._other_gpu(query))

    def passes(self, query: Query) -> Cell | None:
        cell = self.check(query)
        return None if cell.reasons or any(warning.level == "doubt" for warning in cell.warnings) else cell

    def _nearest(self, query: Query, options: Sequence[str]) -> Fix | None:
        """Settle the options one by one, each on the value nearest to the user's that leaves the rest solvable."""
        if not self.passes(_loosened(query, options)):
            return None
        change: dict[str, Any] = {}
        ordered = sorted(options, key=lambda option: option != "framework")
        for place, option in enumerate(ordered):
            rest = _loosened(query, ordered[place + 1 :])
            # A value that an image can be made of, and that is the framework's own, comes before a nearer one.
            passing = self._passing(rest, change, option, self._values(query, option))
            first = next(passing, None)
            if first is None:
                return None
            change[option] = first[0]
            if option in ("cuda", "cudnn") and not _plain(first[1], option):
                change[option] = next((value for value, cell in passing if _plain(cell, option)), first[0])
        cell = self.passes(query.changed(change))
        return cell and Fix(wording(query, change), change, cell)

    def _passing(self, query: Query, change: Change, option: str, values: Sequence[Any]) -> Iterator[tuple[Any, Cell]]:
        for value in values:
            if cell := self.passes(query.changed({**change, option: value})):
                yield value, cell

    def _values(self, query: Query, option: str) -> Sequence[Any]:
        catalog, request = self.catalog, query.request
        if option == "framework":
            first, second = replace(request.spec, partner=None), request.spec.partner
            if second is None:
                return self._releases(first)
            one_moves = [f"{it} + {second}" for it in self._releases(first)]
            other_moves = [f"{first} + {it}" for it in self._releases(second)]
            by_distance = [it for pair in zip_longest(one_moves, other_moves) for it in pair if it]
            return [*by_distance, f"{first.framework.name} + {second.framework.name}"]
        if option == "with":
            return _package_changes(query.packages)
        if option == "base":
            return [DEFAULT_BASE]
        if option == "driver":
            cudas = [catalog.cuda(minor) for minor in catalog.cuda_minors]
            drivers = {it for cuda in cudas for it in (cuda.driver, catalog.driver_floor(cuda)) if it}
            return [driver_text(it) for it in _by_distance(sorted(drivers), query.driver or ())]
        known: dict[str, Sequence[Ver]] = {
            "cuda": catalog.cuda_minors,
            "cudnn": list({version[:2]: version[:3] for version in catalog.cudnn_releases}.values()),
            "python": catalog.pythons,
        }
        return [dotted(version) for version in _by_distance(known[option], getattr(request, option))]

    def _releases(self, spec: FrameworkSpec) -> list[str]:
        name = spec.framework.name
        releases = sorted({build.version for build in self.catalog.builds(name)})
        place = sum(release < (spec.lowest or releases[-1]) for release in releases)
        return [f"{name}=={it}" for it in sorted(releases, key=lambda it: abs(releases.index(it) - place - 0.1))]

    def _other_gpu(self, query: Query) -> Iterator[Fix]:
        if query.gpu is None:
            return
        for capability in _by_distance(list(self.catalog.capabilities), query.gpu.capability):
            change = {"gpu": f"sm_{capability[0]}{capability[1]}"}
            if cell := self.passes(query.changed(change)):
                yield Fix(
                    f"use a GPU of compute capability {dotted(capability)}: no release serves this one", change, cell
                )
                return


def _plain(cell: Cell, axis: str) -> bool:
    build, cuda, cudnn, _, _ = cell.chosen
    own = cuda.version[:2] == build.cuda if axis == "cuda" else cudnn is None or cudnn.version[:2] == build.cudnn[:2]
    return (own or build.ranges) and not any(warning.axis == axis for warning in cell.warnings)


def _loosened(query: Query, options: Sequence[str]) -> Query:
    request = query.request._replace(**{axis: AUTO for axis in ("cuda", "cudnn", "python") if axis in options})  # type: ignore[arg-type]
    spec, partner = request.spec, request.spec.partner
    if "framework" in options and any(it and (it.versions or it.variant) for it in (spec, partner)):
        partner = partner and FrameworkSpec(partner.framework)
        request = request._replace(spec=FrameworkSpec(spec.framework, partner=partner))
    return replace(
        query,
        request=request,
        driver=None if "driver" in options else query.driver,
        packages=() if "with" in options else query.packages,
        base=DEFAULT_BASE if "base" in options else query.base,
    )


def _by_distance(ascending: Sequence[Ver], typed: Ver) -> list[Ver]:
    place = sum(version < typed for version in ascending) - 0.4
    return [version for _, version in sorted(enumerate(ascending), key=lambda pair: abs(pair[0] - place))]


def _package_changes(packages: Sequence[str]) -> list[list[str]]:
    """One package without its version, then one left out, then none at all."""
    names = {text: found[0].name for text in packages if (found := applicable([text.partition(";")[0]], (3, 12)))}
    unpinned = [[name if it == text else it for it in packages] for text, name in names.items() if name != text]
    return [*unpinned, *([it for it in packages if it != text] for text in packages), []]


def package_fixes(query: Query) -> list[dict[str, Any]]:
    return [{"with": packages} for packages in _package_changes(query.packages)]


def wording(query: Query, change: Change) -> str:
    parts = [f"{_TITLES[option]}{value}" for option, value in change.items() if option != "with"]
    sentence = ["use " + " and ".join(parts).replace("==", " ")] if parts else []
    if "with" in change:
        sentence.append(_package_wording(query.packages, change["with"]))
    return ", and ".join(sentence)


def _package_wording(before: Sequence[str], after: Sequence[str]) -> str:
    dropped = ", ".join(text for text in before if text not in after)
    added = ", ".join(text for text in after if text not in before)
    return f"ask for {added} instead of {dropped}" if added else f"leave out {dropped}"
