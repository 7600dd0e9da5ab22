"""A whole matrix: the product of its axes, less its excludes, plus its includes."""

from __future__ import annotations

import gc
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from envbuild.solver.model import Cell, Request
from envbuild.solver.search import Solver
from envbuild.solver.selector import Selector
from envbuild.solver.spec import FrameworkSpec
from envbuild.util.versions import AUTO, Ver, dotted, ver

Choice = Mapping[str, str | None]


@dataclass(frozen=True)
class Axes:
    framework: tuple[FrameworkSpec, ...]
    cuda: tuple[Ver, ...] = (AUTO,)
    cudnn: tuple[Ver, ...] = (AUTO,)
    python: tuple[Ver, ...] = (AUTO,)
    extra: tuple[tuple[str, tuple[str, ...]], ...] = ()  # sorted by name

    @property
    def size(self) -> int:
        axes = self.framework, self.cuda, self.cudnn, self.python, *(values for _, values in self.extra)
        return math.prod(map(len, axes))

    def requests(self) -> Iterator[Request]:
        extras = list(itertools.product(*([(name, value) for value in values] for name, values in self.extra)))
        for spec in self.framework:
            cudas = self.cuda if spec.framework.uses_cuda else (AUTO,)
            cudnns = self.cudnn if spec.framework.uses_cudnn else (AUTO,)
            yield from map(Request._make, itertools.product([spec], cudas, cudnns, self.python, extras))


@dataclass(frozen=True)
class Matrix:
    axes: Axes
    excludes: tuple[Selector, ...] = ()
    includes: tuple[Axes, ...] = ()


def choice_of(cell: Cell) -> Choice:
    """What the solver chose, for a lock to hold it to."""
    build, cuda, cudnn, python, image = cell.chosen
    versions = {"cuda": cuda.version, "cudnn": cudnn and cudnn.version, "python": python}
    releases = {"version": build.release, **({"partner": image.partner.release} if image.partner else {})}
    return {**releases, **{axis: dotted(it) if it else None for axis, it in versions.items()}}


def solve_matrix(solver: Solver, matrix: Matrix, choices: Mapping[str, Choice] | None = None) -> list[Cell]:
    """`choices` are earlier ones, by request. Each stands for as long as the rules allow it."""

    def solve(request: Request) -> Cell:
        if choices and (choice := choices.get(request.key)):
            cuda, cudnn, python = (ver(text) if (text := choice[it]) else AUTO for it in ("cuda", "cudnn", "python"))
            spec = request.spec.pinned(choice["version"] or "", choice.get("partner"))
            cell = solver.solve(Request(spec, cuda, cudnn, python, request.axes))
            if not cell.reasons:
                return cell._replace(request=request)
        return solver.solve(request)

    # The collector would walk the growing list again and again, and no cell is part of a cycle.
    collecting = gc.isenabled()
    gc.disable()
    try:
        cells = list(map(solve, matrix.axes.requests()))
        for exclude in matrix.excludes:
            cells = [cell for cell in cells if not exclude.takes_cell(cell)]
        cells += [solve(request) for include in matrix.includes for request in include.requests()]
        return _distinct(cells)
    finally:
        if collecting:
            gc.enable()


def _distinct(cells: list[Cell]) -> list[Cell]:
    """Two requests can come to one id. An allowed cell then wins over a rejected one."""
    by_id: dict[str, Cell] = {}
    for cell in cells:
        first = by_id.setdefault(name := cell.id, cell)
        if first.reasons and not cell.reasons:
            by_id[name] = cell
    return list(by_id.values())
