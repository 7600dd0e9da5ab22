"""Pins that an edit of the matrix has pushed out of the lock, kept so that undoing the edit brings them back.

They lie under `.envbuild/`, so the committed lock holds only what the matrix uses.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from envbuild.config.project import Project
from envbuild.lock.file import Lock, parse_lock
from envbuild.lock.state import is_current
from envbuild.solver.matrix import Choice
from envbuild.solver.model import Cell
from envbuild.util.files import read_record, sha256_file, write_record

T = TypeVar("T")
FORMAT = 1
MOST_EDITS = 100


class EarlierPins:
    """Each edit's displaced pins as a small lock, the latest first.

    They belong to the lock that envbuild last wrote. Once someone deletes or replaces that, they no longer apply.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        self._path = project.state / "earlier-pins.json"
        self._locks: list[Lock] = []
        record = None if project.scratch else read_record(self._path)  # a trial starts from the matrix's lock each time
        if record and record["format"] == FORMAT and record["lock"] == self._lock_hash():
            self._locks = list(map(parse_lock, record["edits"]))

    def _lock_hash(self) -> str | None:
        path = self._project.lock_path
        return sha256_file(path) if path.exists() else None

    @property
    def choices(self) -> dict[str, Choice]:
        """What the solver last chose for each request that has left the lock."""
        return {key: choice for lock in reversed(self._locks) for key, choice in lock.choices.items()}

    def restored(self, lock: Lock, cells: Sequence[Cell]) -> Lock:
        """Return the lock with the earlier pins of those allowed cells for which it has no good ones."""
        lock = lock.model_copy(deep=True)
        for cell in cells:
            earlier = self._best_for(lock, cell)
            if earlier:
                lock.cells[cell.id] = earlier.cells[cell.id]
                lock.files |= {file.filename: file for file in earlier.files_of(cell.id)}
            for earlier in self._locks:
                _restore_base(lock, earlier, cell.chosen.image.base)
                if cell.request.key in earlier.choices:
                    lock.choices.setdefault(cell.request.key, earlier.choices[cell.request.key])
        return lock

    def _best_for(self, lock: Lock, cell: Cell) -> Lock | None:
        """Return the pins that fit the cell as it is, or else its last ones, which the resolver will prefer."""
        has_pins = cell.id in lock.cells and not lock.cells[cell.id].rejected
        if has_pins and is_current(lock, cell, self._project):
            return None
        usable = [earlier for earlier in self._locks if cell.id in earlier.cells and _agrees(lock, earlier, cell.id)]
        fitting = [earlier for earlier in usable if is_current(earlier, cell, self._project)]
        return next(iter(fitting if has_pins else [*fitting, *usable]), None)

    def forget(self, names: Collection[str] | None = None) -> None:
        """Forget the pins that an update of these packages has made unwanted. With no names, forget them all."""
        if names is None:
            self._locks = []
            return
        for lock in self._locks:
            outdated = [name for name in lock.cells if any(file.name in names for file in lock.files_of(name))]
            lock.cells = {name: cell for name, cell in lock.cells.items() if name not in outdated}
            if "base" in names:
                lock.bases, lock.refreshed = {}, {}

    def keep_displaced(self, old: Lock, new: Lock) -> None:
        """Keep what the old lock has pinned and the new one hasn't."""
        cells = {name: cell for name, cell in old.cells.items() if not cell.rejected and new.cells.get(name) != cell}
        displaced = Lock(
            choices=_missing_from(new.choices, old.choices),
            bases=_missing_from(new.bases, old.bases),
            refreshed=_missing_from(new.refreshed, old.refreshed),
            cells=cells,
            files={file.filename: file for name in cells for file in old.files_of(name)},
        )
        if displaced != Lock():
            self._locks = [displaced, *(lock for lock in self._locks if lock != displaced)][:MOST_EDITS]

    def save(self) -> None:
        """Store the pins for the lock that is now on disk."""
        if self._project.scratch or not self._locks:
            self._path.unlink(missing_ok=True)
            return
        edits = [lock.model_dump(exclude_defaults=True) for lock in self._locks]
        write_record(self._path, {"format": FORMAT, "lock": self._lock_hash(), "edits": edits})


def _agrees(lock: Lock, earlier: Lock, cell_id: str) -> bool:
    """A lock has room for one file of each name, so earlier pins can't return beside another file of theirs."""
    others = {file.filename: file.sha256 for name in lock.cells if name != cell_id for file in lock.files_of(name)}
    return all(others.get(file.filename, file.sha256) == file.sha256 for file in earlier.files_of(cell_id))


def _restore_base(lock: Lock, earlier: Lock, base: str) -> None:
    if base in earlier.bases:
        lock.bases.setdefault(base, earlier.bases[base])
    if base in earlier.refreshed:
        lock.refreshed.setdefault(base, earlier.refreshed[base])


def _missing_from(new: Mapping[str, T], old: Mapping[str, T]) -> dict[str, T]:
    return {key: value for key, value in old.items() if key not in new}
