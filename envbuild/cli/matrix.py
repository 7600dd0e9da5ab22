"""`envbuild matrix`: solve and show, or do the main job."""

from __future__ import annotations

import enum
import json as jsonlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envbuild.cli import options as shared
from envbuild.cli.options import DeviceChoice, LevelChoice, flag, text
from envbuild.cli.output import emit, say
from envbuild.errors import MACHINE, NEGATIVE, EnvbuildError, InputError

if TYPE_CHECKING:
    from envbuild.pipeline import Options
    from envbuild.workspace import Workspace

_CONTRADICTIONS = {
    "--stage": ["--from"],
    "--from": ["--disk-budget", "--no-smoke", "--dry-run"],
    "--no-smoke": ["--publish", "--rerun", "--gpus"],
    "--runner": ["--dry-run"],
    "--first": ["--no-smoke", "--dry-run", "--disk-budget"],
}


class Format(str, enum.Enum):
    grid = "grid"
    github = "github"


def matrix(
    file: shared.File = shared.MATRIX,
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
    from envbuild.progress import Progress
    from envbuild.workspace import Workspace

    given = {
        "--device": device != DeviceChoice.auto,
        "--gpus": gpus,
        "--rerun": rerun,
        "--results": results,
        "--stage": stage,
        "--from": source,
        "--publish": publish,
        "--no-smoke": no_smoke,
        "--jobs": jobs,
        "--level": level != LevelChoice.certified,
        "--key": key,
        "--disk-budget": disk_budget,
        "--dry-run": dry_run,
        "--first": first,
        "--runner": runner != shared.RunnerChoice.docker,
        "--namespace": namespace,
        "--in-flight": in_flight,
    }
    _check_flags([name for name, value in given.items() if value], build or bool(source))
    if shards and format != Format.github:
        raise InputError("--shards has no effect without --format github", hint="--shard I/N takes one part")
    if format == Format.github and (build or source or shard or json):
        raise InputError("--format github only lists the jobs", hint="each of them runs `matrix --build --shard I/N`")
    if first and shard:
        raise InputError("--first and --shard contradict each other")
    workspace = Workspace(file, only or (), ignore_rule or (), offline=offline, shard=shared.read_shard(shard))
    if not (build or source):
        if locked:
            workspace.update_lock(Progress(), frozen=True)
        if format == Format.github:
            _show_jobs(workspace, shards)
        else:
            _show_plan(workspace, json)
        return
    from envbuild.config.values import parse_size
    from envbuild.pipeline import Options

    reader = shared.Reader()
    budget = reader.read("disk-budget", disk_budget, parse_size)
    reader.finish()
    options = Options(
        device.value,
        gpus,
        results,
        locked,
        rerun,
        stage,
        source,
        publish,
        level.value,
        key,
        not no_smoke,
        jobs,
        budget,
        first=first,
    )
    options = shared.with_runner(options, runner, namespace, in_flight)
    raise typer.Exit((_forecast if dry_run else _build)(workspace, options, json))


def _check_flags(given: list[str], build: bool) -> None:
    for one, others in _CONTRADICTIONS.items():
        for other in others:
            if one in given and other in given:
                raise InputError(f"{one} and {other} contradict each other")
    if given and not build:
        raise InputError(f"{given[0]} has no effect without --build")
    for name in ("--level", "--key"):
        if name in given and "--publish" not in given:
            raise InputError(f"{name} has no effect without --publish")


def _build(workspace: Workspace, options: Options, json: bool) -> int:
    from envbuild.cli.release import entry_json
    from envbuild.cli.runs import exit_code
    from envbuild.cli.summary import show_summary
    from envbuild.pipeline import build_matrix
    from envbuild.progress import Progress
    from envbuild.results import results_document

    with Progress() as progress:
        summary = build_matrix(workspace, options, progress)
    if json:
        published = {"published": list(map(entry_json, summary.published))} if options.publish else {}
        first = {"first": summary.first and summary.first.id} if options.first else {}
        emit({**results_document(summary.outcomes, workspace.stored_shard()), **published, **first})
    else:
        show_summary(workspace, options, summary)
    statuses = [*(it.status for it in summary.outcomes), *(it.status for it in summary.attempts)]
    refused = any(entry.refusal for entry in summary.published)
    if summary.first:
        return MACHINE if any(it.error for it in summary.attempts) else NEGATIVE if refused else 0
    return exit_code(statuses) or (NEGATIVE if refused or not workspace.has_work else 0)


def _forecast(workspace: Workspace, options: Options, json: bool) -> int:
    from envbuild.cli.summary import show_forecast
    from envbuild.pipeline import forecast
    from envbuild.progress import Progress
    from envbuild.results import results_document

    with Progress() as progress:
        outcomes, plan = forecast(workspace, options, progress)
    if json:
        emit({**results_document(outcomes), "dry_run": plan})
    else:
        show_forecast(plan)
    return MACHINE if plan["obstacle"] else 0 if workspace.has_work else NEGATIVE


def _show_jobs(workspace: Workspace, count: int | None) -> None:
    from envbuild.shards import MOST, Shard

    if not workspace.has_work:
        raise EnvbuildError("there is nothing to build", "every cell is rejected", "`envbuild matrix` says why")
    parts, allowed = workspace.parts(count or MOST, none_empty=True), {cell.id for cell in workspace.allowed}
    jobs = []
    for number, part in enumerate(parts, 1):
        names = [cell.id for cell in part if cell.id in allowed]
        title = "".join(names[:1]) + f" and {len(names) - 1} more" * (len(names) > 1)
        jobs.append({"shard": str(Shard(number, len(parts))), "index": number, "name": title, "cells": names})
    print(jsonlib.dumps({"include": jobs}))


def _show_plan(workspace: Workspace, json: bool) -> None:
    from envbuild.cli.grid import show_grid
    from envbuild.report import tally
    from envbuild.results import Outcome, results_document

    outcomes = [Outcome(cell, overruled=workspace.overruled(cell)) for cell in workspace.selected]
    if json:
        emit(results_document(outcomes))
        return
    show_grid(outcomes, workspace.project.context.targets)
    say(tally([it.status for it in outcomes]) + (" Add --build to build and test them." if workspace.allowed else ""))
