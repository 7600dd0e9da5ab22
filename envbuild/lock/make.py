"""Brings a lock up to date with a matrix, changing nothing that is still current."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from packaging.utils import canonicalize_name

from envbuild.config.project import Project
from envbuild.errors import MachineError
from envbuild.lock.conda import CondaResolver, Environment
from envbuild.lock.conflicts import RejectedError
from envbuild.lock.downloads.cache import Store
from envbuild.lock.file import (
    PYTHON_LAYER,
    TOOLCHAIN_LAYER,
    Lock,
    LockedBase,
    LockedCell,
    LockedReason,
    python_of,
)
from envbuild.lock.order import Unit, order_layers, unit_of, units_of
from envbuild.lock.state import cell_inputs, is_current, needs_digest, origins_among, uses_apt
from envbuild.lock.wheels import Resolved, Supplied, WheelResolver
from envbuild.net.uv import Uv
from envbuild.solver.matrix import choice_of
from envbuild.solver.model import Cell, glibc_of
from envbuild.util.pools import thread_pool
from envbuild.util.progress import Progress
from envbuild.util.versions import dotted

T = TypeVar("T")


class Locker:
    """Locks the cells that are new or have changed.

    `update` names what may move although it is current: packages, "python" or "base".
    `retried` has the ids of cells that the resolver refused before, and that are tried again.
    """

    def __init__(
        self,
        project: Project,
        old: Lock,
        store: Store,
        pin_base: Callable[[str], LockedBase],
        progress: Progress,
        update: Collection[str] = (),
        retried: Collection[str] = (),
    ) -> None:
        self.project, self.old, self.pin_base, self.progress = project, old, pin_base, progress
        self.update = set(map(canonicalize_name, update))
        self.retried = retried
        uv = Uv(store.http, project.folder)
        self.resolver = WheelResolver(project.catalog, uv, store, project.context, progress.say)
        self.conda = CondaResolver(old, self.update)
        self.faults: dict[str, MachineError] = {}
        self.rejections: dict[str, str] = {}  # why the resolver refused each cell that it was asked about

    def lock(self, cells: Sequence[Cell], selected: Collection[str]) -> Lock:
        """Cells outside `selected` keep what they have. One that the machine kept from being locked is in `faults`."""
        allowed = [cell for cell in cells if not cell.reasons]
        kept = {cell.id: self.old.cells[cell.id] for cell in allowed if cell.id in self.old.cells}
        lock = Lock(cells=dict(kept), files=dict(self.old.files))
        lock.choices = {cell.request.key: dict(choice_of(cell)) for cell in allowed}
        self._lock_bases(lock, allowed, selected)
        todo = [cell for cell in allowed if cell.id in selected and cell.id not in self.faults and self._moves(cell)]
        environments = {cell.id: found for cell in todo if (found := self._attempt(lock, cell, self._environment))}
        todo = [cell for cell in todo if cell.id in environments]
        with thread_pool(4) as pool:
            wheels = functools.partial(self._wheels, environments)
            resolved = list(pool.map(lambda cell: self._attempt(lock, cell, wheels), todo))
        fresh = {cell.id: (cell, environments[cell.id], it) for cell, it in zip(todo, resolved, strict=True) if it}
        units = {name: units_of([*conda.files, *it.files], conda.toolchain) for name, (_, conda, it) in fresh.items()}
        for _, conda, it in fresh.values():
            lock.files |= {file.filename: file for file in (*conda.files, *conda.toolchain, *it.files)}
        self._refuse_changed_files(lock, fresh.keys())
        for name, order in order_layers(units, [self._units(name) for name in kept]).items():
            cell, conda, it = fresh[name]
            groups = {unit.group: list(unit.filenames) for unit in order}
            lock.cells[name] = LockedCell(
                inputs=cell_inputs(cell, self.project),
                glibc=dotted(glibc_of(cell)),
                python=groups[PYTHON_LAYER],
                conda=conda.asked,
                toolchain=groups.get(TOOLCHAIN_LAYER, []),
                layers=[unit.listed for unit in order],
                forced=it.forced,
                origins=origins_among(cell, [*conda.files, *it.files]),
            )
        return lock

    def _moves(self, cell: Cell) -> bool:
        if cell.id in self.retried or not is_current(self.old, cell, self.project):
            return True
        return any(file.name in self.update for file in self.old.files_of(cell.id))

    def _lock_bases(self, lock: Lock, cells: Sequence[Cell], selected: Collection[str]) -> None:
        for base in dict.fromkeys(cell.chosen.image.base for cell in cells):
            users = [cell.id for cell in cells if cell.chosen.image.base == base and cell.id in selected]
            if base in self.old.bases:
                lock.bases[base] = self.old.bases[base]
            if base in self.old.refreshed:
                lock.refreshed[base] = self.old.refreshed[base]
            if "base" in self.update and any(uses_apt(cell.chosen.image) for cell in cells if cell.id in users):
                lock.refreshed[base] = datetime.datetime.now(datetime.timezone.utc).strftime("%Y%m%dT%H%M%SZ")
            if users and needs_digest(base) and (base not in lock.bases or "base" in self.update):
                try:
                    lock.bases[base] = self.pin_base(base)
                except MachineError as error:
                    self.faults |= dict.fromkeys(users, error)

    def _attempt(self, lock: Lock, cell: Cell, step: Callable[[Cell], T]) -> T | None:
        try:
            return step(cell)
        except RejectedError as error:
            self.rejections[cell.id] = error.reason.message
            inputs, reason = cell_inputs(cell, self.project), LockedReason(**error.reason.json())
            lock.cells[cell.id] = LockedCell(inputs=inputs, glibc=dotted(glibc_of(cell)), rejected=[reason])
        except MachineError as error:
            self.faults[cell.id] = error
        return None

    def _environment(self, cell: Cell) -> Environment:
        with self.progress.step(f"lock {cell.id} on conda-forge", quiet=True):
            return self.conda.resolve(cell)

    def _wheels(self, environments: Mapping[str, Environment], cell: Cell) -> Resolved:
        # Keep to the releases that the lock has already, this cell's own above all.
        own = self.old.wheels_of(cell.id) if cell.id in self.old.cells else []
        earlier = {it.name: it.version for it in (*self.old.files.values(), *own) if it.is_wheel}
        preferences = {name: version for name, version in earlier.items() if name not in self.update}
        with self.progress.step(f"lock {cell.id}"):
            conda = environments[cell.id]
            supplied = Supplied(conda.python_packages, conda.has_cuda)
            python, refresh = python_of(conda.files), cell.id in self.retried
            return self.resolver.resolve(cell.chosen, python, glibc_of(cell), preferences, supplied, refresh)

    def _units(self, cell_id: str) -> list[Unit]:
        cell = self.old.cells[cell_id]
        return [unit_of([self.old.files[name] for name in cell.filenames(layer)], layer[0]) for layer in cell.layers]

    def _refuse_changed_files(self, lock: Lock, relocked: Collection[str]) -> None:
        """Refuse a file that has other bytes than it had, unless the user has sent its package to another index."""
        in_use = {file.filename for name in self.old.cells if name not in relocked for file in self.old.files_of(name)}
        for filename, file in self.old.files.items():
            new = lock.files[filename]
            if new.sha256 != file.sha256 and (new.index == file.index or filename in in_use):
                why = f"the lock has sha256 {file.sha256}, and the index now lists {new.sha256}"
                raise MachineError(
                    f"{filename} has changed on its index", why, "if you trust it, `envbuild lock --update`"
                )
