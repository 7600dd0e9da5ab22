"""Does the slow work on one cell's image: getting it, and pushing it. Each step may run on any thread."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from envbuild.errors import BuildError, MachineError, as_machine_error
from envbuild.images.builder import Builder
from envbuild.images.emulation import require_runnable
from envbuild.images.keys import find_cell_blueprint, image_fingerprint
from envbuild.images.loader import Built
from envbuild.pipeline.options import MOST_AT_ONCE, BuildOptions
from envbuild.pipeline.selection import Selection
from envbuild.release.certificate import RefusedError
from envbuild.results.cell import CellResult
from envbuild.solver.model import Cell

if TYPE_CHECKING:
    from envbuild.release.publish import Publisher
    from envbuild.release.staging import Staging


@dataclass
class CellTask:
    """One cell on its way through the steps."""

    cell: Cell
    log: Path
    built: Built | None = None
    staged: str | None = None  # where a registry has its image, by digest
    fault: BuildError | MachineError | None = None  # what stopped its last step


@dataclass(frozen=True, kw_only=True)
class CellSteps:
    """The steps that a cell goes through.

    Each changes only the task that it is given, and returns that. The scheduler records what happened.
    """

    selection: Selection
    options: BuildOptions
    builder: Builder
    staging: Staging | None
    publisher: Publisher | None  # None unless each image is published as soon as it passes

    @property
    def builds_at_once(self) -> int:
        """How many cells are built at once.

        Loading layers is mostly waiting for the engine, so there may be more such builds than cores. That doesn't hold
        for the user's own steps or for compilers, and each further load counts against a disk budget.
        """
        options = self.options
        if options.jobs or options.budget or any(map(self.builder.runs_build_code, self.selection.allowed)):
            return options.at_once
        return MOST_AT_ONCE

    def build_blocker(self, cell: Cell) -> MachineError | None:
        """Return what keeps this host from building a cell, as far as that is known before any download."""
        if fault := self.selection.faults.get(cell.id):
            return fault
        is_made = self.options.source or find_cell_blueprint(cell, self.selection.lock)
        try:
            if not is_made or (self.options.smoke and self.options.runner == "docker"):
                require_runnable(self.builder.engine, cell.platform)
            if not is_made:
                self.builder.step_runner.check_prerequisites(cell.chosen.image)
        except MachineError as error:
            return error
        return None

    def make_base(self, task: CellTask) -> CellTask:
        """Make the base and the apt packages of a cell that has to be built."""
        with _logged(task) as log:
            if blocker := self.build_blocker(task.cell):
                raise blocker
            if not self.options.source:
                self.builder.provide_system(task.cell.chosen.image, log)
        return task

    def get_image(self, task: CellTask) -> CellTask:
        """Build a cell's image, or pull the staged one, unless it is at hand. Then give it the cell's tags."""
        cell = task.cell
        with _logged(task) as log:
            if self.staging and self.options.source:
                task.built, task.staged = self.staging.get(cell, image_fingerprint(cell, self.selection.lock))
            task.built = task.built or self.builder.build(cell, log)
            self.builder.adopt(cell, task.built)
        return task

    def push(self, task: CellTask, result: CellResult, may_publish: bool) -> CellTask:
        """Stage an image, and publish it if it has passed. Its moving tags are set at the end of the job."""
        assert task.built and result.image
        try:
            with as_machine_error():
                if self.staging and self.options.stage:
                    inputs = image_fingerprint(task.cell, self.selection.lock)
                    task.staged = self.staging.put(result, inputs, task.built.config_digest)
                if self.publisher and may_publish:
                    with contextlib.suppress(RefusedError):  # the end of the job tells why
                        self.publisher.put(result.model_copy(update={"staged": task.staged or result.staged}))
        except MachineError as error:
            task.fault = error
        return task


@contextlib.contextmanager
def _logged(task: CellTask) -> Iterator[IO[bytes]]:
    """Yield the task's log. A fault inside the block becomes the task's."""
    try:
        with as_machine_error(), task.log.open("a+b") as log:
            yield log
    except (BuildError, MachineError) as error:
        task.fault = error
