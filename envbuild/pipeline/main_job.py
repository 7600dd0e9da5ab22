"""Does the main job, from a selection of cells to their results. One cell's failure never stops the others."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from envbuild.config.unused import unmatched_overrides
from envbuild.engine.cleanup import find_leftovers
from envbuild.errors import MachineError
from envbuild.images.additions import collect_files
from envbuild.images.builder import Builder
from envbuild.images.claims import Claimant
from envbuild.images.keys import image_fingerprint
from envbuild.images.project_code import freeze
from envbuild.lock.downloads.fetcher import Fetcher
from envbuild.lock.file import Lock
from envbuild.lock.update import LockPolicy, require_locked
from envbuild.net.uv import Uv
from envbuild.pipeline.build_plan import Forecast
from envbuild.pipeline.options import BuildOptions
from envbuild.pipeline.recorder import ResultsRecorder, read_stored_cells
from envbuild.pipeline.runner_choice import RUNNERS, RunnerContext
from envbuild.pipeline.scheduler import Scheduler
from envbuild.pipeline.selection import Selection, lock_selection, select
from envbuild.pipeline.services import Services
from envbuild.pipeline.steps import CellSteps
from envbuild.pipeline.tester import Tester
from envbuild.release.repository import Repository
from envbuild.results.cell import CellResult, order_of, reaches
from envbuild.results.run import Run
from envbuild.results.shards import StoredShard
from envbuild.runners.base import ImageUnderTest
from envbuild.runners.docker_gpus import gpus_for_building
from envbuild.solver.cell_id import extras_order
from envbuild.solver.model import Cell
from envbuild.suite.cifar import Dataset, find_dataset
from envbuild.suite.device import Device
from envbuild.suite.plan import collect_check_files, subject_of
from envbuild.user_files.collect import left_out_notes
from envbuild.user_files.project import project_files
from envbuild.util.locks import process_lock
from envbuild.util.pools import WorkerPools
from envbuild.util.text import short_digest

if TYPE_CHECKING:  # A job that pushes nothing doesn't wait for these to load.
    from envbuild.release.publish import Publisher, PublishOutcome
    from envbuild.release.staging import Staging
    from envbuild.release.upload import Uploader


@dataclass(frozen=True, kw_only=True)
class BuildSummary:
    """What the main job did."""

    cells: Sequence[CellResult]  # the selected ones
    attempts: Sequence[Run]  # the runs that this invocation made or reused
    has_work: bool  # False if every cell of every shard is rejected
    lock: Lock
    results_file: Path
    shard: StoredShard | None
    device: Device
    dataset: Dataset | None
    reused: int
    dropped: Collection[str]  # the cells whose images the engine doesn't have
    published: Sequence[PublishOutcome]
    first: str | None  # the id of the cell that passed, where only one was looked for


def build_matrix(selection: Selection, options: BuildOptions, services: Services) -> BuildSummary:
    """Lock, build, test and record the selected cells, and stage or publish them if that is asked for."""
    with contextlib.ExitStack() as cleanup:
        return _MainJob(selection, options, services, cleanup, is_dry=False).run()


def forecast(
    selection: Selection, options: BuildOptions, services: Services
) -> tuple[Selection, list[CellResult], Forecast]:
    """Return the locked selection, its cells, and what `build_matrix` would do. It downloads and writes nothing."""
    with contextlib.ExitStack() as cleanup:
        return _MainJob(selection, options, services, cleanup, is_dry=True).forecast()


class _MainJob:
    """One invocation of the main job, with all that it has opened. The `cleanup` stack closes those."""

    def __init__(
        self,
        selection: Selection,
        options: BuildOptions,
        services: Services,
        cleanup: contextlib.ExitStack,
        is_dry: bool,
    ) -> None:
        """Set everything up. Bad input, and an engine, cluster or registry that is down, are told before any work."""
        self._options = options
        self._services = services
        self._progress = services.progress
        self._store = services.store(options.offline)
        project = selection.project
        self._say_what_is_left_out(selection)
        if (code := project.context.image.project) and not (is_dry or options.source):
            freeze(project_files(code))
        suffix = selection.shard.suffix if selection.shard else ""
        results_file = options.results or project.state_folder / f"results{suffix}.json"
        read_stored_cells(results_file)  # raises if the file can't be read
        self._staging = self._repository(options.stage or options.source, writes=bool(options.stage))
        self._publisher = self._open_publisher()

        pools = WorkerPools()
        context = RunnerContext(
            selection=selection,
            options=options,
            services=services,
            pools=pools,
            staging=self._staging.registry if self._staging else None,
            results=results_file,
        )
        self._runner = RUNNERS[options.runner](context)
        cleanup.callback(self._runner.cancel)
        needs_engine = not (self._runner.needs_registry and options.source)
        if needs_engine and not is_dry:
            find_leftovers(services.engine()).remove(services.engine())
        if self._staging:
            self._staging.registry.check_access(writing=bool(options.stage) and not is_dry)
        if self._publisher:
            self._publisher.registry.check_access(writing=not is_dry)
        self._dataset = self._find_dataset(selection, may_download=not is_dry)

        if not is_dry:
            guard = results_file.with_name(f".{results_file.name}.lock")
            had_to_wait = cleanup.enter_context(process_lock(guard, self._progress, f"writing {results_file}"))
            if had_to_wait and not project.trial_name:  # the other process may have changed the lock
                selection = select(project, selection.only, selection.shard)
        policy = LockPolicy(frozen=options.locked, offline=options.offline, save=not is_dry)
        self._selection, _ = lock_selection(selection, policy, services, self._store)

        self._recorder = ResultsRecorder(self._selection, results_file, options.rerun, options.repository)
        logs = results_file.parent / "logs"
        self._tester = Tester(self._runner, self._recorder, self._dataset or Dataset(), logs, self._progress)
        self._scheduler = self._open_scheduler(pools, cleanup) if needs_engine else None

    def _say_what_is_left_out(self, selection: Selection) -> None:
        """Name the files that images and checks don't get. A file that a check needs and lacks is an error."""
        settings = selection.project.suite
        notes: list[str] = []
        for cell in selection.lockable:
            notes += left_out_notes("the image", collect_files(cell.chosen.image).left_out)
            if project := cell.chosen.image.project:
                notes += left_out_notes("the project's code", project_files(project).left_out_unasked)
            check_files = collect_check_files(subject_of(cell, settings), settings)
            notes += left_out_notes("the checks' files", check_files.left_out)
        for number in unmatched_overrides(selection.project, selection.cells):
            notes.append(
                f"[[override]] number {number} matches no cell's release, CUDA and cuDNN, so no image gets it."
            )
        for note in dict.fromkeys(notes):
            self._progress.say(note)

    def _repository(self, name: str | None, writes: bool) -> Repository | None:
        return Repository(name, self._store.http, writes=writes) if name else None

    def _uploader(self, repository: Repository) -> Uploader:
        from envbuild.release.upload import Uploader

        return Uploader(repository.registry, self._store, self._progress, self._services.engine)

    def _open_staging(self, repository: Repository) -> Staging:
        from envbuild.release.staging import Staging

        return Staging(self._services.engine(), self._uploader(repository))

    def _open_publisher(self) -> Publisher | None:
        """Return the publisher for --publish, if that was given. A key that can't sign is an error."""
        repository = self._repository(self._options.publish, writes=True)
        if repository is None:
            return None
        from envbuild.release.cosign import Cosign
        from envbuild.release.publish import Publisher

        cosign = Cosign(self._options.key) if self._options.key else None
        if cosign:
            cosign.check_private_key()
        return Publisher(repository, self._options.level, cosign, self._uploader(repository))

    def _find_dataset(self, selection: Selection, may_download: bool) -> Dataset | None:
        """Return the training data, or None if nothing will be tested."""
        if not self._options.smoke:
            return None
        device = self._runner.device
        if device.kind == "cpu":
            self._progress.say(f"Cells can only be verified, not certified: {device.why}.")
        if not selection.lockable:
            return None
        images = selection.project.suite.cifar10_images
        return find_dataset(self._store, self._progress, images, device.kind == "gpu", download=may_download)

    def _open_scheduler(self, pools: WorkerPools, cleanup: contextlib.ExitStack) -> Scheduler:
        """Set up all that builds images on the engine."""
        options = self._options
        project = self._selection.project
        engine = self._services.engine()
        fetcher = Fetcher(self._store, Uv(self._store.http, project.folder), self._progress)
        cleanup.callback(fetcher.close)
        cleanup.callback(pools.cancel)
        builder = Builder(
            engine,
            self._selection.lock,
            fetcher,
            gpus=functools.cache(functools.partial(gpus_for_building, engine, options.device, options.gpus)),
            progress=self._progress,
            repository=options.repository,
            offline=options.offline,
            claimant=None if project.trial_name else Claimant(project.path, project.image_name),
        )
        steps = CellSteps(
            selection=self._selection,
            options=options,
            builder=builder,
            staging=self._open_staging(self._staging) if self._staging else None,
            publisher=None if self._runner.needs_registry else self._publisher,
        )
        return Scheduler(steps, self._tester, self._recorder, fetcher, pools)

    def forecast(self) -> tuple[Selection, list[CellResult], Forecast]:
        """Return the locked selection, its cells, and what `run` would do."""
        require_locked(self._selection.faults)
        assert self._scheduler
        return self._selection, self._selected_results(), self._scheduler.plan(self._selection.allowed).forecast()

    def run(self) -> BuildSummary:
        """Do the job, write the results file, and return what happened."""
        selection, recorder = self._selection, self._recorder
        first = None
        if self._options.first:
            first = self._first_that_passes(selection.allowed)
        else:
            self._work_on(selection.allowed)
        if selection.has_work or not recorder.path.exists():  # a matrix with nothing to build is most likely mistyped
            recorder.write()
        return BuildSummary(
            cells=self._selected_results(),
            attempts=[run for cell in selection.allowed for run in recorder.attempts[cell.id]],
            has_work=selection.has_work,
            lock=selection.lock,
            results_file=recorder.path,
            shard=recorder.shard,
            device=self._runner.device,
            dataset=self._dataset,
            reused=recorder.reused,
            dropped=self._scheduler.dropped if self._scheduler else set(recorder.results),
            published=self._publish(first),
            first=first,
        )

    def _selected_results(self) -> list[CellResult]:
        return [self._recorder.results[cell.id] for cell in self._selection.selected]

    def _work_on(self, cells: Sequence[Cell]) -> None:
        """Build and test these cells. A runner that needs a registry tests them once all are staged."""
        if self._scheduler:
            self._scheduler.run(cells)
        if self._runner.needs_registry:
            for cell in cells:
                if not self._recorder.attempts[cell.id]:  # otherwise its build or its push has failed
                    self._test_staged(cell)
            self._runner.wait()

    def _test_staged(self, cell: Cell) -> None:
        try:
            image = self._staged_image(cell)
        except MachineError as error:
            self._tester.record_fault(cell, error, self._tester.new_log(cell))
        else:
            self._tester.test(cell, image)

    def _staged_image(self, cell: Cell) -> ImageUnderTest:
        """Record and return a cell's staged image. One that was built here must be the very one that is staged."""
        from envbuild.release.staging import staged_manifest

        assert self._staging
        if fault := self._selection.faults.get(cell.id):
            raise fault
        registry = self._staging.registry
        manifest = staged_manifest(registry, cell.id, image_fingerprint(cell, self._selection.lock))
        reference = f"{registry.name}@{manifest.digest}"
        digest = manifest.config_digest
        assert digest
        if self._options.stage and self._recorder.results[cell.id].staged != reference:
            raise MachineError(f"another run has staged another image of {cell.id}", hint="run again")
        self._recorder.record_image(cell, f"{self._options.repository}:{cell.id}-{short_digest(digest)}", digest)
        self._recorder.record_staged(cell, reference)
        return ImageUnderTest(reference=reference, config_digest=digest, platform=cell.platform)

    def _first_that_passes(self, cells: Sequence[Cell]) -> str | None:
        """Work on one cell after another, and return the id of the first that passes.

        The frameworks come in the matrix's order, and of each the newest cells come first.
        """
        frameworks = list(dict.fromkeys(cell.framework for cell in cells))

        def preference(cell: Cell) -> tuple[object, ...]:
            newness = order_of(cell.version, cell.cuda, cell.cudnn, cell.python)
            return -frameworks.index(cell.framework), newness, extras_order(cell.id)

        for cell in sorted(cells, key=preference, reverse=True):
            self._work_on([cell])
            attempts = self._recorder.attempts[cell.id]
            statuses = [self._recorder.results[cell.id].status, *(run.status for run in attempts)]
            if all(reaches(status, "verified") for status in statuses):
                return cell.id
        return None

    def _publish(self, first: str | None) -> list[PublishOutcome]:
        """Publish the cells that have runs and met no error, and move their tags. Under --first, only that one."""
        if self._publisher is None:
            return []
        results = [
            result
            for result in self._selected_results()
            if result.runs and not any(run.error for run in self._recorder.attempts[result.id])
        ]
        if self._options.first:
            results = [result for result in results if result.id == first]
        return self._publisher.publish(results, {})
