"""Finds the evidence that a candidate is compared with, in results files or in a repository's certificates."""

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

_NO_EVIDENCE = ("rejected", "planned", "error")


class Baseline:
    """The results files and repositories that --baseline names."""

    def __init__(self, names: Sequence[str], usual: Path, level: Level, http: Http, key: str | None = None) -> None:
        """Read the named files. Without names, the baseline is the `usual` results file, if that exists."""
        self.repositories = [Repository(name, http, key) for name in names if not _is_file_name(name)]
        if key and not self.repositories:
            raise InputError("--key is for a --baseline that is a repository")
        self.files = [Path(name) for name in names if _is_file_name(name)]
        if not names and usual.exists():
            self.files = [usual]
        stored = [read_results(path) for path in self.files]
        self.results = merge(result for file in stored for result in (*file.baseline, *file.cells))
        self.level = level
        self.gaps = gaps_in(stored) if names else []

    def find(self, origin: Cell, candidate_id: str, axes: Sequence[str]) -> CellResult | None:
        """Return the result to compare a candidate's cell with, or None if there is none.

        That is the result of `origin`, the matrix's cell, if it has evidence. Otherwise it is that of the newest cell
        which agrees with `origin` on these axes and on all extra ones.
        """

        def is_comparable(other: CellResult | ParsedTag) -> bool:
            agrees = all(getattr(other, axis) == getattr(origin, axis) for axis in axes)
            return agrees and other.id != candidate_id and extras_of(other.id) == extras_of(origin.id)

        results = [result for result in self.results if is_comparable(result) and result.status not in _NO_EVIDENCE]
        for repository in self.repositories:
            comparable_tags = filter(is_comparable, repository.listing(self.level))
            origin_first = sorted(comparable_tags, key=lambda parsed: parsed.id != origin.id)
            if published := next(repository.valid(origin_first, self.level, {}), None):
                results.append(published.result)
        return max(merge(results), key=lambda result: (result.id == origin.id, result.order), default=None)


def _is_file_name(name: str) -> bool:
    """Tell whether a name is that of a file, not of a repository: the file exists, or the name looks like a path."""
    return Path(name).exists() or name.endswith(".json") or name.startswith((".", "/"))
