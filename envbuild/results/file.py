"""The results file. `matrix --json` prints the same document, and a gate's file adds its verdict to it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from envbuild import __version__
from envbuild.errors import first_few
from envbuild.results.cell import CellResult, merge
from envbuild.results.gate import GateReport
from envbuild.results.run import Record
from envbuild.results.shards import StoredShard
from envbuild.util.documents import read_document
from envbuild.util.files import write_text

FORMAT = 1
_MOST_SHARDS = 9999  # the most that --shard takes; a damaged file may claim more


class ResultsFile(Record):
    """All that a results file can hold."""

    cells: tuple[CellResult, ...]
    former_cells: tuple[CellResult, ...] = ()  # cells that have left the matrix, with the runs that they had
    baseline: tuple[CellResult, ...] = ()  # what a gate compared with, if it wrote over that file
    shard: StoredShard | None = None
    shards: tuple[StoredShard, ...] = ()  # of a file that was merged from shards
    gate: GateReport | None = None  # stored as keys of the file itself

    @property
    def all_shards(self) -> list[StoredShard]:
        """Every shard whose results the file holds."""
        return [self.shard, *self.shards] if self.shard else list(self.shards)


def read_results(path: Path, hint: str = "name a file that `envbuild matrix --build` wrote") -> ResultsFile:
    """Read a results file or a gate's file."""

    def parse(document: dict[str, Any]) -> ResultsFile:
        return ResultsFile.model_validate({**document, "gate": document if "candidates" in document else None})

    return read_document(path, parse, kind="a results file", newest_format=FORMAT, hint=hint)


def results_document(cells: Iterable[CellResult], shard: StoredShard | None = None) -> dict[str, Any]:
    """Return the JSON document of a matrix's cells."""
    shard_entry = {"shard": shard.model_dump(mode="json")} if shard else {}
    return {"format": FORMAT, "envbuild": __version__, **shard_entry, "cells": [cell.document() for cell in cells]}


def write_results(path: Path, results: ResultsFile) -> None:
    """Write a matrix's results."""
    document = results_document(results.cells, results.shard)
    if results.former_cells:
        document["former_cells"] = [cell.document() for cell in results.former_cells]
    write_text(path, json.dumps(document, indent=1) + "\n")


def cells_in(files: Iterable[ResultsFile]) -> list[CellResult]:
    """Return the cells of several files, not yet merged."""
    return [cell for file in files for cell in file.cells]


def shards_in(files: Iterable[ResultsFile]) -> list[StoredShard]:
    """Return the distinct shards of several files."""
    return list(dict.fromkeys(shard for file in files for shard in file.all_shards))


def gaps_in(files: Sequence[ResultsFile]) -> list[str]:
    """Describe each way in which the shards among these files fall short of a whole matrix."""
    tested = {cell.id for cell in merge(cells_in(files)) if cell.status != "planned"}
    splits: dict[tuple[int, str], dict[int, StoredShard]] = {}  # by count and fingerprint, and then by index
    for shard in shards_in(files):
        splits.setdefault((shard.count, shard.split), {})[shard.index] = shard
    seen = {(shard.count, shard.index) for shard in shards_in(files)}
    gaps = []
    for (count, _), shards in splits.items():
        for index in range(1, min(count, _MOST_SHARDS) + 1):
            if index not in shards:
                problem = "ran on another matrix or lock" if (count, index) in seen else "is missing"
                gaps.append(f"shard {index}/{count} {problem}")
            elif untested := [cell_id for cell_id in shards[index].cells if cell_id not in tested]:
                gaps.append(f"shard {index}/{count} did not test {', '.join(first_few(untested, 2).splitlines())}")
    return list(dict.fromkeys(gaps))
