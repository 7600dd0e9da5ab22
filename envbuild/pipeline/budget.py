"""Keeping to --disk-budget: noting what each batch brings, and dropping that once its cells are done."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from envbuild.images.builder import Builder, find_cell_blueprint
from envbuild.images.layers import layers_folder
from envbuild.images.packages import package_layers
from envbuild.lock.downloads.fetcher import Fetcher
from envbuild.lock.file import LockedFile
from envbuild.solver.model import Cell
from envbuild.util.cache import cache_dir
from envbuild.util.files import fingerprint, read_record, write_record


class Budget:
    """The note outlives a run that is cut short, so that the next one doesn't need a whole budget on top of it."""

    def __init__(self, builder: Builder, fetcher: Fetcher, results: Path) -> None:
        self.builder, self.fetcher, self.lock = builder, fetcher, builder.lock
        self._note = cache_dir() / "budgets" / f"{fingerprint(str(results.absolute()))}.json"
        self._older = sorted(path.name.partition(".")[0] for path in layers_folder().glob("*.tar.gz"))

    def bring(self, cells: Sequence[Cell], absent: Collection[LockedFile]) -> None:
        """Before those cells are built. `absent` has the files that the cache lacked when the run began."""
        files = {file.sha256 for cell in cells for file in self.lock.files_of(cell.id) if file in absent}
        write_record(self._note, {"cells": [cell.id for cell in cells], "files": sorted(files), "older": self._older})

    def drop(self, cells: Sequence[Cell], following: Sequence[Cell] = ()) -> list[str]:
        """What was last brought for any of `cells`, less what the following ones need. Returns the cells dropped."""
        if not (note := read_record(self._note)):
            return []
        kept = {*note["older"], *(layer.key for cell in following for layer in package_layers(self.lock, cell.id))}
        dropped = []
        for cell in cells:
            if cell.id in note["cells"] and (blueprint := find_cell_blueprint(cell, self.lock)):
                self.builder.drop(cell, blueprint, kept)
                dropped.append(cell.id)
        needed = {file.sha256 for cell in following for file in self.lock.files_of(cell.id)}
        for sha256 in set(note["files"]) - needed:
            self.fetcher.drop(sha256)
        self.close()
        return dropped

    def close(self) -> None:
        self._note.unlink(missing_ok=True)
