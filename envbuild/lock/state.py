"""How a lock stands to the cells of a matrix: current, stale or rejecting."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from envbuild.config.project import Project
from envbuild.config.values import BOOTSTRAP
from envbuild.files import fingerprint
from envbuild.lock.file import Lock
from envbuild.solver.image import Image
from envbuild.solver.model import Cell, Reason, glibc_of
from envbuild.solver.supply import needs_nvcc
from envbuild.versions import ver


def needs_digest(base: str) -> bool:
    return not base.startswith(BOOTSTRAP)


def uses_apt(image: Image) -> bool:
    """Whether building the base takes packages that the lock doesn't name."""
    return bool(image.base.startswith(BOOTSTRAP) or image.compilers or image.apt)


def cell_inputs(cell: Cell, project: Project) -> str:
    """What the user asked for, and none of the catalog's pins: a newer envbuild must not make a lock stale."""
    build, _, _, _, image = cell.chosen
    lifted = "numpy-abi" in project.context.ignored
    libraries = [it.libraries for it in cell.chosen.builds if it.limits]
    more = [sorted(image.conda), sorted(image.conda_omit), image.devel, image.gcc, needs_nvcc(cell.chosen), libraries]
    asked = cell.id, build.index and build.index.name, sorted(image.packages), lifted
    return fingerprint(*asked, *(more if any(more) else ()))[:16]


def is_current(lock: Lock, cell: Cell, project: Project) -> bool:
    locked = lock.cells.get(cell.id)
    if locked is None or locked.inputs != cell_inputs(cell, project):
        return False
    # Files chosen for an older glibc still do. A rejection, though, may not hold under a newer one.
    return ver(locked.glibc) == glibc_of(cell) if locked.rejected else ver(locked.glibc) <= glibc_of(cell)


def staleness(lock: Lock, cells: Sequence[Cell], selected: Collection[str], project: Project) -> list[str]:
    """Why the lock would have to change, a line for each cause."""
    allowed = {cell.id: cell for cell in cells if not cell.reasons}
    causes = [f"{name} is no longer in the matrix" for name in lock.cells if name not in allowed]
    for name, cell in allowed.items():
        base = cell.chosen.image.base
        if name not in selected:
            continue
        if not is_current(lock, cell, project):
            causes.append(
                f"{name} has other packages or another base" if name in lock.cells else f"{name} is not locked"
            )
        elif cell.request.key not in lock.choices:
            causes.append(f"{name} is asked for in other words than when it was locked")
        if needs_digest(base) and base not in lock.bases:
            causes.append(f"the base {base} is not locked")
    return list(dict.fromkeys(causes))


def with_rejections(lock: Lock, cells: Sequence[Cell], project: Project) -> list[Cell]:
    """The cells, with those that the resolver refused marked as rejected."""

    def judged(cell: Cell) -> Cell:
        locked = None if cell.reasons else lock.cells.get(cell.id)
        if locked and locked.rejected and is_current(lock, cell, project):
            return cell.rejected(*(Reason(it.rule, it.axis, it.message, it.source) for it in locked.rejected))
        return cell

    return list(map(judged, cells)) if lock.cells else list(cells)


def changes(old: Lock, new: Lock) -> list[str]:
    """What has moved, a line for each. A first lock has moved nothing."""
    lines = [f"dropped {name}" for name in old.cells if name not in new.cells]
    lines += [f"added {name}" for name in new.cells if old.cells and name not in old.cells]
    for name in sorted(old.cells.keys() & new.cells.keys()):
        before, after = ({file.name: file.version for file in lock.files_of(name)} for lock in (old, new))
        for package in sorted(before.keys() | after.keys()):
            if before.get(package) != after.get(package):
                lines.append(f"{package}: {before.get(package, 'none')} -> {after.get(package, 'none')}")
    for base in sorted(old.bases.keys() & new.bases.keys()):
        if old.bases[base] != new.bases[base]:
            lines.append(f"{base}: {old.bases[base].digest[:19]} -> {new.bases[base].digest[:19]}")
    fresh = [base for base, time in sorted(new.refreshed.items()) if old.refreshed.get(base) != time]
    lines += [f"{base}: its system packages will be installed afresh" for base in fresh]
    return list(dict.fromkeys(lines))
