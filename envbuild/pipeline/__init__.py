"""The main job: lock, download, build, test and record each cell. One cell's failure never stops the others."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envbuild.device import ROUTES, Device, choose_device, gpus_for_building
from envbuild.engine import Engine
from envbuild.errors import MachineError
from envbuild.evidence import Run
from envbuild.images.builder import Builder
from envbuild.images.disk import check_disk
from envbuild.leftovers import find_leftovers
from envbuild.net.fetch import Fetcher
from envbuild.net.uv import Uv
from envbuild.pipeline.job import Job
from envbuild.pipeline.lanes import share_one_heap
from envbuild.pipeline.ledger import Ledger
from envbuild.pipeline.options import Options
from envbuild.pipeline.steps import Steps
from envbuild.pipeline.survey import Survey
from envbuild.progress import Progress
from envbuild.release.cosign import Cosign
from envbuild.release.publish import Entry, Publisher
from envbuild.release.repository import Repository
from envbuild.release.staging import Staging
from envbuild.release.upload import Uploader
from envbuild.results import Outcome, read_results
from envbuild.solver.model import Cell
from envbuild.suite.cifar import Dataset, find_dataset
from envbuild.suite.plan import subject_of, user_files
from envbuild.turns import alone
from envbuild.workspace import Workspace

__all__ = ["Options", "Summary", "build_matrix", "forecast"]


@dataclass(frozen=True)
class Summary:
    outcomes: Sequence[Outcome]  # of the selected cells
    attempts: Sequence[Run]  # what this invocation found or reused for each allowed one
    device: Device
    dataset: Dataset | None
    results: Path
    reused: int
    dropped: Collection[str]  # cells whose images were not kept
    published: Sequence[Entry]
    first: Cell | None = None  # that passed, where only one was looked for


def build_matrix(workspace: Workspace, options: Options, progress: Progress) -> Summary:
    with _set_up(workspace, options, progress, dry=False) as (steps, fetcher):
        ledger = steps.ledger
        job = Job(steps, fetcher, (ledger.path.parent if options.results else workspace.project.state) / "logs")
        first = job.find_first(workspace.allowed) if options.first else None
        if not options.first:
            job.run(workspace.allowed)
        ledger.write()
        outcomes = [ledger.outcomes[cell.id] for cell in workspace.selected]
        attempts = [job.runs[cell.id] for cell in workspace.allowed if cell.id in job.runs]
        rows = [it.row for it in outcomes if it.runs and not (it.cell.id in job.runs and job.runs[it.cell.id].error)]
        rows = [row for row in rows if not options.first or (first and row.id == first.id)]
        published = steps.publisher.publish(rows, {}) if steps.publisher else []
        dataset = steps.dataset if workspace.allowed and options.smoke else None
        return Summary(
            outcomes, attempts, steps.device, dataset, ledger.path, job.reused, job.dropped, published, first
        )


def forecast(workspace: Workspace, options: Options, progress: Progress) -> tuple[list[Outcome], dict[str, Any]]:
    """What `build_matrix` would do. It downloads no package, and writes neither the lock nor the results."""
    with _set_up(workspace, options, progress, dry=True) as (steps, _):
        workspace.require_locked()
        survey, obstacle = Survey(steps, workspace.allowed), None
        try:
            survey.check_means()
            if survey.batches:
                check_disk(survey.needs, steps.engine.data_folder)
        except MachineError as error:
            obstacle = f"{error} (try: {error.hint})"
        outcomes = [steps.ledger.outcomes[cell.id] for cell in workspace.selected]
        return outcomes, {**survey.json(), "obstacle": obstacle}


@contextlib.contextmanager
def _set_up(workspace: Workspace, options: Options, progress: Progress, dry: bool) -> Iterator[tuple[Steps, Fetcher]]:
    """Bad input, and a registry that is down or wants a login, are told before any work."""
    share_one_heap()
    settings, store = workspace.project.suite, workspace.store
    for cell in workspace.allowed:
        user_files(subject_of(cell, settings), settings)
    path = options.results or workspace.project.state / "results.json"
    read_results(path)
    names = options.stage or options.source, options.publish
    staged, published = (Repository(name, http=store.http) if name else None for name in names)
    cosign = Cosign(options.key) if options.key else None
    if cosign:
        cosign.check_private_key()
    engine = Engine()
    if not dry:
        find_leftovers(engine).remove(engine)
    device = (
        choose_device(engine, options.device, options.gpus) if options.smoke else Device(why="--no-smoke was given")
    )
    for repository in filter(None, (staged, published)):
        repository.registry.manifest("latest")
    if device.route:
        progress.say(f"Using the GPU, through {ROUTES[device.route]}.")
    elif options.smoke:
        progress.say(f"Cells can only be verified, not certified: {device.why}.")
    dataset = Dataset()
    if workspace.allowed and options.smoke:
        dataset = find_dataset(store, progress, settings.cifar10_images, device.kind == "gpu", download=not dry)
    with contextlib.ExitStack() as stack:
        if not dry and stack.enter_context(alone(path.with_name(f".{path.name}.lock"), progress, f"writing {path}")):
            workspace.reread()
        workspace.update_lock(progress, options.locked, save=not dry)
        fetcher = Fetcher(store, Uv(store.http, workspace.project.folder), progress)
        stack.callback(fetcher.close)
        gpus = functools.cache(functools.partial(gpus_for_building, engine, options.device, options.gpus))
        builder = Builder(engine, workspace.lock, fetcher, gpus, progress, options.repository, workspace.offline)
        staging = Staging(engine, Uploader(staged.registry, store, progress)) if staged else None
        publisher = Publisher(published, options.level, cosign, progress, store) if published else None
        ledger = Ledger(workspace, path, options.rerun)
        yield Steps(options, builder, ledger, device, dataset, staging, publisher, progress), fetcher
