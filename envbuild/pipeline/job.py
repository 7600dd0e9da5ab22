"""Takes the cells through their steps, overlapped, and batch by batch where the disk has a budget."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

from envbuild import running
from envbuild.errors import MachineError
from envbuild.evidence import Run
from envbuild.files import cache_dir, human_size
from envbuild.images.disk import check_disk
from envbuild.images.packages import package_layers
from envbuild.images.sharing import spread_order
from envbuild.leftovers import find_leftovers
from envbuild.lock.file import python_of
from envbuild.net.fetch import Fetcher
from envbuild.pipeline.budget import Budget
from envbuild.pipeline.lanes import Lanes
from envbuild.pipeline.steps import Attempt, Steps
from envbuild.pipeline.survey import Survey
from envbuild.solver.model import Cell, glibc_of
from envbuild.turns import alone


class Job:
    def __init__(self, steps: Steps, fetcher: Fetcher, logs: Path) -> None:
        self.steps, self.fetcher, self.logs = steps, fetcher, logs
        self.options, self.builder, self.ledger, self.progress = (
            steps.options,
            steps.builder,
            steps.ledger,
            steps.progress,
        )
        self.lock, self.engine = self.builder.lock, self.builder.engine
        on_gpus = max(steps.device.count, self.options.at_once)
        self.lanes = Lanes({"build": self.options.at_once, "test": on_gpus, "push": self.options.at_once})
        self.budget = Budget(self.builder, fetcher, self.ledger.path)
        self.runs: dict[str, Run] = {}  # what this invocation found or reused for each cell
        self.reused = 0
        self.dropped: set[str] = set()

    def run(self, cells: Sequence[Cell]) -> None:
        try:
            self._run(cells)
        except BaseException:
            self._abandon()
            raise

    def _run(self, cells: Sequence[Cell]) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        if self.options.budget:
            with self._building():
                self.budget.drop([cell for cell in cells if cell.id not in self.ledger.workspace.faults])
        survey = Survey(self.steps, cells)
        survey.check_means()
        if survey.batches:
            self._announce(survey)
        self.runs |= survey.settled
        self.reused += len(survey.settled)
        self.dropped.update(survey.settled)
        for cell, built in survey.ready:
            self._start(Attempt(cell, self._draft(cell), built))
        self.builder.expect([cell for batch in survey.batches for cell in batch])
        for batch, following in zip(survey.batches, [*survey.batches[1:], []], strict=False):
            self._run_batch(survey, batch, following)
        self.lanes.finish()
        self.budget.close()
        if survey.batches:
            self._sweep()

    def _announce(self, survey: Survey) -> None:
        needs = survey.needs
        room = check_disk(needs, self.engine.data_folder)
        batches = f" in {len(needs)} batches" * (len(needs) > 1)
        self.progress.say(f"{human_size(sum(it.downloads for it in needs))} to download{batches}. {room}")

    def _abandon(self) -> None:
        self.lanes.cancel()
        self.fetcher.close()
        self.engine.stop()
        self.lanes.await_threads(5)
        self._sweep()

    def _sweep(self) -> None:
        """The steps of a Dockerfile that failed, and any load of a killed run that the engine finished late."""

        def is_over(mark: str) -> bool:
            return mark.startswith(running.name()) or running.has_ended(mark)

        with contextlib.suppress(MachineError, OSError):
            find_leftovers(self.engine, is_over).remove(self.engine)

    def _building(self) -> contextlib.AbstractContextManager[bool]:
        """One process at a time, since a load leaves out the layers that other images hold."""
        return alone(cache_dir() / "build.lock", self.progress, "building")

    def _draft(self, cell: Cell) -> Path:
        draft = self.logs / f"{cell.id}.running.log"
        draft.unlink(missing_ok=True)
        return draft

    def _run_batch(self, survey: Survey, batch: Sequence[Cell], following: Sequence[Cell]) -> None:
        by_id = {cell.id: cell for cell in batch}
        cells = [by_id[name] for name in spread_order({name: survey.estimator.stacks[name] for name in by_id})]
        for cell in cells:
            files = [file for each in package_layers(self.lock, cell.id).values() for file in each]
            self.fetcher.request(files, cell.chosen, python_of(files), glibc_of(cell))
        with self._building() as waited:
            if waited:  # that run may have been killed
                find_leftovers(self.engine).remove(self.engine)
            self.builder.loader.look_again()
            found = {cell.id: self.builder.find(cell) for cell in cells}  # another run may have built some since
            if self.options.budget:
                self.budget.bring([cell for cell in cells if not found[cell.id]], survey.estimator.absent)
            for cell in cells:
                self._start(Attempt(cell, self._draft(cell), found[cell.id]))
            self.lanes.finish("build")
            self.builder.release(but_for=following)
        if following:
            self.lanes.finish()
            with self._building():
                self.dropped.update(self.budget.drop(batch, following))

    def _start(self, attempt: Attempt) -> None:
        if not attempt.built:  # on this thread, where an interrupt reaches mmdebstrap and apt
            self.steps.base(attempt)
        if attempt.run:
            self._tested(attempt)
        else:
            self.lanes.start("build", functools.partial(self.steps.image, attempt), self._built)

    def _built(self, attempt: Attempt) -> None:
        if attempt.built and not attempt.run and self.options.smoke:
            self.lanes.start("test", functools.partial(self.steps.test, attempt), self._tested)
        else:
            self._tested(attempt)

    def _tested(self, attempt: Attempt) -> None:
        cell, run = attempt.cell, attempt.run
        is_new = run is not None and not run.log
        if run and is_new:
            log = attempt.draft.replace(self.ledger.log_path(cell, run, self.logs))
            run = run.model_copy(update={"log": str(log), "standard": self.ledger.standard(cell)})
        else:
            attempt.draft.unlink()
            self.reused += run is not None
        self._record(attempt, run)
        if attempt.staged:
            self.ledger.record_staged(cell, attempt.staged)
        if run and is_new:
            self.progress.say(f"{cell.id}: {run.status}" + f" (log: {run.log})" * (run.status in ("failed", "error")))
        outcome = self.ledger.outcomes[cell.id]
        failed = run.status == "failed" if run else outcome.status == "failed" and not self.options.on_cluster
        if attempt.built and not failed and (self.options.stage or self.options.publish):
            pushing = functools.partial(self.steps.push, attempt, outcome.row)
            self.lanes.start("push", pushing, functools.partial(self._pushed, attempt))

    def _pushed(self, attempt: Attempt, fault: Run | None) -> None:
        if fault:
            self._record(attempt, fault)
        if attempt.staged:
            self.ledger.record_staged(attempt.cell, attempt.staged)

    def _record(self, attempt: Attempt, run: Run | None) -> None:
        digest = attempt.built.config_digest if attempt.built else None
        self.ledger.record(attempt.cell, digest and self.builder.name(attempt.cell, digest), digest, run)
        if run:
            self.runs[attempt.cell.id] = run
