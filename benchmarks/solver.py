"""Times the solver on large matrices, and `envbuild check` as a whole process.

python -m benchmarks.solver [--cells 100000 1000000] [--repeats 11]
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Sequence

from benchmarks.support import time_envbuild
from envbuild.catalog import Catalog, frameworks
from envbuild.catalog.gpus import find_gpu
from envbuild.solver.matrix import Axes, Matrix, solve_matrix
from envbuild.solver.model import Target
from envbuild.solver.search import Context, Solver
from envbuild.solver.spec import FrameworkSpec

QUESTIONS = [
    "--framework torch --gpu p3.2xlarge",
    "--framework torch==2.8.0 --cuda 12.8 --gpu GTX-1080 --driver 550",
    "--framework tensorflow==2.21.0 --cuda 11.8 --python 3.8 --gpu K80 --driver 470",
]
CUDA_COUNT = 25
CUDNN_COUNT = 50
PYTHONS = tuple((3, minor) for minor in range(7, 15))
CELLS_PER_RELEASE = CUDA_COUNT * CUDNN_COUNT * len(PYTHONS)


def axes_of(catalog: Catalog, cell_count: int) -> Axes:
    """Return axes that give about so many cells. They hold real releases, so that no two cells are the same."""
    releases = []
    for framework in frameworks().values():
        if framework.uses_cudnn:
            versions = sorted({build.version for build in catalog.builds(framework.name)})
            releases += [FrameworkSpec(framework).pinned(version) for version in versions]
    cudas = [minor for minor in catalog.cuda_minors if minor >= (10, 0)][-CUDA_COUNT:]
    cudnns = sorted({version[:3] for version in catalog.cudnn_releases})[-CUDNN_COUNT:]
    release_count = max(1, cell_count // (len(cudas) * len(cudnns) * len(PYTHONS)))
    evenly_spaced = [releases[place * len(releases) // release_count] for place in range(release_count)]
    return Axes(tuple(evenly_spaced), tuple(cudas), tuple(cudnns), PYTHONS)


def time_solving(cell_count: int, targets: tuple[Target, ...]) -> None:
    """Solve a matrix with a catalog that has not been read yet, and print the time."""
    axes = axes_of(Catalog(), cell_count)
    started = time.perf_counter()
    cells = solve_matrix(Solver(Catalog(), Context(targets)), Matrix(axes))
    seconds = time.perf_counter() - started
    allowed = sum(not cell.reasons for cell in cells)
    print(f"{axes.size:9,} cells, {len(targets)} targets: {seconds:6.2f} s ({allowed:,} allowed)", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    """Print the time of each question, and of each matrix with no targets and with two."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes_help = f"the matrices' sizes, in steps of {CELLS_PER_RELEASE}"
    parser.add_argument("--cells", type=int, nargs="+", default=[100_000, 1_000_000], help=sizes_help)
    parser.add_argument("--repeats", type=int, default=11, help="how often each question is asked")
    options = parser.parse_args(arguments)
    for question in QUESTIONS:
        seconds = time_envbuild(["check", *question.split()], options.repeats).seconds
        print(f"check {question}: {seconds:.3f} s (median of {options.repeats})", flush=True)
    two_targets = (Target(find_gpu("A100"), (550,)), Target(find_gpu("T4"), (535,)))
    for targets, cell_count in itertools.product([(), two_targets], options.cells):
        time_solving(cell_count, targets)


if __name__ == "__main__":
    main()
