"""Brings a project's lock file up to date, and leaves it as it was if that fails."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.utils import canonicalize_name

from envbuild.config.project import Project
from envbuild.errors import EnvbuildError, InputError, MachineError, did_you_mean, first_few
from envbuild.lock.earlier import EarlierPins
from envbuild.lock.file import Lock, read_lock, write_lock
from envbuild.lock.state import is_current, is_rejected, staleness, unlocked
from envbuild.solver.model import Cell

# Takes the lock to start from and the ids of the rejected cells to try again.
Resolve = Callable[[Lock, Collection[str]], "Resolution"]


@dataclass(frozen=True, kw_only=True)
class LockPolicy:
    """What may happen to the lock."""

    frozen: bool = False  # fail rather than change it
    offline: bool = False
    update: Collection[str] = ()  # what may move although it is current: packages, "python" or "base"
    afresh: bool = False  # every pin of the selected cells may move
    save: bool = True
    whole: bool = False  # raise if the machine keeps any cell from being locked

    @property
    def is_update(self) -> bool:
        """Whether the user has asked for newer releases."""
        return self.afresh or bool(self.update)


@dataclass(frozen=True)
class Resolution:
    """What the resolver made of the cells that it was asked about."""

    lock: Lock
    faults: Mapping[str, MachineError]  # by the id of each cell that the machine kept from being locked
    rejections: Mapping[str, str]  # by the id of each cell that the resolver refused, why


@dataclass(frozen=True)
class LockResult:
    """A lock that is current for every selected cell but those in `faults`."""

    lock: Lock
    faults: Mapping[str, MachineError] = field(default_factory=dict)
    changed: bool = False  # whether its file was written with other content


def update_lock(
    project: Project, solved: Sequence[Cell], cells: Sequence[Cell], lock: Lock, policy: LockPolicy, resolve: Resolve
) -> LockResult:
    """Lock `cells`, which are the selected and allowed ones among the matrix's `solved` cells.

    The file stays as it was if none of them is left to build.
    """
    causes = staleness(lock, solved, {cell.id for cell in cells}, project)
    if causes and policy.frozen:
        raise EnvbuildError(_stale_words(project), first_few(causes, 8), "envbuild lock")
    # An index may have gained what a refused cell lacked, so a refusal is never taken for final.
    refused = [cell for cell in cells if is_rejected(lock, cell, project)]
    has_work = causes or policy.is_update or (refused and not policy.offline)
    if policy.frozen or not has_work:
        return LockResult(lock)
    _check_names(lock, policy.update)
    earlier = EarlierPins(project)
    if policy.afresh:
        earlier.forget()
    resolution = _resolved(project, cells, refused, lock, earlier, policy, resolve)
    if policy.whole or policy.is_update:
        require_locked(resolution.faults)
    saved = lock if project.scratch else read_lock(project.lock_path)
    for cell in cells:
        if cell.id in resolution.rejections and _has_pins(saved, cell, project):
            what = f"{cell.id} can't be updated, so the lock stays as it was"
            raise EnvbuildError(what, resolution.rejections[cell.id])
    buildable = [
        cell for cell in cells if cell.id not in resolution.faults and _has_pins(resolution.lock, cell, project)
    ]
    if not policy.save or (project.lock_path.exists() and not buildable):
        return LockResult(resolution.lock, resolution.faults)
    if not policy.afresh:
        earlier.keep_displaced(saved, resolution.lock)
    if policy.update:
        earlier.forget(set(map(canonicalize_name, policy.update)))
    changed = _write(project, resolution.lock)
    earlier.save()
    return LockResult(read_lock(project.lock_path), resolution.faults, changed)


def require_locked(faults: Mapping[str, MachineError]) -> None:
    """Raise the first of the faults that kept cells from being locked, if there is one."""
    for cell_id, fault in faults.items():
        raise MachineError(f"can't lock {cell_id}: {fault.what}", fault.why, fault.hint)


def _resolved(
    project: Project,
    cells: Sequence[Cell],
    refused: Sequence[Cell],
    lock: Lock,
    earlier: EarlierPins,
    policy: LockPolicy,
    resolve: Resolve,
) -> Resolution:
    """Bring back the earlier pins that fit, and have the resolver do the rest."""
    start = earlier.restored(lock, [cell for cell in cells if not (policy.offline and cell in refused)])
    if policy.offline and (causes := unlocked(start, cells, project)):
        what = f"{_stale_words(project)}, and locking needs the network"
        raise MachineError(what, first_few(causes, 8), "run once without --offline")
    retried = set() if policy.offline else {cell.id for cell in refused if not _has_pins(start, cell, project)}
    resolution = resolve(start, retried)
    faults = dict(resolution.faults)
    for cell_id in retried & faults.keys():  # with no new answer, the last one stands
        resolution.lock.cells[cell_id] = lock.cells[cell_id]
        del faults[cell_id]
    return Resolution(resolution.lock, faults, resolution.rejections)


def _write(project: Project, lock: Lock) -> bool:
    """Write the lock, and return whether that changed its file."""
    path = project.lock_path
    before = path.read_bytes() if path.exists() else None
    write_lock(path, lock)
    return path.read_bytes() != before


def _has_pins(lock: Lock, cell: Cell, project: Project) -> bool:
    return is_current(lock, cell, project) and not lock.cells[cell.id].rejected


def _stale_words(project: Project) -> str:
    return f"{project.lock_path} is " + ("stale" if project.lock_path.exists() else "missing")


def _check_names(lock: Lock, names: Collection[str]) -> None:
    known = {"base", "python", *(file.name for file in lock.files.values())}
    for name in names:
        if canonicalize_name(name) not in known:
            raise InputError(f"the lock has no package {name!r}{did_you_mean(name, known)}")
