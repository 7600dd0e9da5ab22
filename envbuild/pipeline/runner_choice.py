"""Opens the runner that --runner names. A new kind of runner gets a function here, and an entry in RUNNERS."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from envbuild.net.registry import Registry
from envbuild.pipeline.options import BuildOptions
from envbuild.pipeline.selection import Selection
from envbuild.pipeline.services import Services
from envbuild.runners.base import Runner
from envbuild.runners.docker import DockerRunner
from envbuild.runners.docker_gpus import ROUTES, choose_device
from envbuild.suite.device import Device
from envbuild.util.files import fingerprint
from envbuild.util.pools import WorkerPools


@dataclass(frozen=True, kw_only=True)
class RunnerContext:
    """All that a runner may need to know of the job."""

    selection: Selection
    options: BuildOptions
    services: Services
    pools: WorkerPools
    staging: Registry | None
    results: Path


def _docker(context: RunnerContext) -> Runner:
    """Open a runner on the Docker engine."""
    options = context.options
    progress = context.services.progress
    engine = context.services.engine()
    device = Device(why="--no-smoke was given")
    if options.smoke:
        device = choose_device(engine, options.device, options.gpus)
    if device.route:
        progress.say(f"Using the GPU, through {ROUTES[device.route]}.")
    return DockerRunner(engine, device, context.selection.project, progress, context.pools, options.at_once)


def _kubernetes(context: RunnerContext) -> Runner:
    """Open a runner on a cluster. The flags take precedence over the matrix file's settings."""
    from envbuild.runners.kubernetes.runner import KubernetesRunner  # its client library loads slowly

    assert context.staging
    options = context.options
    project = context.selection.project
    settings = replace(
        project.cluster,
        namespace=options.namespace or project.cluster.namespace,
        in_flight=options.in_flight or project.cluster.in_flight,
    )
    runner = KubernetesRunner(
        project=project,
        settings=settings,
        staging=context.staging,
        owner=fingerprint(context.staging.name, str(context.results.absolute()))[:16],
        device=options.device,
        progress=context.services.progress,
        targets=options.targets,
        cell_ids=[cell.id for cell in context.selection.cells],
    )
    context.services.progress.say(f"Testing in the namespace {runner.api.namespace} of {runner.api.host}.")
    return runner


RUNNERS: dict[str, Callable[[RunnerContext], Runner]] = {"docker": _docker, "kubernetes": _kubernetes}
