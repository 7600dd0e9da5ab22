"""The results file, which is also what `matrix --json` prints."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envbuild import __version__
from envbuild.evidence import Run, Status, cell_status
from envbuild.files import write_text
from envbuild.records import FORMAT, Contents, Row, StoredTarget, read_rows
from envbuild.shards import StoredShard
from envbuild.solver.model import Cell, Reason


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    image: str | None = None
    runs: tuple[Run, ...] = ()
    overruled: tuple[Reason, ...] = ()  # what would have rejected it, but for --ignore-rule
    staged: str | None = None  # where a registry has the image, by digest
    contents: Contents | None = None
    architectures: tuple[str, ...] = ()
    outdated_runs: tuple[Run, ...] = ()

    @property
    def status(self) -> Status:
        return "rejected" if self.cell.reasons else cell_status(self.runs) if self.runs else "planned"

    def json(self) -> dict[str, Any]:
        document = self.cell.json()
        certified = [run for run in self.runs if run.status == self.status == "certified"]
        for row in document["targets"]:
            row["certified"] = row["served"] and any(map(StoredTarget(**row).is_covered_by, certified))
        document["status"], document["image"] = self.status, self.image
        document["runs"] = [run.model_dump(mode="json") for run in self.runs]
        document["outdated_runs"] = [run.model_dump(mode="json") for run in self.outdated_runs]
        document["ignored_rules"] = [reason.json() for reason in self.overruled]
        if self.image and self.contents:
            document["staged"], document["architectures"] = self.staged, list(self.architectures)
            document["lock"] = self.contents.model_dump(mode="json")
        return document

    @property
    def row(self) -> Row:
        return Row.model_validate(self.json())


def results_document(outcomes: Sequence[Outcome], shard: StoredShard | None = None) -> dict[str, Any]:
    part = {"shard": shard.model_dump(mode="json")} if shard else {}
    return {"format": FORMAT, "envbuild": __version__, **part, "cells": [outcome.json() for outcome in outcomes]}


def read_results(path: Path) -> Mapping[str, Row]:
    """Return every stored cell by its id, with those that have left the matrix.

    A file that can't be read is an error, so that it is never written over.
    """
    if not path.exists():
        return {}
    hint = "move it away to start afresh, or name another with --results"
    return {row.id: row for section in ("former_cells", "cells") for row in read_rows(path, hint, section)}


def write_results(path: Path, outcomes: Sequence[Outcome], shard: StoredShard | None, former: Sequence[Row]) -> None:
    """Write the matrix's cells, and apart from them the `former` cells, which it no longer has."""
    document = results_document(outcomes, shard)
    if former:
        document["former_cells"] = [row.model_dump(mode="json") for row in former]
    write_text(path, json.dumps(document, indent=1) + "\n")
