"""What a machine can still run, whatever the framework: its last driver, CUDA and cuDNN."""

from __future__ import annotations

from dataclasses import dataclass

from envbuild.catalog import Catalog
from envbuild.catalog.model import unread_recipe
from envbuild.solver.model import Cell, Request, Target
from envbuild.solver.search import Context, Solver
from envbuild.solver.spec import FrameworkSpec
from envbuild.util.versions import AUTO, Ver


@dataclass(frozen=True)
class Limits:
    driver: int | None  # the last branch, if the GPU has been dropped
    cuda: str | None
    cudnn: str | None


def bare_cell(catalog: Catalog, target: Target, cuda: Ver = AUTO, cudnn: Ver | None = AUTO) -> Cell:
    """CUDA and cuDNN alone, as the rules judge them on that machine. None is for no cuDNN."""
    framework = unread_recipe("any", cudnn is not None)
    catalog = Catalog(learned=catalog.learned, recipes=[framework])
    where_from = frozenset({"cuda-wheels", "cudnn-wheels"})
    solver = Solver(catalog, Context((target,), ignored=where_from, for_images=False))
    return solver.solve(Request(FrameworkSpec(framework), cuda, cudnn or AUTO))


def limits_of(catalog: Catalog, target: Target) -> Limits:
    last = catalog.last_driver(target.gpu.capability) if target.gpu else None
    machine = Target(target.gpu, target.driver or (last and (last,)) or None, None, target.forward_compatibility)
    for cudnn in (AUTO, None):
        for minor in reversed(catalog.cuda_minors):
            cell = bare_cell(catalog, machine, minor, cudnn)
            if not cell.reasons and cell.support != "unknown":
                return Limits(last, cell.cuda, cell.cudnn)
    return Limits(last, None, None)
