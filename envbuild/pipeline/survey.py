"""What a run has to do, found out before any of it is done. --dry-run stops here."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from envbuild.errors import MachineError, first_few
from envbuild.evidence import Run
from envbuild.files import human_size
from envbuild.images.builder import find_cell_blueprint, recipe_of
from envbuild.images.disk import DiskNeeds, Estimator
from envbuild.images.loader import Built
from envbuild.pipeline.steps import Steps
from envbuild.records import reaches
from envbuild.release.tags import immutable_tag
from envbuild.solver.model import Cell


class Survey:
    def __init__(self, steps: Steps, cells: Sequence[Cell]) -> None:
        self.steps, self.cells, self.lock = steps, cells, steps.builder.lock
        options, builder = steps.options, steps.builder
        self.ready: list[tuple[Cell, Built | None]] = []  # nothing to build: it is built, staged, or has an obstacle
        self.settled: dict[str, Run] = {}  # dropped under a budget, with nothing left to do
        unbuilt = []
        for cell in cells:
            built = None
            if options.source or steps.obstacle(cell) or (built := builder.find(cell)):
                self.ready.append((cell, built))
            elif options.budget and (run := self._standing(cell)) and self._is_pushed(cell, run):
                self.settled[cell.id] = run
            else:
                unbuilt.append(cell)
        self.estimator = Estimator(self.lock, unbuilt, builder.loader, options.at_once)
        self.batches = self.estimator.batches(unbuilt, options.budget)

    @functools.cached_property
    def needs(self) -> list[DiskNeeds]:
        return list(map(self.estimator.needs, self.batches))

    def check_means(self) -> None:
        """Raises for what is sure to be lacking."""
        builder = self.steps.builder
        for batch in self.batches:
            for cell in batch:
                builder.bases.check_means(cell.chosen.image)
        if builder.bases.offline and (absent := sorted(self.estimator.absent, key=lambda file: -file.size)):
            what = f"the cache lacks {human_size(sum(file.size for file in absent))} of files, and --offline was given"
            why = first_few([file.filename for file in absent], 5)
            raise MachineError(what, why, "run once without --offline, or choose other cells with --only")

    def _standing(self, cell: Cell) -> Run | None:
        """The run that would be reused once the image had been built."""
        steps = self.steps
        if not (blueprint := find_cell_blueprint(cell, self.lock)):
            return None
        if steps.device.kind == "gpu":
            if not (base := steps.builder.loader.find(steps.builder.bases.blueprint(cell.chosen.image))):
                return None
            steps.identify(base.id)
        return steps.ledger.earlier_run(cell, blueprint.config_digest, steps.plan(cell)[0])

    def _is_pushed(self, cell: Cell, run: Run) -> bool:
        staging, publisher, row = self.steps.staging, self.steps.publisher, self.steps.ledger.outcomes[cell.id].row
        if run.status == "failed":
            return True
        if staging and not staging.find(cell.id, recipe_of(cell, self.lock), run.config_digest or ""):
            return False
        if publisher and reaches(row.status, publisher.level):
            return publisher.registry.manifest(immutable_tag(row, publisher.level)) is not None
        return True

    def json(self) -> dict[str, Any]:
        shares, before = {}, set[object]()
        for batch, needs in zip(self.batches, self.needs, strict=True):
            for cell in batch:  # what the batch before needed too is still there
                files = self.estimator.absent.intersection(self.lock.files_of(cell.id)) - before
                shares[cell.id] = sum(file.size for file in files), needs.shares[cell.id][1]
                before |= files
            before = {file for cell in batch for file in self.lock.files_of(cell.id)}
        cells = [
            {
                "id": cell.id,
                "download_bytes": shares.get(cell.id, (0, 0))[0],
                "build": cell.id in shares,
                "build_bytes": shares.get(cell.id, (0, 0))[1],
                "run": self.steps.options.smoke and not self._standing(cell),
            }
            for cell in self.cells
        ]
        return {
            **{
                key: sum(share[at] for share in shares.values())
                for at, key in enumerate(("download_bytes", "build_bytes"))
            },
            "disk_bytes": max((needs.total for needs in self.needs), default=0),
            "batches": [[cell.id for cell in batch] for batch in self.batches],
            "cells": cells,
        }
