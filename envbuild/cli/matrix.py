"""`envbuild matrix`: solve and show, or do the main job."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import typer

from envbuild import api
from envbuild.api.arguments import MATRIX
from envbuild.cli import options as shared
from envbuild.cli.options import DeviceChoice, LevelChoice, flag, text
from envbuild.cli.output import finish
from envbuild.cli.progress import terminal_session


class Format(str, enum.Enum):
    grid = "grid"
    github = "github"


def matrix(
    file: shared.File = MATRIX,
    only: shared.Only = None,
    build: Annotated[bool, flag("--build", "Lock, build and smoke-test each allowed cell.")] = False,
    first: Annotated[bool, flag("--first", "Try the newest cells in turn, and stop at the first that passes.")] = False,
    device: shared.DeviceOption = DeviceChoice.auto,
    gpus: shared.Gpus = None,
    locked: shared.Locked = False,
    rerun: shared.Rerun = False,
    results: Annotated[Path | None, text("--results", "FILE", "Default: .envbuild/results.json.")] = None,
    stage: shared.Stage = None,
    source: Annotated[str | None, text("--from", "REPO", "Test the images that were staged here; build none.")] = None,
    publish: Annotated[str | None, text("--publish", "REPO", "Publish each image here as soon as it passes.")] = None,
    level: shared.LevelOption = LevelChoice.certified,
    key: shared.SigningKey = None,
    no_smoke: Annotated[bool, flag("--no-smoke", "Build, and with --stage push, but test nothing.")] = False,
    jobs: shared.Jobs = None,
    disk_budget: Annotated[
        str | None, text("--disk-budget", "SIZE", "Add no more than this to the disk, by dropping finished cells.")
    ] = None,
    offline: Annotated[bool, flag("--offline", "Use only the lock and the cache.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Say what would be downloaded, built and run.")] = False,
    runner: shared.Runner = shared.RunnerChoice.docker,
    namespace: shared.Namespace = None,
    in_flight: shared.InFlight = None,
    shard: shared.ShardOption = None,
    format: Annotated[Format, typer.Option(help="github prints a job matrix of shards.")] = Format.grid,
    shards: Annotated[
        int | None, typer.Option(min=1, max=256, metavar="N", help="Jobs for --format github. Default: one a cell.")
    ] = None,
    ignore_rule: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Solve the matrix and show its grid. With --build, build and test it."""
    from envbuild.api.building import github_only_lists
    from envbuild.cli.summary import show_matrix

    if format == Format.github and json:
        raise github_only_lists()
    with terminal_session() as session:
        result = api.matrix(
            file=file,
            only=only,
            build=build,
            first=first,
            device=device.value,
            gpus=gpus,
            locked=locked,
            rerun=rerun,
            results=results,
            stage=stage,
            from_=source,
            publish=publish,
            level=level.value,
            key=key,
            no_smoke=no_smoke,
            jobs=jobs,
            disk_budget=disk_budget,
            offline=offline,
            dry_run=dry_run,
            runner=runner.value,
            namespace=namespace,
            in_flight=in_flight,
            shard=shard,
            format=format.value,
            shards=shards,
            ignore_rule=ignore_rule,
            session=session,
        )
    finish(result, json, show_matrix)
