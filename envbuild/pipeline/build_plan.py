"""Finds out what the main job has to do, before any of it is done. --dry-run stops here."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from envbuild.errors import MachineError, first_few
from envbuild.images.built_wheels import downloads_of
from envbuild.images.disk import DiskNeeds, Estimator, check_disk
from envbuild.images.keys import find_cell_blueprint, image_fingerprint
from envbuild.images.loader import Built
from envbuild.lock.file import LockedFile
from envbuild.pipeline.recorder import ResultsRecorder
from envbuild.pipeline.steps import CellSteps
from envbuild.pipeline.tester import Tester
from envbuild.release.tags import immutable_tag
from envbuild.results.cell import reaches
from envbuild.results.run import Run
from envbuild.runners.base import ImageUnderTest
from envbuild.solver.model import Cell
from envbuild.util.files import human_size


@dataclass(frozen=True, kw_only=True)
class CellForecast:
    """What one cell would add to the job."""

    id: str
    download_bytes: int
    build: bool
    build_bytes: int
    run: bool


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What `matrix --build` would do. Download sizes are exact, and the others are estimates."""

    download_bytes: int
    build_bytes: int
    disk_bytes: int  # the most that any one batch needs
    batches: list[list[str]]
    cells: list[CellForecast]
    obstacle: str | None  # what would stop the job


class BuildPlan:
    """Sorts cells into those that are ready to test, those that need nothing, and batches of those to build."""

    def __init__(self, steps: CellSteps, tester: Tester, recorder: ResultsRecorder, cells: Sequence[Cell]) -> None:
        self._steps = steps
        self._tester = tester
        self._recorder = recorder
        self._cells = cells
        self._lock = steps.selection.lock
        self.ready: list[tuple[Cell, Built | None]] = []  # nothing to build: it is built, is staged, or can't be built
        self.settled: list[tuple[Cell, list[Run]]] = []  # dropped under a disk budget, with nothing left to do
        unbuilt = []
        for cell in cells:
            if steps.options.source or steps.build_blocker(cell):
                self.ready.append((cell, None))
            elif built := steps.builder.find(cell):
                self.ready.append((cell, built))
            elif runs := self._settling_runs(cell):
                self.settled.append((cell, runs))
            else:
                unbuilt.append(cell)
        self.estimator = Estimator(self._lock, unbuilt, steps.builder.loader, steps.builds_at_once)
        self.batches = self.estimator.batches(unbuilt, steps.options.budget)

    @functools.cached_property
    def needs(self) -> list[DiskNeeds]:
        """The disk that each batch takes."""
        return [self.estimator.needs(batch) for batch in self.batches]

    def check_prerequisites(self) -> None:
        """Raise MachineError for whatever is sure to be lacking."""
        for batch in self.batches:
            for cell in batch:
                self._steps.builder.check_prerequisites(cell.chosen.image)
        absent = sorted(self.estimator.absent, key=lambda file: -file.size)
        if absent and self._steps.options.offline:
            what = f"the cache lacks {human_size(sum(file.size for file in absent))} of files, and --offline was given"
            why = first_few([file.filename for file in absent], 5)
            raise MachineError(what, why, "run once without --offline, or choose other cells with --only")

    def _settling_runs(self, cell: Cell) -> list[Run]:
        """Return the runs that spare a dropped cell from being built again, if it needs no test and no push."""
        options = self._steps.options
        if not options.budget or not options.smoke or self._tester.runner.needs_registry:
            return []
        runs = self._standing_runs(cell)
        if not runs:
            return []
        has_failed = any(run.status == "failed" for run in runs)
        return runs if has_failed or self._is_pushed(cell, runs[0].config_digest) else []

    def _standing_runs(self, cell: Cell) -> list[Run]:
        """Return the runs that would be reused once the cell's image had been built."""
        blueprint = find_cell_blueprint(cell, self._lock)
        if blueprint is None:
            return []
        probe = None  # an image to start, so that the runner can identify its GPUs
        if self._tester.runner.device.kind == "gpu":
            builder = self._steps.builder
            base = builder.loader.find(builder.bases.blueprint(cell.chosen.image))
            if base is None:
                return []
            probe = ImageUnderTest(reference=base.id, config_digest=base.config_digest)
        return self._tester.standing_runs(cell, blueprint.config_digest, probe)

    def _is_pushed(self, cell: Cell, config_digest: str | None) -> bool:
        """Tell whether an image is already staged and published, as far as either was asked for."""
        staging = self._steps.staging
        publisher = self._steps.publisher
        if staging and not staging.find(cell.id, image_fingerprint(cell, self._lock), config_digest or ""):
            return False
        result = self._recorder.results[cell.id]
        if publisher and reaches(result.status, publisher.level):
            return publisher.registry.manifest(immutable_tag(result, publisher.level)) is not None
        return True

    def forecast(self) -> Forecast:
        """Return what carrying out this plan would download, build and run."""
        downloads = self._downloads_by_cell()
        layer_bytes = self._layer_bytes_by_cell()
        cells = [
            CellForecast(
                id=cell.id,
                download_bytes=downloads.get(cell.id, 0),
                build=cell.id in layer_bytes,
                build_bytes=layer_bytes.get(cell.id, 0),
                run=self._steps.options.smoke and not self._standing_runs(cell),
            )
            for cell in self._cells
        ]
        return Forecast(
            download_bytes=sum(downloads.values()),
            build_bytes=sum(layer_bytes.values()),
            disk_bytes=max((needs.total for needs in self.needs), default=0),
            batches=[[cell.id for cell in batch] for batch in self.batches],
            cells=cells,
            obstacle=self._obstacle(),
        )

    def _layer_bytes_by_cell(self) -> dict[str, int]:
        """Return the bytes of new layers that each cell adds, for the cells that have to be built."""
        layer_bytes = {}
        for batch, needs in zip(self.batches, self.needs, strict=True):
            for cell in batch:
                _, layer_bytes[cell.id] = needs.shares[cell.id]
        return layer_bytes

    def _downloads_by_cell(self) -> dict[str, int]:
        """Return the bytes that each cell is the first to need. What the batch before needed too is still there."""
        downloads = {}
        at_hand: set[LockedFile] = set()
        for batch in self.batches:
            for cell in batch:
                files = self.estimator.absent.intersection(downloads_of(cell, self._lock)) - at_hand
                downloads[cell.id] = sum(file.size for file in files)
                at_hand |= files
            at_hand = {file for cell in batch for file in downloads_of(cell, self._lock)}
        return downloads

    def _obstacle(self) -> str | None:
        """Say what would stop the job before its first build, if anything would."""
        try:
            self.check_prerequisites()
            if self.batches:
                check_disk(self.needs, self._steps.builder.engine.data_folder)
        except MachineError as error:
            return error.described
        return None
