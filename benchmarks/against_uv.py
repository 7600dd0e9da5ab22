"""Holds the solver's verdicts against uv, on sampled cells that PyPI can serve. Exits 1 on any disagreement.

python -m benchmarks.against_uv [--cells 300] [--seed 0]

An allowed cell must resolve, to the framework, CUDA and cuDNN that it names. A cell that is rejected for its Python
must not resolve even with the framework alone. uv reads the index's metadata and none of the catalog.
"""

from __future__ import annotations

import argparse
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.version import Version

from envbuild.catalog import Catalog, frameworks
from envbuild.catalog.nvidia import component_of
from envbuild.lock.conflicts import RejectedError
from envbuild.lock.downloads.cache import Store
from envbuild.lock.wheels import WheelResolver
from envbuild.net.http import Http
from envbuild.net.uv import Question, UnsatisfiableError, Uv
from envbuild.solver.model import Cell, Request, glibc_of
from envbuild.solver.search import Context, Solver
from envbuild.solver.spec import FrameworkSpec
from envbuild.util.versions import AUTO, starts_with

LATE_PATCH = 99  # images get the newest release of their Python


def sample(catalog: Catalog, count: int, seed: int) -> list[Cell]:
    """As many cells of each framework, each either allowed or rejected for its Python alone."""
    generator, solver = random.Random(seed), Solver(catalog, Context(pypi_only=True))
    cudas = [minor for minor in catalog.cuda_minors if minor >= (11, 7)]
    cudnns = sorted({version[:2] for version, wheels in catalog.cudnn_releases.items() if wheels})
    cells: dict[str, Cell] = {}
    for number, framework in enumerate(frameworks().values(), 1):
        while len(cells) < count * number // len(frameworks()):
            spec = FrameworkSpec(framework).pinned(generator.choice(catalog.builds(framework.name)).version)
            cuda, cudnn = (generator.choice([AUTO, generator.choice(axis)]) for axis in (cudas, cudnns))
            cell = solver.solve(Request(spec, cuda, cudnn, (3, generator.randint(8, 14))))
            if {reason.rule for reason in cell.reasons} <= {"framework-python"}:
                cells[cell.id] = cell
    return list(cells.values())


def disagreement(cell: Cell, resolver: WheelResolver) -> str | None:
    assert cell.stack
    build, cuda, cudnn, python, _ = cell.stack
    if cell.reasons:
        try:
            resolver.uv.resolve(Question(build.requirements, (*python, LATE_PATCH), (2, 36)))
        except UnsatisfiableError:
            return None
        return "rejected for its Python, yet it resolves"
    try:
        files = resolver.resolve(cell.stack, (*python, LATE_PATCH), glibc_of(cell), {}).files
    except RejectedError as error:
        return f"allowed, yet {error}"
    has = {component_of(file.name): Version(file.version).release for file in files}
    named = {"cuda-runtime": cuda.version[:2], **({"cudnn": cudnn.version} if cudnn else {})}
    wrong = [name for name, version in named.items() if not starts_with(has.get(name, ()), version)]
    return f"resolves to another {wrong[0]}" if wrong else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    catalog, http = Catalog(), Http()
    resolver = WheelResolver(catalog, Uv(http, Path.cwd()), Store(http), Context())
    cells, misses = sample(catalog, options.cells, options.seed), 0
    with ThreadPoolExecutor(4) as pool:
        for cell, said in zip(cells, pool.map(lambda cell: disagreement(cell, resolver), cells), strict=True):
            if said:
                misses += 1
                print(f"{cell.id}: {said}", flush=True)
    counts = Counter(bool(cell.reasons) for cell in cells)
    print(f"{counts[False]} allowed, {counts[True]} rejected for their Python; {misses} disagreements")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
