"""A matrix file with its lock: the solved cells, the ones that were asked for, and bringing the lock up to date."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name

from envbuild.config.project import Project, load_project
from envbuild.config.unused import refuse_unused_settings
from envbuild.errors import EnvbuildError, InputError, MachineError, did_you_mean, first_few
from envbuild.files import fingerprint
from envbuild.lock.earlier import EarlierPins
from envbuild.lock.file import Lock, LockedBase, read_lock, write_lock
from envbuild.lock.state import cell_inputs, is_current, is_rejected, staleness, unlocked, with_rejections
from envbuild.progress import Progress
from envbuild.records import require_matches, selects
from envbuild.shards import Shard, StoredShard, split
from envbuild.solver.matrix import solve_matrix
from envbuild.solver.model import Cell, Reason
from envbuild.solver.search import Solver

if TYPE_CHECKING:
    from envbuild.net.store import Store


class Workspace:
    def __init__(
        self,
        file: Path | Project,
        only: Sequence[str] = (),
        ignored: Collection[str] = (),
        afresh: bool = False,
        seed: Lock | None = None,
        offline: bool = False,
        shard: Shard | None = None,
    ) -> None:
        """`afresh` forgets what the lock chose for the selected cells. `seed` stands in for the lock on disk."""
        self.project = load_project(file, ignored) if isinstance(file, Path) else file
        self.only, self.offline, self._seeded = only, offline, seed is not None
        self.shard = shard
        self.lock = seed or read_lock(self.project.lock_path)
        self.saved = self.lock
        self._afresh = afresh
        self._earlier = EarlierPins(self.project)
        if self._seeded or afresh:
            self._earlier.forget()
        self._solve()
        if afresh:
            self._forget_selected()
            self._solve()
        if not self.project.scratch:
            refuse_unused_settings(self.project, self._solved)
        self.faults: dict[str, MachineError] = {}

    def _solve(self) -> None:
        choices = {**self._earlier.choices, **self.lock.choices}
        self._solved = solve_matrix(self.project.solver(), self.project.matrix, choices)
        self.cells = with_rejections(self.lock, self._solved, self.project)
        if self.shard:
            self._of_shard = {cell.id for cell in self.parts(self.shard.total)[self.shard.number - 1]}

    def parts(self, count: int, none_empty: bool = False) -> list[list[Cell]]:
        """Cut before the resolver's rejections, which a machine with no lock doesn't know of."""
        cells = list(filter(self._is_selected, self._solved))
        return split(cells, min(count, sum(not cell.reasons for cell in cells)) if none_empty else count)

    def reread(self) -> None:
        """Take up what another run has written to the lock since."""
        if not self._seeded:
            self.lock = self.saved = read_lock(self.project.lock_path)
            self._earlier = EarlierPins(self.project)
            self._solve()

    def _forget_selected(self) -> None:
        others = [cell for cell in self._solved if self.only and not self._is_selected(cell)]
        cells = {cell.id: self.lock.cells[cell.id] for cell in others if cell.id in self.lock.cells}
        keys = {cell.request.key for cell in others}
        self.lock = Lock(
            choices={key: choice for key, choice in self.lock.choices.items() if key in keys},
            bases=self.lock.bases if cells else {},
            refreshed=self.lock.refreshed,
            cells=cells,
            files={file.filename: file for name in cells for file in self.lock.files_of(name)},
        )

    def _is_selected(self, cell: Cell) -> bool:
        return selects(self.only, cell.id, cell.framework)

    @property
    def selected(self) -> list[Cell]:
        return [cell for cell in self.matched if cell.id in self._of_shard] if self.shard else self.matched

    @property
    def matched(self) -> list[Cell]:
        """The cells of every shard. Each shard locks them all, so that each gets the same layers."""
        if not self.only:
            return self.cells
        cells = [cell for cell in self.cells if self._is_selected(cell)]
        if not (self.project.scratch and cells):  # a trial's cells are not named by the user
            require_matches(self.only, cells or self.cells)
        return cells

    @property
    def lockable(self) -> list[Cell]:
        """The selected cells of every shard that no rule rejects. The resolver may still refuse them."""
        matched = {cell.id for cell in self.matched}
        return [cell for cell in self._solved if cell.id in matched and not cell.reasons]

    @property
    def allowed(self) -> list[Cell]:
        """The selected cells that nothing rejects."""
        return [cell for cell in self.selected if not cell.reasons]

    @property
    def has_work(self) -> bool:
        """Tell whether this shard, or any other, has a cell to build."""
        return not all(cell.reasons for cell in self.matched)

    def split_of(self, cells: Iterable[Cell]) -> str:
        """Shards belong together if they agree on this."""
        from envbuild.images.additions import additions_of
        from envbuild.images.render import cell_dockerfile
        from envbuild.suite.plan import standard_of, subject_of

        def asked(cell: Cell) -> object:
            suite, image = self.project.suite, cell.chosen.image
            recipe = cell_inputs(cell, self.project), image.base, image.apt, cell_dockerfile(cell), additions_of(cell)
            return recipe, standard_of(subject_of(cell, suite), suite)

        each = {cell.id: None if cell.reasons else asked(cell) for cell in cells}
        return fingerprint(each, self.project.path.read_bytes().hex(), self.lock.model_dump(mode="json"))[:16]

    def stored_shard(self) -> StoredShard | None:
        if not self.shard:
            return None
        cells = tuple(cell.id for cell in self.allowed)
        return StoredShard(
            index=self.shard.number, count=self.shard.total, split=self.split_of(self.matched), cells=cells
        )

    @functools.cached_property
    def store(self) -> Store:
        from envbuild.net.http import Http
        from envbuild.net.store import Store

        return Store(Http(), self.offline)

    def overruled(self, cell: Cell) -> tuple[Reason, ...]:
        """What would reject this cell, but for --ignore-rule."""
        if cell.reasons or not self.project.context.ignored:
            return ()
        strict = self._strict.solve(cell.pinned)
        lost = [reason for target, reasons in strict.unserved if target in cell.serves for reason in reasons]
        return (*strict.reasons, *lost)

    @functools.cached_property
    def _strict(self) -> Solver:
        return Solver(self.project.catalog, replace(self.project.context, ignored=frozenset()))

    def update_lock(
        self,
        progress: Progress,
        frozen: bool = False,
        update: Collection[str] = (),
        save: bool = True,
        whole: bool = False,
    ) -> bool:
        """Bring the lock up to date, and return whether its file changed.

        Cells that the machine kept from being locked are left in `faults`. With `whole`, such a fault is raised.
        The file stays as it was if no cell is left to build.
        """
        path, cells = self.project.lock_path, self.lockable
        causes = staleness(self.lock, self._solved, {cell.id for cell in cells}, self.project)
        if causes and frozen:
            raise EnvbuildError(self._stale_words(), first_few(causes, 8), "envbuild lock")
        is_update = bool(update) or self._afresh
        # An index may have gained what a rejected cell lacked, so a rejection is never taken for final.
        refused = [cell for cell in cells if is_rejected(self.lock, cell, self.project)]
        if frozen or not (causes or is_update or (refused and not self.offline)):
            return False
        self._check_names(update)
        lock = self._locked(cells, refused, update, progress)
        if self.faults and (whole or is_update):
            self.require_locked()
        self.cells = with_rejections(lock, self._solved, self.project)
        is_usable = any(not cell.reasons and cell.id not in self.faults for cell in self.matched)
        if not save or (path.exists() and not is_usable):
            self.lock = lock
            return False
        return self._save(lock, update)

    def _stale_words(self) -> str:
        path = self.project.lock_path
        return f"{path} is " + ("stale" if path.exists() else "missing")

    def _locked(
        self, cells: Sequence[Cell], refused: Sequence[Cell], update: Collection[str], progress: Progress
    ) -> Lock:
        """Return a lock that is current for these cells, but for those in `faults`."""
        from envbuild.lock.make import Locker

        old = self._earlier.restored(self.lock, [cell for cell in cells if not (self.offline and cell in refused)])
        if self.offline and (causes := unlocked(old, cells, self.project)):
            what = f"{self._stale_words()}, and locking needs the network"
            raise MachineError(what, first_few(causes, 8), "run once without --offline")
        # Where the earlier pins fit a cell again, there is nothing to retry.
        retried = [cell.id for cell in refused if not self.offline and not _has_pins(old, cell, self.project)]
        locker = Locker(
            self.project, old, self.store, functools.partial(_pin_base, self.store), progress, update, retried
        )
        lock = locker.lock(self._solved, {cell.id for cell in cells})
        self.faults = locker.faults
        for name in set(retried) & self.faults.keys():  # with no new answer, the last one stands
            lock.cells[name] = self.lock.cells[name]
            del self.faults[name]
        for cell in cells:
            if cell.id in locker.rejections and _has_pins(self.saved, cell, self.project):
                what = f"{cell.id} can't be updated, so the lock stays as it was"
                raise EnvbuildError(what, locker.rejections[cell.id])
        return lock

    def _save(self, lock: Lock, updated: Collection[str]) -> bool:
        path = self.project.lock_path
        before = path.read_bytes() if path.exists() else None
        if not (self._afresh or self._seeded):
            self._earlier.keep_displaced(self.saved, lock)
        if updated:
            self._earlier.forget(set(map(canonicalize_name, updated)))
        write_lock(path, lock)
        self._earlier.save()
        self.lock = self.saved = read_lock(path)
        return path.read_bytes() != before

    def require_locked(self) -> None:
        for name, fault in self.faults.items():
            raise MachineError(f"can't lock {name}: {fault.what}", fault.why, fault.hint)

    def _check_names(self, names: Collection[str]) -> None:
        known = {"base", "python", *(file.name for file in self.lock.files.values())}
        for name in names:
            if canonicalize_name(name) not in known:
                raise InputError(f"the lock has no package {name!r}{did_you_mean(name, known)}")


def _has_pins(lock: Lock, cell: Cell, project: Project) -> bool:
    return is_current(lock, cell, project) and not lock.cells[cell.id].rejected


def _pin_base(store: Store, base: str) -> LockedBase:
    """The digest that the registry gives, or else the id of an image that only this machine's engine has."""
    from envbuild.engine import Engine
    from envbuild.net.registry import Reference, Registry

    reference = Reference.parse(base)
    if reference.digest:
        return LockedBase(digest=reference.digest)
    try:
        image = Engine().image(base)
    except MachineError:
        image = None
    if image and not image.pulled:  # built or imported here, so a registry's image of that name is someone else's
        return LockedBase(digest=image.id, local=True)
    try:
        return LockedBase(digest=Registry(store.http, reference).digest())
    except (InputError, MachineError) as error:
        if image:
            return LockedBase(digest=image.id, local=True)
        if isinstance(error, InputError):
            raise
        hint = f'{error.hint}. Where no registry can be reached, base = "bootstrap:bookworm" needs none'
        raise MachineError(f"can't pin the base {base}", str(error), hint) from error
