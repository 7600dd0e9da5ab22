"""`envbuild gate`: try a new release across the matrix."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json as jsonlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from envbuild.cli import options as shared
from envbuild.cli.options import DeviceChoice, LevelChoice, flag, text
from envbuild.cli.output import emit, paint, say
from envbuild.errors import EnvbuildError, InputError, MachineError, did_you_mean
from envbuild.files import write_text
from envbuild.progress import Progress

if TYPE_CHECKING:
    from envbuild.catalog.model import Framework
    from envbuild.config.project import Project
    from envbuild.gate.candidates import Candidate
    from envbuild.gate.document import Tried
    from envbuild.pipeline import Options
    from envbuild.records import Row
    from envbuild.shards import Shard
    from envbuild.solver.model import Target

_COLOURS = {"pass": "green", "regression": "red", "failed": "red", "no-evidence": "red", "error": "yellow"}


def gate(
    more: shared.MoreResults = None,
    cuda: Annotated[str | None, text("--cuda", "VERSION", "Try this CUDA.")] = None,
    cudnn: Annotated[str | None, text("--cudnn", "VERSION", "Try this cuDNN.")] = None,
    framework: Annotated[str | None, text("--framework", "SPEC", "Try this release, such as torch==2.9.0.")] = None,
    new: Annotated[bool, flag("--new", "Try the releases that are newer than the matrix's.")] = False,
    recheck: Annotated[str | None, text("--recheck", "REPO", "Run published images again, on this host.")] = None,
    baseline: Annotated[
        list[str] | None, text("--baseline", "FILE|REPO", "Repeatable. Default: the last local results.")
    ] = None,
    results: Annotated[
        list[Path] | None, text("--results", "FILE...", "Other hosts' runs of this gate, or its shards.")
    ] = None,
    target: Annotated[list[str] | None, text("--target", "NAME", "Judge only this [[target]]. Repeatable.")] = None,
    level: shared.LevelOption = LevelChoice.certified,
    key: Annotated[str | None, text("--key", "KEY", "Trust only certificates that this public key has signed.")] = None,
    file: shared.File = shared.MATRIX,
    only: shared.Only = None,
    device: shared.DeviceOption = DeviceChoice.auto,
    gpus: shared.Gpus = None,
    rerun: shared.Rerun = False,
    runner: shared.Runner = shared.RunnerChoice.docker,
    stage: shared.Stage = None,
    namespace: shared.Namespace = None,
    in_flight: shared.InFlight = None,
    shard: shared.ShardOption = None,
    json: shared.Json = False,
) -> None:
    """Try a new release across the matrix, against a baseline. Exits 1 on a regression or on missing evidence."""
    from envbuild.config.project import load_project
    from envbuild.gate import recheck as again
    from envbuild.gate.baseline import Baseline
    from envbuild.gate.candidates import newer_releases
    from envbuild.gate.document import GateReport, Tried, summary
    from envbuild.gate.settings import GateSettings
    from envbuild.gate.trial import Gate
    from envbuild.gate.verdict import Rules, exit_code
    from envbuild.pipeline import Options
    from envbuild.release.repository import Repository
    from envbuild.shards import read_shards, shards_json
    from envbuild.workspace import Workspace

    project = None if file == shared.MATRIX and not file.exists() else load_project(file)
    named = _read_candidate(framework, cuda, cudnn, project.catalog.recipes if project else ())
    if sum(map(bool, (named, new, recheck))) != 1:
        raise InputError("name one thing to try", hint="--cuda, --cudnn or --framework; or --new; or --recheck REPO")
    if recheck and (baseline or results or more or target or stage or shard or runner != shared.RunnerChoice.docker):
        raise InputError("--recheck holds each image against its own certificate, on this host alone")
    project = project or (None if recheck else load_project(file))
    rules = Rules(level.value, project.gate if project else GateSettings(), datetime.date.today())
    options = shared.with_runner(Options(device.value, gpus, rerun=rerun, stage=stage), runner, namespace, in_flight)
    files, part, stored = [*(results or ()), *(more or ())], shared.read_shard(shard), None
    elsewhere = shared.read_results(files, None) if files else []
    gathering = [] if part else read_shards(*files)
    path, kept_baseline = _gate_file(file, part), []
    with Progress() as progress:
        if recheck:
            repository = Repository(recheck, key)
            _need_device(options, level == LevelChoice.certified)
            findings, rows = again.recheck(repository, only or (), rules, project, options, progress)
            tried = [Tried(f"{recheck} on this host", findings)]
        else:
            assert project
            before = Baseline(baseline or (), project.state / "results.json", level.value, key)
            if path.resolve() in {named.resolve() for named in before.files}:
                kept_baseline = before.rows
            targets = _targets(project, target)
            options = replace(options, targets=tuple(map(str, targets)))
            if not (gathering or options.on_cluster):
                _need_device(options, level == LevelChoice.certified and not elsewhere)
            workspace = Workspace(_with_new_releases(project, progress) if new else project, only or ())
            if not workspace.allowed:
                raise EnvbuildError("there is nothing to compare with", "every cell is rejected", "envbuild matrix")
            job = Gate(workspace, before, rules, options, progress, targets, elsewhere)
            candidates = [named] if named else list(newer_releases(workspace.project.catalog, workspace.allowed))
            tried = job.gather(candidates, files) if gathering else job.run(candidates, part)
            rows, stored = list(job.rows.values()), job.stored_shard
    code = exit_code([finding for it in tried for finding in it.findings], may_be_empty=new or bool(part))
    outcome = GateReport("red" if code else "green", level.value, summary(tried, code), tried)
    document = {**asdict(outcome), "cells": [row.model_dump(mode="json") for row in rows]}
    document |= {"shard": stored.model_dump(mode="json")} if stored else shards_json(gathering)
    kept = {"baseline": [row.model_dump(mode="json") for row in kept_baseline]} if kept_baseline else {}
    write_text(path, jsonlib.dumps({"format": 1, **document, **kept}, indent=1) + "\n")
    if json:
        emit(document)
    else:
        _show(tried, rows, file)
        say(outcome.summary, f"{outcome.verdict}: ", "red" if code else "green")
        print(f"Results: {path}")
    raise typer.Exit(code)


def before_parsing(options: Mapping[str, Any]) -> None:
    """Withdraw the last gate's verdict before anything can stop this one, even a mistyped flag."""
    from envbuild.gate.document import withdraw_verdict
    from envbuild.shards import parse_shard

    shard = None
    with contextlib.suppress(ValueError):
        shard = parse_shard(options.get("shard") or "")
    withdraw_verdict(_gate_file(Path(options.get("file") or shared.MATRIX), shard))


def _gate_file(file: Path, shard: Shard | None) -> Path:
    from envbuild.config.project import matrix_file, state_folder

    return state_folder(matrix_file(file)) / "gate" / f"gate{shard.suffix if shard else ''}.json"


def _read_candidate(
    framework: str | None, cuda: str | None, cudnn: str | None, recipes: Sequence[Framework]
) -> Candidate | None:
    from envbuild.gate.candidates import Candidate
    from envbuild.solver.spec import parse_framework
    from envbuild.versions import parse_version

    reader, typed = shared.Reader(), {"cuda": cuda, "cudnn": cudnn}
    spec = reader.read("framework", framework, lambda it: parse_framework(it, recipes))
    axes = [reader.read(axis, it, functools.partial(parse_version, axis)) or () for axis, it in typed.items()]
    reader.finish()
    return Candidate(spec, *axes) if spec or any(axes) else None


def _need_device(options: Options, certifying: bool) -> None:
    """Asked first, so that a runner that has lost its GPU fails even on a day with nothing new."""
    from envbuild.device import choose_device
    from envbuild.engine import Engine

    device = choose_device(Engine(), options.device, options.gpus)
    if certifying and device.kind == "cpu" and options.device == "auto":
        raise MachineError("certifying takes a GPU", device.why, "run it on a GPU host, or pass --level verified")


def _targets(project: Project, names: list[str] | None) -> Sequence[Target]:
    def called(target: Target) -> set[str]:
        return {name.lower() for name in (str(target), target.gpu.name if target.gpu else "") if name}

    known = {name for target in project.context.targets for name in called(target)}
    for name in names or ():
        if name.lower() not in known:
            raise InputError(f"{project.path} has no target {name!r}{did_you_mean(name, known)}")
    return [it for it in project.context.targets if not names or called(it) & set(map(str.lower, names))]


def _with_new_releases(project: Project, progress: Progress) -> Project:
    from envbuild.catalog import Catalog, merge_learned
    from envbuild.catalog.update import Learner
    from envbuild.net.http import Http
    from envbuild.net.uv import Uv

    http, known = Http(), project.catalog.learned
    with progress.step("look for new releases"):
        learned = Learner(http, Uv(http, project.folder).index_urls[0], known).learn()
    if not any(learned["releases"].values()):
        raise MachineError("the index lists no framework at all", hint="check your uv settings")
    return replace(
        project, catalog=Catalog(project.catalog.facts, merge_learned(known, learned), project.catalog.recipes)
    )


def _show(tried: Sequence[Tried], rows: Sequence[Row], file: Path) -> None:
    from envbuild.cli.runs import show_trouble

    print()
    for it in tried:
        print(paint(it.name, "bold"))
        for finding in it.findings:
            where = f" on {finding.target}" if finding.target else ""
            say(finding.cell + where, f"  {finding.verdict:19}", _COLOURS.get(finding.verdict, "dim"))
            compared = finding.verdict in ("pass", "regression") and finding.baseline not in (None, finding.cell)
            for line in filter(None, [compared and f"against {finding.baseline}", finding.detail]):
                say(str(line), " " * 21)
        if it.change:
            print(f"\nTo adopt it, in {file}:\n{it.change}")
        print()
    for row in rows:
        for run in row.runs:
            if run.status == "failed":
                show_trouble(row.id, run)
