"""What a run works with. Bad input, and an engine, cluster or registry that is down, are told before any work."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from envbuild.config.unused import unmatched_overrides
from envbuild.device import ROUTES, Device, choose_device, gpus_for_building
from envbuild.engine import Engine
from envbuild.images.additions import collect_files
from envbuild.images.builder import Builder
from envbuild.images.claims import Claimant
from envbuild.leftovers import find_leftovers
from envbuild.net.fetch import Fetcher
from envbuild.net.uv import Uv
from envbuild.pipeline.job import Job
from envbuild.pipeline.lanes import share_one_heap
from envbuild.pipeline.ledger import Ledger
from envbuild.pipeline.options import Options
from envbuild.pipeline.steps import Steps
from envbuild.progress import Progress
from envbuild.release.cosign import Cosign
from envbuild.release.publish import Publisher
from envbuild.release.repository import Repository
from envbuild.release.staging import Staging
from envbuild.release.upload import Uploader
from envbuild.results import read_results
from envbuild.suite.cifar import Dataset, find_dataset
from envbuild.suite.plan import collect_check_files, subject_of
from envbuild.turns import alone
from envbuild.user_files.collect import left_out_notes
from envbuild.workspace import Workspace

if TYPE_CHECKING:
    from envbuild.pipeline.fleet import Fleet


@dataclass(frozen=True)
class Setup:
    ledger: Ledger
    device: Device
    dataset: Dataset
    publisher: Publisher | None
    job: Job | None  # on the engine, which a cluster that tests staged images does without
    fleet: Fleet | None


@contextlib.contextmanager
def set_up(workspace: Workspace, options: Options, progress: Progress, dry: bool) -> Iterator[Setup]:
    share_one_heap()
    project, settings, store = workspace.project, workspace.project.suite, workspace.store
    _say_what_is_left_out(workspace, progress)
    path = options.results or project.state / f"results{workspace.shard.suffix if workspace.shard else ''}.json"
    read_results(path)
    names = options.stage or options.source, options.publish
    staged, published = (Repository(name, http=store.http) if name else None for name in names)
    cosign = Cosign(options.key) if options.key else None
    if cosign:
        cosign.check_private_key()
    cluster = None
    if options.on_cluster:
        from envbuild.pipeline.fleet import Cluster, Fleet

        cluster = Cluster(project, options)
    engine = None if cluster and options.source else Engine()
    if engine and not dry:
        find_leftovers(engine).remove(engine)
    here = Device(why="--no-smoke was given")
    if engine and options.smoke and not cluster:
        here = choose_device(engine, options.device, options.gpus)
    device = cluster.device if cluster else here
    for repository in filter(None, (staged, published)):
        repository.registry.manifest("latest")
    if cluster:
        progress.say(f"Testing in the namespace {cluster.api.namespace} of {cluster.api.host}.")
    if device.route:
        progress.say(f"Using the GPU, through {ROUTES[device.route]}.")
    elif options.smoke and device.kind == "cpu":
        progress.say(f"Cells can only be verified, not certified: {device.why}.")
    dataset = Dataset()
    if workspace.lockable and options.smoke:
        dataset = find_dataset(store, progress, settings.cifar10_images, device.kind == "gpu", download=not dry)
    with contextlib.ExitStack() as stack:
        if not dry and stack.enter_context(alone(path.with_name(f".{path.name}.lock"), progress, f"writing {path}")):
            workspace.reread()
        workspace.update_lock(progress, options.locked, save=not dry)
        publisher = Publisher(published, options.level, cosign, progress, store) if published else None
        ledger, logs = (
            Ledger(workspace, path, options.rerun, options.repository),
            (path.parent if options.results else project.state) / "logs",
        )
        job = fleet = None
        if engine:
            fetcher = Fetcher(store, Uv(store.http, project.folder), progress)
            stack.callback(fetcher.close)
            gpus = functools.cache(functools.partial(gpus_for_building, engine, options.device, options.gpus))
            claimant = None if project.scratch else Claimant(project.path, project.image_name)
            builder = Builder(
                engine, workspace.lock, fetcher, gpus, progress, options.repository, workspace.offline, claimant
            )
            staging = Staging(engine, Uploader(staged.registry, store, progress)) if staged else None
            own, its = (replace(options, smoke=False, publish=None), None) if cluster else (options, publisher)
            job = Job(Steps(own, builder, ledger, here, dataset, staging, its, progress), fetcher, logs)
            stack.callback(job.lanes.cancel)
        if cluster and staged:
            fleet = Fleet(cluster, staged.registry, ledger, dataset, options, logs, progress)
            stack.callback(fleet.flight.board.close)
        yield Setup(ledger, device, dataset, publisher, job, fleet)


def _say_what_is_left_out(workspace: Workspace, progress: Progress) -> None:
    """Name the files that images and checks don't get. A file that a check needs and lacks is an error."""
    settings = workspace.project.suite
    notes: list[str] = []
    for cell in workspace.lockable:
        notes += left_out_notes("the image", collect_files(cell.chosen.image).left_out)
        notes += left_out_notes("the checks' files", collect_check_files(subject_of(cell, settings), settings).left_out)
    for number in unmatched_overrides(workspace.project, workspace.cells):
        notes.append(f"[[override]] number {number} matches no cell's release, CUDA and cuDNN, so no image gets it.")
    for note in dict.fromkeys(notes):
        progress.say(note)
