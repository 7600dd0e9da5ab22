"""The evidence that a candidate is held against: a results file, or a repository's certificates."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from envbuild.errors import InputError
from envbuild.records import Level, Row, extras_of, merge, read_rows
from envbuild.release.repository import Repository
from envbuild.release.tags import Listed
from envbuild.shards import gaps_in
from envbuild.solver.model import Cell


class Baseline:
    def __init__(self, names: Sequence[str], usual: Path, level: Level, key: str | None = None) -> None:
        """A name is a file if there is one, or if it looks like one."""
        files = [Path(it) for it in names if Path(it).exists() or it.endswith(".json") or it.startswith((".", "/"))]
        self.repositories = [Repository(name, key) for name in names if Path(name) not in files]
        if key and not self.repositories:
            raise InputError("--key is for a --baseline that is a repository")
        self.files = [usual] if not names and usual.exists() else files
        sections = ("baseline", "cells")  # a gate that wrote over its own baseline has kept that in the first
        self.rows = merge(row for path in self.files for part in sections for row in read_rows(path, section=part))
        self.level, self.gaps = level, gaps_in(files)

    def find(self, origin: Cell, candidate_id: str, axes: Sequence[str]) -> Row | None:
        """The matrix's own cell if it has evidence, else the newest that agrees with it on the unchanged axes."""

        def pairs(other: Row | Listed) -> bool:
            agrees = all(getattr(other, axis) == getattr(origin, axis) for axis in axes)
            return agrees and other.id != candidate_id and extras_of(other.id) == extras_of(origin.id)

        rows = [row for row in self.rows if pairs(row) and row.status not in ("rejected", "planned", "error")]
        for repository in self.repositories:
            listing = sorted(filter(pairs, repository.listing(self.level)), key=lambda it: it.id != origin.id)
            if published := next(repository.valid(listing, self.level, {}), None):
                rows.append(published.row)
        return max(merge(rows), key=lambda row: (row.id == origin.id, row.order), default=None)
