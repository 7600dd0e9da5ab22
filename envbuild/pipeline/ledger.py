"""The results of a matrix while it runs: which earlier runs still count, and each new one, written as it ends."""

from __future__ import annotations

import itertools
from dataclasses import replace
from pathlib import Path

from envbuild.evidence import Run
from envbuild.files import fingerprint
from envbuild.history import History
from envbuild.images.builder import REPOSITORY, find_cell_blueprint, recipe_of
from envbuild.images.render import parent_of
from envbuild.lock.state import is_current, needs_digest
from envbuild.records import Contents, Row, StoredFile, StoredSource, StoredTarget
from envbuild.results import Outcome, read_results, write_results
from envbuild.solver.model import Cell
from envbuild.solver.supply import is_compiled_for
from envbuild.suite import plan as suite_plan
from envbuild.suite.plan import Plan, standard_of, subject_of
from envbuild.versions import dotted
from envbuild.workspace import Workspace


class Ledger:
    def __init__(self, workspace: Workspace, path: Path, rerun: bool, repository: str = REPOSITORY) -> None:
        """`repository` is the name under which the engine has the cells' images."""
        self.workspace, self.path, self.rerun = workspace, path, rerun
        self.project, self.lock, self.solver = workspace.project, workspace.lock, workspace.project.solver()
        self._repository = repository
        self._standards: dict[str, str | None] = {}
        self._shard = workspace.stored_shard()
        stored = read_results(path)
        self.outcomes = {cell.id: self._carried_over(cell, stored.get(cell.id)) for cell in workspace.cells}
        self._former = [
            row for row in stored.values() if row.id not in self.outcomes and (row.runs or row.outdated_runs)
        ]

    def standard(self, cell: Cell) -> str | None:
        """Of the image's recipe and of what is asked of it."""
        if cell.id not in self._standards:
            base, self._standards[cell.id] = cell.chosen.image.base, None
            if is_current(self.lock, cell, self.project) and (base in self.lock.bases or not needs_digest(base)):
                asked = standard_of(subject_of(cell, self.project.suite), self.project.suite)
                self._standards[cell.id] = fingerprint(recipe_of(cell, self.lock), asked)[:32]
        return self._standards[cell.id]

    def inputs(self, cell: Cell, config_digest: str, plan: Plan) -> str:
        return fingerprint(config_digest, self.standard(cell), plan.circumstances)[:32]

    def earlier_run(self, cell: Cell, config_digest: str, plan: Plan) -> Run | None:
        """One that this plan would only repeat. Without a GPU's name and driver there is no telling."""
        known = plan.device.kind == "cpu" or plan.device.gpus
        return self.run_with(cell, self.inputs(cell, config_digest, plan)) if known else None

    def run_with(self, cell: Cell, inputs: str) -> Run | None:
        runs = () if self.rerun else self.outcomes[cell.id].runs
        return next((it for it in runs if it.inputs == inputs and it.log and not it.error), None)

    def _carried_over(self, cell: Cell, stored: Row | None) -> Outcome:
        """Return the cell with its stored runs. Those count for as long as its standard stays the same."""
        outcome = Outcome(cell, overruled=self.workspace.overruled(cell))
        if stored is None:
            return outcome
        standard = None if cell.reasons else self.standard(cell)
        history = History(stored.runs, stored.outdated_runs).for_standard(standard, suite_plan.suite_version())
        history = _for_targets(history, cell)
        outcome = replace(outcome, runs=history.current, outdated_runs=history.outdated)
        digest = next((run.config_digest for run in history.current if run.config_digest), None)
        if digest and digest != stored.config_digest:  # an edit was undone, and an earlier image is the cell's again
            return replace(self._described(outcome), image=f"{self._repository}:{cell.id}-{digest[7:19]}")
        if history.current or (standard and self._is_present_image(cell, stored)):
            return replace(self._described(outcome), image=stored.image, staged=stored.staged)
        return outcome

    def _is_present_image(self, cell: Cell, stored: Row) -> bool:
        """For one that was built and not tested."""
        blueprint = find_cell_blueprint(cell, self.lock) if stored.image and not stored.runs else None
        return bool(blueprint and stored.image and stored.image.endswith(f"-{blueprint.config_digest[7:19]}"))

    def _described(self, outcome: Outcome) -> Outcome:
        """With what a certificate needs, so that publishing takes neither the matrix nor the lock."""
        if outcome.contents:
            return outcome
        cell, base = outcome.cell, outcome.cell.chosen.image.base
        files = tuple(StoredFile(filename=it.filename, **it.model_dump()) for it in self.lock.files_of(cell.id))
        sources = tuple(
            StoredSource(name=it.name, sha256=it.sha256 or None, commit=it.commit or None)
            for it in cell.chosen.image.sources
        )
        base = parent_of(cell.chosen.image, self.lock) if needs_digest(base) else base
        architectures = tuple(dotted(it) for it in self.solver.architectures(cell.chosen) if is_compiled_for(cell, it))
        return replace(outcome, contents=Contents(base=base, files=files, sources=sources), architectures=architectures)

    def record(self, cell: Cell, image: str | None, config_digest: str | None, run: Run | None) -> None:
        """Record a cell's image, a run, or both. Where there is no image, the run says why."""
        outcome = self.outcomes[cell.id]
        history = self._history_with(cell, config_digest, run)
        if image is None and any(kept.config_digest for kept in history.current):
            image = outcome.image
        staged = outcome.staged if image == outcome.image else None
        outcome = self._described(outcome) if config_digest else outcome
        self._set(replace(outcome, image=image, runs=history.current, outdated_runs=history.outdated, staged=staged))

    def _history_with(self, cell: Cell, config_digest: str | None, run: Run | None) -> History:
        outcome = self.outcomes[cell.id]
        history = History(outcome.runs, outcome.outdated_runs)
        if config_digest:
            history = history.for_image(config_digest, self.standard(cell))
        if run is None or run in history.current:
            return history.without_faults()
        return history.with_run(run, any_driver=self.rerun)

    def log_path(self, cell: Cell, run: Run, folder: Path) -> Path:
        """Return a path for a new run's log that is not the log of any run which will be kept."""
        history = self._history_with(cell, run.config_digest, run)
        taken = {Path(kept.log).name for kept in (*history.current, *history.outdated) if kept.log}
        stem = _log_stem(cell, run)
        names = itertools.chain([f"{stem}.log"], (f"{stem}.{number}.log" for number in itertools.count(2)))
        return folder / next(name for name in names if name not in taken)

    def record_staged(self, cell: Cell, reference: str | None) -> None:
        self._set(replace(self.outcomes[cell.id], staged=reference))

    def _set(self, outcome: Outcome) -> None:
        if outcome != self.outcomes[outcome.cell.id]:
            self.outcomes[outcome.cell.id] = outcome
            self.write()

    def write(self) -> None:
        write_results(self.path, list(self.outcomes.values()), self._shard, self._former)


def _for_targets(history: History, cell: Cell) -> History:
    """Adjust the runs that a cluster made for a target which the cell no longer has."""
    targets = {None, *(StoredTarget(**target.json()).label for target in cell.serves)}
    for run in history.current:
        if run.target not in targets and not run.gpu:  # nothing tells what hardware it ran on
            history = history.without(run, "settings")
    current = (run if run.target in targets else run.model_copy(update={"target": None}) for run in history.current)
    return History(tuple(current), history.outdated)


def _log_stem(cell: Cell, run: Run) -> str:
    where = "".join(filter(str.isalnum, run.target or run.gpu or run.device)).lower()[:60]
    where += f"-{run.driver}" if run.driver and run.driver.replace(".", "").isdigit() else ""
    return f"{cell.id}.{where}{f'-x{run.gpu_count}' * (run.gpu_count > 1)}{'.error' * (run.status == 'error')}"
