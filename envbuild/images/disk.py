"""How much room a run needs, asked before it starts, and the batches in which it keeps to a budget."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from envbuild.errors import InputError, MachineError
from envbuild.images.base import base_key
from envbuild.images.blueprint import find_blueprint
from envbuild.images.builder import layer_chain_of
from envbuild.images.loader import Loader
from envbuild.images.sharing import LARGE_LOAD, LOADS_AT_ONCE, LayerChain, sharing_order
from envbuild.lock.downloads.cache import Store
from envbuild.lock.file import Lock
from envbuild.solver.model import Cell
from envbuild.util.cache import cache_dir
from envbuild.util.files import human_size

BASE = 500_000_000  # a bootstrapped Debian with compilers, in the engine; the cache needs as much to make and keep it
DERIVED = 200_000_000  # one cell's bytecode in the engine; the cache needs as much for that and for its Python


@dataclass(frozen=True)
class DiskNeeds:
    downloads: int
    cache: int
    engine: int
    shares: dict[str, tuple[int, int]] = field(default_factory=dict)  # bytes that each cell adds: downloads, layers

    @property
    def total(self) -> int:
        return self.cache + self.engine


class Estimator:
    """Counts from what the cache and the engine hold when it is made. With no loader, the engine holds nothing."""

    def __init__(self, lock: Lock, cells: Sequence[Cell], loader: Loader | None, jobs: int) -> None:
        self.lock, self.jobs, self.twice = lock, jobs, bool(loader and loader.engine.uses_containerd)
        self.stacks = {cell.id: layer_chain_of(cell, lock) for cell in cells}
        self.absent = {it for cell in cells for it in lock.files_of(cell.id) if not Store.path(it.sha256).exists()}
        self._held: set[LayerChain] = set()
        for cell in cells:
            base, stack = find_blueprint(base_key(cell.chosen.image, lock)), self.stacks[cell.id]
            if loader and base and (height := loader.height([*base.layers, *stack[1:]]) - len(base.layers)) >= 0:
                self._held.update(stack[: place + 1] for place in range(height + 1))

    def needs(self, cells: Sequence[Cell]) -> DiskNeeds:
        files, stacks, shares, bases = set(self.absent), set(self._held), {}, 0
        new = []
        for cell in cells:
            stack, wanted = self.stacks[cell.id], files.intersection(self.lock.files_of(cell.id))
            parts = [part for place in range(len(stack)) if (part := stack[: place + 1]) not in stacks]
            base = BASE * (stack[:1] in parts)
            shares[cell.id] = sum(it.size for it in wanted), base + DERIVED + sum(it[-1].estimate for it in parts)
            files, bases = files - wanted, bases + base
            stacks.update(parts)
            new += [part[-1] for part in parts]
        downloads, layers = (sum(share[at] for share in shares.values()) for at in (0, 1))
        if self.twice:  # the containerd store keeps each distinct layer as a file too
            extra = sum(layer.estimate for layer in set(new)) + bases + DERIVED * len(cells)
        else:  # the other holds each load twice until it ends
            largest = sorted((layer.estimate for layer in new), reverse=True)[
                : LOADS_AT_ONCE * min(self.jobs, len(cells))
            ]
            extra = min(layers, sum(LARGE_LOAD + size for size in largest))
        return DiskNeeds(downloads, downloads + bases + DERIVED * len(cells), layers + extra, shares)

    def batches(self, cells: Sequence[Cell], budget: int | None) -> list[list[Cell]]:
        """Each fits the budget once what only those before it needed has been dropped."""
        if budget is None:
            return [list(cells)] if cells else []
        by_id, batches = {cell.id: cell for cell in cells}, list[list[Cell]]()
        for name in sharing_order({name: self.stacks[name] for name in by_id}):
            if batches and self.needs([*batches[-1], by_id[name]]).total <= budget:
                batches[-1].append(by_id[name])
            else:
                batches.append([by_id[name]])
        if (most := max((self.needs(batch).total for batch in batches), default=0)) > budget:
            raise InputError("--disk-budget is too small", f"the largest cell alone needs about {human_size(most)}")
        return batches


def check_disk(batches: Sequence[DiskNeeds], engine_folder: Path | None) -> str:
    """Says what is needed at the most, or raises if it isn't there."""
    folders = {"cache": cache_dir(), **({"engine": engine_folder} if engine_folder else {})}
    disks: dict[int, list[str]] = {}
    for part, folder in folders.items():
        disks.setdefault(nearest_folder(folder).stat().st_dev, []).append(part)
    room = []
    for parts in disks.values():
        total = max(sum(getattr(needs, part) for part in parts) for needs in batches)
        free = shutil.disk_usage(nearest_folder(folders[parts[0]])).free
        if total > free:
            names = " and ".join(str(folders[part]) for part in parts)
            why = f"about {human_size(total)} is needed for {names}, and {human_size(free)} is free"
            hint = "free some (`envbuild prune`), work in batches with --disk-budget, or move ENVBUILD_CACHE"
            raise MachineError("not enough disk", why, hint)
        room.append(f"{human_size(total)} of the {human_size(free)} free")
    remote = human_size(max(needs.engine for needs in batches))
    elsewhere = "" if engine_folder else f" here, and {remote} where the engine runs"
    return f"Disk needed: about {' and '.join(room)}{elsewhere}."


def nearest_folder(folder: Path) -> Path:
    """The folder, or the closest parent that exists and that this user may look at."""
    return next(it for it in (folder, *folder.parents) if _can_see(it))


def _can_see(folder: Path) -> bool:
    try:
        return folder.is_dir()
    except PermissionError:
        return False
