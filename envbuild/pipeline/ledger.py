"""The results of a matrix while it runs: which earlier runs still count, and each new one, written as it ends."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from envbuild.evidence import Run, still_standing
from envbuild.files import fingerprint
from envbuild.images.builder import find_cell_blueprint, recipe_of
from envbuild.images.render import parent_of
from envbuild.lock.state import is_current, needs_digest
from envbuild.records import Contents, Row, StoredFile, StoredSource, StoredTarget
from envbuild.results import Outcome, read_results, write_results
from envbuild.solver.model import Cell
from envbuild.solver.supply import is_compiled_for
from envbuild.suite.plan import Plan, standard_of, subject_of
from envbuild.versions import dotted
from envbuild.workspace import Workspace


class Ledger:
    def __init__(self, workspace: Workspace, path: Path, rerun: bool) -> None:
        self.workspace, self.path, self.rerun = workspace, path, rerun
        self.project, self.lock, self.solver = workspace.project, workspace.lock, workspace.project.solver()
        self._standards: dict[str, str | None] = {}
        self._shard = workspace.stored_shard()
        stored = read_results(path)
        self.outcomes = {cell.id: self._carried_over(cell, stored.get(cell.id)) for cell in workspace.cells}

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
        """Earlier runs count for as long as the recipe and what is asked of it stay the same."""
        outcome = Outcome(cell, overruled=self.workspace.overruled(cell))
        if stored and not cell.reasons and (standard := self.standard(cell)):
            targets = {None, *(StoredTarget(**target.json()).label for target in cell.serves)}
            runs = tuple(
                run if run.target in targets else run.model_copy(update={"target": None})
                for run in stored.runs
                if run.standard == standard and (run.gpu or run.target in targets)
            )
            if runs or self._is_present_image(cell, stored):
                return replace(self._described(outcome), runs=runs, image=stored.image, staged=stored.staged)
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
        """With no run, only the image is new. With no image, the run says why."""
        outcome = self.outcomes[cell.id]
        if run is None:
            runs = [it for it in outcome.runs if it.config_digest == config_digest and not it.error]
        else:
            runs = still_standing(outcome.runs, run, config_digest, self.rerun)
        image = image or (outcome.image if runs else None)
        outcome = self._described(outcome) if config_digest else outcome
        staged = outcome.staged if image == outcome.image else None
        self._set(replace(outcome, image=image, runs=(*runs, *filter(None, [run])), staged=staged))

    def record_staged(self, cell: Cell, reference: str | None) -> None:
        self._set(replace(self.outcomes[cell.id], staged=reference))

    def _set(self, outcome: Outcome) -> None:
        if outcome != self.outcomes[outcome.cell.id]:
            self.outcomes[outcome.cell.id] = outcome
            self.write()

    def write(self) -> None:
        write_results(self.path, list(self.outcomes.values()), self._shard)


def log_name(cell: Cell, run: Run) -> str:
    where = "".join(filter(str.isalnum, run.target or run.gpu or run.device)).lower()[:60]
    where += f"-{run.driver}" if run.driver and run.driver.replace(".", "").isdigit() else ""
    return f"{cell.id}.{where}{f'-x{run.gpu_count}' * (run.gpu_count > 1)}{'.error' * (run.status == 'error')}.log"
