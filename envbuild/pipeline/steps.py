"""What is done to one cell: getting its image, testing it and pushing it. Each step may run on any thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from envbuild.device import Device, identified
from envbuild.errors import BuildError, EnvbuildError, MachineError, as_machine_error
from envbuild.evidence import Check, Run
from envbuild.images.builder import Builder, find_cell_blueprint, recipe_of
from envbuild.images.loader import Built
from envbuild.pipeline.ledger import Ledger
from envbuild.pipeline.options import Options
from envbuild.progress import Progress
from envbuild.records import Row
from envbuild.release.certificate import RefusedError
from envbuild.release.publish import Publisher
from envbuild.release.staging import Staging
from envbuild.solver.model import Cell
from envbuild.suite.cifar import Dataset
from envbuild.suite.placement import place, reserved
from envbuild.suite.plan import Plan, subject_of
from envbuild.suite.required import BUILD
from envbuild.suite.runner import Candidate, concluded, run_in_image


@dataclass
class Attempt:
    """One cell on its way through the steps."""

    cell: Cell
    draft: Path  # its log, until the run has a name
    built: Built | None = None
    staged: str | None = None
    run: Run | None = None


@dataclass
class Steps:
    options: Options
    builder: Builder
    ledger: Ledger
    device: Device
    dataset: Dataset
    staging: Staging | None
    publisher: Publisher | None
    progress: Progress

    def __post_init__(self) -> None:
        self.engine, self.project = self.builder.engine, self.ledger.project
        self._identifying, self._identified = threading.Lock(), False

    @contextlib.contextmanager
    def _logged(self, attempt: Attempt) -> Iterator[IO[bytes]]:
        """A fault inside becomes the attempt's run."""
        attempt.draft.touch()
        with attempt.draft.open("r+b") as log:
            log.seek(0, 2)
            try:
                with as_machine_error():
                    yield log
            except BuildError as error:
                failure = Check(name=BUILD, status="fail", detail=described(error))
                attempt.run = concluded(Run(device=self.device.kind, checks=(failure,)), log)
            except MachineError as error:
                attempt.run = concluded(Run(device=self.device.kind, error=described(error)), log)

    def obstacle(self, cell: Cell) -> MachineError | None:
        """What keeps this host from building it, known before any download."""
        if fault := self.ledger.workspace.faults.get(cell.id):
            return fault
        try:
            if not (self.options.source or find_cell_blueprint(cell, self.builder.lock)):
                self.builder.additions.check_means(cell.chosen.image)
        except MachineError as error:
            return error
        return None

    def base(self, attempt: Attempt) -> Attempt:
        with self._logged(attempt) as log:
            if fault := self.obstacle(attempt.cell):
                raise fault
            if not self.options.source:
                self.builder.bases.get(attempt.cell.chosen.image, log)
        return attempt

    def image(self, attempt: Attempt) -> Attempt:
        cell, built = attempt.cell, attempt.built
        with self._logged(attempt) as log:
            if self.staging and self.options.source:
                built, attempt.staged = self.staging.get(cell.id, recipe_of(cell, self.builder.lock))
            built = built or self.builder.build(cell, log)
            attempt.built = None
            self.builder.adopt(cell, built)
            attempt.built = built
        return attempt

    def identify(self, image: str) -> None:
        with self._identifying:
            if not self._identified:
                self.device, self._identified = identified(self.device, self.engine, image), True

    def plan(self, cell: Cell) -> tuple[Plan, str | None]:
        device, note = place(cell, self.device, self.project)
        return Plan(subject_of(cell, self.project.suite), self.project.suite, device, self.dataset), note

    def test(self, attempt: Attempt) -> Attempt:
        cell, built = attempt.cell, attempt.built
        assert built
        with self._logged(attempt) as log:
            self.identify(built.id)
            plan, note = self.plan(cell)
            if note:
                self.progress.say(f"{cell.id}: {note}")
            attempt.run = self.ledger.earlier_run(cell, built.config_digest, plan)
            if not attempt.run:
                inputs, candidate = (
                    self.ledger.inputs(cell, built.config_digest, plan),
                    Candidate(built.id, built.config_digest),
                )
                with reserved(plan.device, self.device, self.progress) as device:
                    title = f"test {cell.id} on {device}"
                    run = run_in_image(self.engine, candidate, replace(plan, device=device), log, self.progress, title)
                attempt.run = run.model_copy(update={"inputs": None if may_be_the_hosts_doing(run, plan) else inputs})
        return attempt

    def push(self, attempt: Attempt, row: Row) -> Run | None:
        """A push that fails is an error beside the run, which still stands."""
        cell, built = attempt.cell, attempt.built
        assert built and row.image
        try:
            with as_machine_error():
                if self.staging and self.options.stage:
                    recipe = recipe_of(cell, self.builder.lock)
                    attempt.staged = self.staging.put(cell.id, recipe, built.config_digest, row.image)
                if self.publisher and not (attempt.run and attempt.run.error):
                    with contextlib.suppress(RefusedError):  # the end of the run tells why
                        self.publisher.put(row.model_copy(update={"staged": attempt.staged or row.staged}))
        except MachineError as error:
            return Run(device=self.device.kind, error=described(error))
        return None


def may_be_the_hosts_doing(run: Run, plan: Plan) -> bool:
    """Such a failure counts, but is run again next time: the host may have had other work that took the room."""
    killed = not plan.settings.memory and any("OOM kill" in check.detail for check in run.failures)
    return killed or any(finding.cause == "disk-full" for finding in run.diagnosis)


def described(error: EnvbuildError) -> str:
    return str(error) + (f" (try: {error.hint})" if error.hint else "")
