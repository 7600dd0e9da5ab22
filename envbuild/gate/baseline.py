"""The evidence that a candidate is held against: a results file, or a repository's certificates."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from envbuild.errors import InputError
from envbuild.net.http import Http
from envbuild.release.repository import Repository
from envbuild.release.tags import ParsedTag
from envbuild.results.cell import CellResult, Level, merge
from envbuild.results.file import gaps_in, read_results
from envbuild.solver.cell_id import extras_of
from envbuild.solver.model import Cell


class Baseline:
    def __init__(self, names: Sequence[str], usual: Path, level: Level, http: Http, key: str | None = None) -> None:
        """Without names the baseline is the `usual` file. A name is a file if there is one or it looks like one."""
        named_files = [Path(name) for name in names if _is_file_name(name)]
        self.repositories = [Repository(name, http, key) for name in names if not _is_file_name(name)]
        if key and not self.repositories:
            raise InputError("--key is for a --baseline that is a repository")
        self.files = [usual] if not names and usual.exists() else named_files
        stored = list(map(read_results, self.files))
        self.rows = merge(cell for file in stored for cell in (*file.baseline, *file.cells))
        self.level = level
        self.gaps = gaps_in(stored) if names else []

    def find(self, origin: Cell, candidate_id: str, axes: Sequence[str]) -> CellResult | None:
        """The matrix's own cell if it has evidence, else the newest that agrees with it on the unchanged axes."""

        def pairs(other: CellResult | ParsedTag) -> bool:
            agrees = all(getattr(other, axis) == getattr(origin, axis) for axis in axes)
            return agrees and other.id != candidate_id and extras_of(other.id) == extras_of(origin.id)

        rows = [row for row in self.rows if pairs(row) and row.status not in ("rejected", "planned", "error")]
        for repository in self.repositories:
            listing = sorted(filter(pairs, repository.listing(self.level)), key=lambda it: it.id != origin.id)
            if published := next(repository.valid(listing, self.level, {}), None):
                rows.append(published.row)
        return max(merge(rows), key=lambda row: (row.id == origin.id, row.order), default=None)


def _is_file_name(name: str) -> bool:
    return Path(name).exists() or name.endswith(".json") or name.startswith((".", "/"))
