"""Takes cells through building, testing and pushing, overlapped, and batch by batch where the disk has a budget."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence

from envbuild.engine.cleanup import find_leftovers
from envbuild.errors import MachineError
from envbuild.images.disk import check_disk
from envbuild.images.packages import package_layers
from envbuild.images.sharing import spread_order
from envbuild.lock.downloads.fetcher import Fetcher
from envbuild.lock.file import python_of
from envbuild.pipeline.budget import Budget
from envbuild.pipeline.build_plan import BuildPlan
from envbuild.pipeline.recorder import ResultsRecorder
from envbuild.pipeline.steps import CellSteps, CellTask
from envbuild.pipeline.tester import Tester
from envbuild.results.run import Run
from envbuild.runners.base import ImageUnderTest
from envbuild.solver.model import Cell, glibc_of
from envbuild.util import liveness
from envbuild.util.cache import cache_dir
from envbuild.util.files import human_size
from envbuild.util.locks import process_lock
from envbuild.util.pools import WorkerPools


class Scheduler:
    """Runs the cells' steps on worker threads, and records what became of them on the main thread.

    For a runner that needs a registry it only builds and stages. The caller then tests the staged images.
    """

    def __init__(
        self, steps: CellSteps, tester: Tester, recorder: ResultsRecorder, fetcher: Fetcher, pools: WorkerPools
    ) -> None:
        self.dropped: set[str] = set()  # the cells whose images were not kept, to stay within the budget
        self._steps = steps
        self._tester = tester
        self._recorder = recorder
        self._fetcher = fetcher
        self._options = steps.options
        self._builder = steps.builder
        self._engine = steps.builder.engine
        self._progress = steps.builder.progress
        self._budget = Budget(steps.builder, fetcher, recorder.path)
        self._pools = pools
        pools.add("build", steps.builds_at_once)
        pools.add("push", self._options.at_once)

    def plan(self, cells: Sequence[Cell]) -> BuildPlan:
        """Return what there is to do for these cells."""
        return BuildPlan(self._steps, self._tester, self._recorder, cells)

    def run(self, cells: Sequence[Cell]) -> None:
        """Do all that these cells need. If that is interrupted, no container or scaffold is left behind."""
        try:
            self._run(cells)
        except BaseException:
            self._pools.cancel()
            self._fetcher.close()
            self._engine.stop()
            self._pools.await_threads(5)
            self._remove_leftovers()
            raise

    def _run(self, cells: Sequence[Cell]) -> None:
        if self._options.budget:  # a session that was cut short may have left its last batch
            with self._building():
                self._budget.drop([cell for cell in cells if cell.id not in self._steps.selection.faults])
        plan = self.plan(cells)
        plan.check_prerequisites()
        if plan.batches:
            self._announce(plan)
        for cell, runs in plan.settled:
            self.dropped.add(cell.id)
            for run in runs:
                self._recorder.record_reuse(cell, run)
        for cell, built in plan.ready:
            self._start(CellTask(cell, self._tester.new_log(cell), built))
        self._builder.expect(plan.batches)
        for batch, following in itertools.zip_longest(plan.batches, plan.batches[1:], fillvalue=()):
            self._run_batch(plan, batch, following)
        self._pools.finish()
        self._budget.close()
        if plan.batches:
            self._remove_leftovers()

    def _announce(self, plan: BuildPlan) -> None:
        """Say how much there is to download. Raises MachineError if the disk is too small."""
        room = check_disk(plan.needs, self._engine.data_folder)
        size = human_size(sum(needs.downloads for needs in plan.needs))
        batches = f" in {len(plan.batches)} batches" if len(plan.batches) > 1 else ""
        self._progress.say(f"{size} to download{batches}. {room}")

    def _remove_leftovers(self) -> None:
        """Remove the steps of a Dockerfile that failed, and any load of a killed session that the engine ended late."""

        def is_over(mark: str) -> bool:
            return mark.startswith(liveness.name()) or liveness.has_ended(mark)

        with contextlib.suppress(MachineError, OSError):
            tried: set[str] = set()
            while True:  # The containerd store lists a Dockerfile's step only once the steps above it have gone.
                leftovers = find_leftovers(self._engine, is_over)
                leftovers.remove(self._engine)
                if tried.issuperset(leftovers.images):
                    break
                tried.update(leftovers.images)

    def _building(self) -> contextlib.AbstractContextManager[bool]:
        """Return the lock that lets one process build at a time, since a load leaves out layers that others hold."""
        return process_lock(cache_dir() / "build.lock", self._progress, "building")

    def _run_batch(self, plan: BuildPlan, batch: Sequence[Cell], following: Sequence[Cell]) -> None:
        """Build a batch of cells. If another follows, also wait for their tests and pushes, and then drop them."""
        by_id = {cell.id: cell for cell in batch}
        order = spread_order({cell_id: plan.estimator.chains[cell_id] for cell_id in by_id})
        cells = [by_id[cell_id] for cell_id in order]
        for cell in cells:
            self._start_downloads(cell)
        with self._building() as had_to_wait:
            if had_to_wait:  # the other process may have been killed
                find_leftovers(self._engine).remove(self._engine)
            self._builder.loader.refresh()
            found = {cell.id: self._builder.find(cell) for cell in cells}  # it may also have built some of these
            if self._options.budget:
                self._budget.record_batch([cell for cell in cells if not found[cell.id]], plan.estimator.absent)
            for cell in cells:
                self._start(CellTask(cell, self._tester.new_log(cell), found[cell.id]))
            self._pools.finish("build")
            self._builder.remove_scaffolds(but_for=following)
        if following:
            self._pools.finish()
            with self._building():
                self.dropped.update(self._budget.drop(batch, following))

    def _start_downloads(self, cell: Cell) -> None:
        files_by_layer = package_layers(self._builder.lock, cell.id)
        files = [file for layer_files in files_by_layer.values() for file in layer_files]
        self._fetcher.request(files, cell.chosen, python_of(files), glibc_of(cell))

    def _start(self, task: CellTask) -> None:
        """Start getting a cell's image, or record the fault that keeps it from having one."""
        if not task.built:
            self._steps.make_base(task)  # on this thread, where an interrupt reaches mmdebstrap and apt
        if task.fault:
            self._tester.record_fault(task.cell, task.fault, task.log)
        else:
            self._pools.start("build", functools.partial(self._steps.get_image, task), self._after_build)

    def _after_build(self, task: CellTask) -> None:
        """Record a cell's image or its fault. An image goes on to its tests, and then to its push."""
        cell = task.cell
        if task.fault:
            self._tester.record_fault(cell, task.fault, task.log)
            return
        assert task.built
        digest = task.built.config_digest
        self._recorder.record_image(cell, self._builder.name(cell, digest), digest)
        if task.staged:
            self._recorder.record_staged(cell, task.staged)
        if self._options.smoke and not self._tester.runner.needs_registry:
            image = ImageUnderTest(reference=task.built.id, config_digest=digest, platform=cell.platform)
            self._tester.test(cell, image, task.log, then=functools.partial(self._push, task))
        else:
            task.log.unlink()
            self._push(task)

    def _push(self, task: CellTask) -> None:
        """Start pushing an image, unless it has just failed, or has failed before and is not being tested again."""
        result = self._recorder.results[task.cell.id]
        attempts = self._recorder.attempts[task.cell.id]
        runs = attempts if self._options.smoke else result.runs
        has_failed = any(run.status == "failed" for run in runs)
        if has_failed or not (self._options.stage or self._steps.publisher):
            return
        may_publish = not any(run.error for run in attempts)
        self._pools.start("push", functools.partial(self._steps.push, task, result, may_publish), self._after_push)

    def _after_push(self, task: CellTask) -> None:
        """Record where an image was staged, and any fault of its push."""
        if task.fault:  # an error beside the cell's run, which still stands
            error_run = Run(device=self._tester.runner.device.kind, error=task.fault.described)
            self._recorder.record_run(task.cell, error_run)
        if task.staged:
            self._recorder.record_staged(task.cell, task.staged)
