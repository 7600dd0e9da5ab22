"""A release to try, the cells that it makes of the matrix's, and the edit that would adopt it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet

from envbuild.catalog import Catalog
from envbuild.config.project import Project
from envbuild.solver.matrix import Axes, solve_matrix
from envbuild.solver.model import Cell, Request
from envbuild.solver.spec import FrameworkSpec
from envbuild.util.versions import AUTO, Ver, dotted


@dataclass(frozen=True)
class Candidate:
    """Several axes may change at once, as when a new CUDA needs a new framework."""

    spec: FrameworkSpec | None = None
    cuda: Ver = AUTO
    cudnn: Ver = AUTO

    def __str__(self) -> str:
        parts = [self.spec and str(self.spec), self.cuda and f"CUDA {dotted(self.cuda)}"]
        parts.append(self.cudnn and f"cuDNN {dotted(self.cudnn)}")
        return " with ".join(part for part in parts if isinstance(part, str))

    def concerns(self, cell: Cell) -> bool:
        framework = cell.request.spec.framework
        if self.spec:
            return any(build.framework.name == self.spec.framework.name for build in cell.chosen.builds)
        return framework.uses_cuda if self.cuda else framework.uses_cudnn

    def applied_to(self, cell: Cell) -> Request:
        """The other axes stay, but for a CUDA or cuDNN that the matrix leaves to follow the framework."""
        asked, stack, spec = cell.request, cell.chosen, cell.pinned.spec
        if self.spec:
            is_first = self.spec.framework.name == cell.framework
            spec = replace(self.spec, partner=spec.partner) if is_first else replace(spec, partner=self.spec)
        cuda = self.cuda or (asked.cuda if self.spec else stack.cuda.version)
        return Request(spec, cuda, self.cudnn or asked.cudnn, stack.python, asked.axes)

    def unchanged_axes(self, cell: Cell) -> list[str]:
        """Those on which a baseline must agree with the cell that this is applied to."""
        follows = bool(self.spec or self.cuda)
        kept = {
            "version": not self.spec,
            "cuda": not self.cuda and not (self.spec and len(cell.request.cuda) < 2),
            "cudnn": not self.cudnn and not (follows and len(cell.request.cudnn) < 2),
        }
        return ["framework", "python", *(axis for axis, stays in kept.items() if stays)]


def single(request: Request) -> Axes:
    extra = tuple((name, (value,)) for name, value in request.axes)
    return Axes((request.spec,), (request.cuda,), (request.cudnn,), (request.python,), extra)


def newer_releases(catalog: Catalog, cells: Sequence[Cell]) -> Iterator[Candidate]:
    """Of each framework, the newest release that fits each cell; of CUDA and cuDNN, the newest of each major."""
    stacks = [cell.chosen for cell in cells if cell.cuda]
    builds = [build for cell in cells for build in cell.chosen.builds]
    for name in dict.fromkeys(build.framework.name for build in builds):
        newest = next(build for build in catalog.builds(name) if not build.yanked)
        present = max(build.version for build in builds if build.framework.name == name)
        if present < newest.version:
            yield Candidate(FrameworkSpec(newest.framework, SpecifierSet(f">{present}")))
    cudas = [minor for minor in catalog.cuda_minors if catalog.cuda(minor).toolkit]
    for version in _newest_of_each_major(cudas, [stack.cuda.version[:2] for stack in stacks]):
        yield Candidate(cuda=version)
    found: set[Ver] = set()
    for major in {stack.cuda.version[0] for stack in stacks}:
        cudnns = [version[:3] for version, wheels in catalog.cudnn_releases.items() if major in wheels]
        used = [it.cudnn.version[:3] for it in stacks if it.cudnn and it.cuda.version[0] == major]
        found.update(_newest_of_each_major(cudnns, used))
    yield from (Candidate(cudnn=version) for version in sorted(found))


def _newest_of_each_major(releases: Sequence[Ver], present: Sequence[Ver]) -> list[Ver]:
    majors = {version[0] for version in present}
    newest = {version[0]: version for version in sorted(releases)}
    return [
        version
        for major, version in newest.items()
        if (major in majors or (majors and major > max(majors)))
        and all(it < version for it in present if it[0] == major)
    ]


def adoption(project: Project, candidate: Candidate, passed: Sequence[Cell], present: Sequence[Cell]) -> str:
    """A diff that adds the cells that passed. It widens an axis only where that brings in no untried cell."""
    axes = project.matrix.axes
    newest = max(passed, key=lambda cell: [build.version for build in cell.chosen.builds])
    spec = candidate.spec and newest.pinned.spec
    additions = {"framework": spec, "cuda": candidate.cuda, "cudnn": candidate.cudnn}
    wider = replace(axes, **{axis: (*getattr(axes, axis), it) for axis, it in additions.items() if it})  # type: ignore[arg-type]
    solved = solve_matrix(project.solver(), replace(project.matrix, axes=wider))
    before = solve_matrix(project.solver(), project.matrix)
    gained = {cell.id for cell in solved if not cell.reasons} - {cell.id for cell in (*present, *before)}
    if gained == {cell.id for cell in passed}:
        changed = [axis for axis, addition in additions.items() if addition]
        edits = (
            f"{sign}{axis} = {_listed(getattr(it, axis))}"
            for axis in changed
            for sign, it in (("-", axes), ("+", wider))
        )
        return "\n".join([" [matrix]", *edits])
    lines = []
    for cell in passed:
        named = {"framework": str(cell.pinned.spec)}
        named |= {axis: value for axis in ("cuda", "cudnn", "python") if (value := getattr(cell, axis))}
        named |= {f"axes.{name}": value for name, value in cell.request.axes}
        lines += ["+[[include]]", *(f'+{key} = "{value}"' for key, value in named.items())]
    return "\n".join(lines)


def _listed(values: Sequence[FrameworkSpec | Ver]) -> str:
    return json.dumps([dotted(value) or "auto" if isinstance(value, tuple) else str(value) for value in values])
