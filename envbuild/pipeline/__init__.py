"""The main job: lock, download, build, test and record each cell. One cell's failure never stops the others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envbuild.device import Device
from envbuild.errors import MachineError
from envbuild.evidence import Run
from envbuild.images.disk import check_disk
from envbuild.pipeline.options import Options
from envbuild.pipeline.setup import Setup, set_up
from envbuild.pipeline.survey import Survey
from envbuild.progress import Progress
from envbuild.records import extras_order, order_of, reaches
from envbuild.release.publish import Entry
from envbuild.results import Outcome
from envbuild.solver.model import Cell
from envbuild.suite.cifar import Dataset
from envbuild.workspace import Workspace

__all__ = ["Options", "Summary", "build_matrix", "forecast"]


@dataclass(frozen=True)
class Summary:
    outcomes: Sequence[Outcome]  # of the selected cells
    attempts: Sequence[Run]  # what this invocation found or reused for the allowed ones
    device: Device
    dataset: Dataset | None
    results: Path
    reused: int
    dropped: Collection[str]  # cells whose images were not kept
    published: Sequence[Entry]
    first: Cell | None = None  # that passed, where only one was looked for


def build_matrix(workspace: Workspace, options: Options, progress: Progress) -> Summary:
    with set_up(workspace, options, progress, dry=False) as setup:
        ledger, job, fleet = setup.ledger, setup.job, setup.fleet

        def work(cells: Sequence[Cell]) -> dict[str, list[Run]]:
            if job:
                job.run(cells)
            runs = {name: [run] for name, run in job.runs.items()} if job else {}
            if fleet:  # the job has then only built and staged, so a run of its own is a fault
                fleet.run([cell for cell in cells if cell.id not in runs])
            return {**runs, **(fleet.runs if fleet else {})}

        first, runs = _first(workspace.allowed, work, setup) if options.first else (None, work(workspace.allowed))
        if workspace.has_work or not ledger.path.exists():  # a matrix with nothing to build is most likely mistyped
            ledger.write()
        outcomes = [ledger.outcomes[cell.id] for cell in workspace.selected]
        whole = [it for it in outcomes if it.runs and not any(run.error for run in runs.get(it.cell.id, ()))]
        rows = [it.row for it in whole if not options.first or (first and it.cell.id == first.id)]
        return Summary(
            outcomes,
            [run for cell in workspace.allowed for run in runs.get(cell.id, ())],
            job.steps.device if job and not fleet else setup.device,
            setup.dataset if workspace.allowed and options.smoke else None,
            ledger.path,
            sum(it.reused for it in (job, fleet) if it),
            job.dropped if job else set(ledger.outcomes),
            setup.publisher.publish(rows, {}) if setup.publisher else [],
            first,
        )


def _first(
    cells: Sequence[Cell], work: Callable[[Sequence[Cell]], Mapping[str, list[Run]]], setup: Setup
) -> tuple[Cell | None, Mapping[str, list[Run]]]:
    """Frameworks in the matrix's order, and of each the newest cells first."""
    names, runs = list(dict.fromkeys(cell.framework for cell in cells)), dict[str, list[Run]]()

    def newness(cell: Cell) -> tuple[object, ...]:
        order = order_of(cell.version, cell.cuda, cell.cudnn, cell.python)
        return -names.index(cell.framework), order, extras_order(cell.id)

    for cell in sorted(cells, key=newness, reverse=True):
        runs.update(work([cell]))
        statuses = [setup.ledger.outcomes[cell.id].status, *(run.status for run in runs[cell.id])]
        if all(reaches(status, "verified") for status in statuses):
            return cell, runs
    return None, runs


def forecast(workspace: Workspace, options: Options, progress: Progress) -> tuple[list[Outcome], dict[str, Any]]:
    """What `build_matrix` would do. It downloads no package, and writes neither the lock nor the results."""
    with set_up(workspace, options, progress, dry=True) as setup:
        workspace.require_locked()
        assert setup.job
        steps = setup.job.steps
        survey, obstacle = Survey(steps, workspace.allowed), None
        try:
            survey.check_means()
            if survey.batches:
                check_disk(survey.needs, steps.engine.data_folder)
        except MachineError as error:
            obstacle = f"{error} (try: {error.hint})"
        outcomes = [setup.ledger.outcomes[cell.id] for cell in workspace.selected]
        return outcomes, {**survey.json(), "obstacle": obstacle}
