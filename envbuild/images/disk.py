"""Estimates the disk space that building needs before it starts, and splits the cells into batches for a budget."""

from __future__ import annotations

import heapq
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from envbuild.errors import InputError, MachineError
from envbuild.images.base import base_key
from envbuild.images.blueprint import find_blueprint
from envbuild.images.built_wheels import downloads_of
from envbuild.images.chain import chain_of
from envbuild.images.layers import Layer
from envbuild.images.loader import Loader
from envbuild.images.sharing import LOADS_AT_ONCE, LayerChain, cuts, forks, prefixes, real_layers, sharing_order
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.lock.file import Lock
from envbuild.solver.model import Cell
from envbuild.util.cache import cache_dir
from envbuild.util.files import human_size

# A bootstrapped Debian with compilers takes this many bytes in the engine. The cache needs as many to make and keep it.
_BASE_SIZE = 500_000_000
# The cache needs this many for one cell's bytecode and its Python.
_DERIVED_SIZE = 200_000_000


class CellShare(NamedTuple):
    """The bytes that one cell needs beyond what the cells before it need."""

    downloads: int
    layers: int


@dataclass(frozen=True)
class DiskNeeds:
    """The bytes that building some cells will take up, at the most."""

    downloads: int
    cache: int  # downloads included
    engine: int
    shares: dict[str, CellShare] = field(default_factory=dict)  # by cell id

    @property
    def total(self) -> int:
        return self.cache + self.engine


class Estimator:
    """Estimates what cells need beyond what the cache and the engine held when the estimator was made.

    Without a loader, the engine is taken to hold nothing. `jobs` is the number of cells that are built at once.
    """

    def __init__(self, lock: Lock, cells: Sequence[Cell], loader: Loader | None, jobs: int) -> None:
        self._lock = lock
        self._jobs = jobs
        self._uses_containerd = loader is not None and loader.engine.uses_containerd
        self.chains = {cell.id: chain_of(cell, lock).layers for cell in cells}  # each cell's chain of layers
        self._forks = forks(self.chains.values())
        files = {file for cell in cells for file in downloads_of(cell, lock)}
        self.absent = {
            file for file in files if not DownloadCache.path(file.sha256).exists()
        }  # what has to be downloaded
        self._loaded_chains: set[LayerChain] = set()
        if loader:
            for cell in cells:
                self._loaded_chains.update(self._loaded_prefixes(cell, loader))

    def _loaded_prefixes(self, cell: Cell, loader: Loader) -> list[LayerChain]:
        """Return the prefixes of a cell's chain that the engine has."""
        base = find_blueprint(base_key(cell.chosen.image, self._lock))
        if base is None:
            return []
        chain = self.chains[cell.id]
        height_above_base = loader.height(real_layers(chain, base.layers)) - len(base.layers)
        if height_above_base < 0:
            return []
        return prefixes(chain[: 1 + height_above_base])

    def needs(self, cells: Sequence[Cell]) -> DiskNeeds:
        """Return what these cells need together. What several of them share is counted for the first."""
        uncounted_files = set(self.absent)
        counted_chains = set(self._loaded_chains)
        new_layers: list[Layer] = []  # A layer is here once for each chain that it is put on top of.
        bases_size = 0
        shares = {}
        for cell in cells:
            new_files = uncounted_files.intersection(downloads_of(cell, self._lock))
            uncounted_files -= new_files
            chain = self.chains[cell.id]
            new_chains = [prefix for prefix in prefixes(chain) if prefix not in counted_chains]
            counted_chains.update(new_chains)
            cell_layers = [prefix[-1] for prefix in new_chains]
            new_layers += cell_layers
            base_size = _BASE_SIZE if chain[:1] in new_chains else 0
            bases_size += base_size
            shares[cell.id] = CellShare(
                downloads=sum(file.size for file in new_files),
                layers=base_size + sum(layer.estimate for layer in cell_layers),
            )

        downloads_size = sum(share.downloads for share in shares.values())
        layers_size = sum(share.layers for share in shares.values())
        generated_size = bases_size + _DERIVED_SIZE * len(cells)
        if self._uses_containerd:  # This store keeps each distinct layer as a file too.
            overhead = sum(layer.estimate for layer in set(new_layers)) + generated_size
        else:  # A classic store holds each load twice until it ends.
            overhead = bases_size + self._largest_loads_size(cells)
        return DiskNeeds(
            downloads=downloads_size,
            cache=downloads_size + generated_size,
            engine=layers_size + overhead,
            shares=shares,
        )

    def _largest_loads_size(self, cells: Sequence[Cell]) -> int:
        """Return the most bytes that can be on their way into the engine at once."""
        sizes: dict[LayerChain, int] = {}  # of each load, by the chain that it completes
        for cell in cells:
            size = 0
            chain = self.chains[cell.id]
            ends = set(cuts(chain, self._forks))
            for prefix in prefixes(chain):
                size += 0 if prefix in self._loaded_chains else prefix[-1].estimate
                if prefix in ends:
                    sizes[prefix] = size
                    size = 0
        load_count = LOADS_AT_ONCE * min(self._jobs, len(cells))
        return sum(heapq.nlargest(load_count, sizes.values()))

    def batches(self, cells: Sequence[Cell], budget: int | None) -> list[list[Cell]]:
        """Split cells into batches that each fit a budget in bytes, or raise InputError if one cell alone doesn't.

        A batch fits once what only the batches before it needed has been dropped.
        """
        if budget is None:
            return [list(cells)] if cells else []
        cells_by_id = {cell.id: cell for cell in cells}
        batches: list[list[Cell]] = []
        for cell_id in sharing_order({cell.id: self.chains[cell.id] for cell in cells}):
            cell = cells_by_id[cell_id]
            if batches and self.needs([*batches[-1], cell]).total <= budget:
                batches[-1].append(cell)
            else:
                batches.append([cell])
        largest = max((self.needs(batch).total for batch in batches), default=0)
        if largest > budget:
            raise InputError("--disk-budget is too small", f"the largest cell alone needs about {human_size(largest)}")
        return batches


def check_disk(batches: Sequence[DiskNeeds], engine_folder: Path | None) -> str:
    """Return a sentence on the most space that any batch needs, or raise MachineError if that much isn't free.

    `engine_folder` is None for an engine on another machine, whose disk can't be checked.
    """
    cache = cache_dir()
    cache_size = max(needs.cache for needs in batches)
    engine_size = max(needs.engine for needs in batches)
    if engine_folder is None:
        usage = f"{_require_space([cache], cache_size)} here, and {human_size(engine_size)} where the engine runs"
    elif _device_of(cache) == _device_of(engine_folder):
        usage = _require_space([cache, engine_folder], max(needs.total for needs in batches))
    else:
        usage = f"{_require_space([cache], cache_size)} and {_require_space([engine_folder], engine_size)}"
    return f"Disk needed: about {usage}."


def _require_space(folders: Sequence[Path], size: int) -> str:
    """Raise MachineError unless the one disk of these folders has `size` bytes free. Return both amounts in words."""
    free = shutil.disk_usage(nearest_folder(folders[0])).free
    if size > free:
        names = " and ".join(str(folder) for folder in folders)
        why = f"about {human_size(size)} is needed for {names}, and {human_size(free)} is free"
        movable = "ENVBUILD_CACHE" if cache_dir() in folders else "the engine's images to a larger disk"
        hint = f"free some (`envbuild prune`), work in batches with --disk-budget, or move {movable}"
        raise MachineError("not enough disk", why, hint)
    return f"{human_size(size)} of the {human_size(free)} free"


def _device_of(folder: Path) -> int:
    return nearest_folder(folder).stat().st_dev


def nearest_folder(folder: Path) -> Path:
    """Return the folder itself or its closest parent, whichever first exists and may be looked at by this user."""
    return next(candidate for candidate in (folder, *folder.parents) if _is_visible_folder(candidate))


def _is_visible_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except PermissionError:
        return False
