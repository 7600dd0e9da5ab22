"""`gate`: tries new releases across a matrix, against a baseline."""

from __future__ import annotations

import contextlib
import datetime
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from envbuild.api import learn
from envbuild.api.arguments import (
    MATRIX,
    DeviceName,
    LevelName,
    PathLike,
    Paths,
    Reader,
    RunnerName,
    Texts,
    check_choice,
    paths,
    read_shard,
    texts,
    with_runner,
)
from envbuild.api.session import Session, working_in
from envbuild.catalog import Catalog, merge_learned
from envbuild.config.gate import GateSettings
from envbuild.config.project import Project, load_project, matrix_file, state_folder
from envbuild.errors import EnvbuildError, InputError, MachineError, did_you_mean
from envbuild.gate.baseline import Baseline
from envbuild.gate.candidates import Candidate, newer_releases
from envbuild.gate.compare import GateRules, exit_code
from envbuild.gate.recheck import recheck as recheck_images
from envbuild.gate.trial import Gate
from envbuild.net.uv import Uv
from envbuild.pipeline.options import BuildOptions
from envbuild.pipeline.selection import select
from envbuild.pipeline.services import Services
from envbuild.release.repository import Repository
from envbuild.results.cell import CellResult
from envbuild.results.file import cells_in, read_results, shards_in
from envbuild.results.gate import CandidateReport, GateReport, summary, withdraw_verdict
from envbuild.results.shards import Shard, StoredShard, parse_shard, shards_json
from envbuild.runners.docker_gpus import choose_device
from envbuild.solver.model import Target
from envbuild.solver.spec import parse_framework
from envbuild.util.files import write_text


@dataclass(frozen=True, kw_only=True)
class GateResult:
    """A gate's verdict, with the results of the candidates' cells."""

    level: LevelName
    candidates: list[CandidateReport]
    cells: Sequence[CellResult]
    file: Path  # where all this is stored
    may_be_empty: bool = False  # having nothing to compare is no fault, as for a schedule or a shard
    shard: StoredShard | None = None  # the part that this gate did
    shards: Sequence[StoredShard] = ()  # the parts that it was gathered from

    @property
    def exit_code(self) -> int:
        """The command's exit code."""
        return exit_code([finding for report in self.candidates for finding in report.findings], self.may_be_empty)

    @property
    def verdict(self) -> Literal["green", "red"]:
        """Whether the candidates may be adopted."""
        return "red" if self.exit_code else "green"

    @property
    def summary(self) -> str:
        """The findings in one sentence."""
        return summary(self.candidates, self.exit_code)

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        report = GateReport(self.verdict, self.level, self.summary, self.candidates)
        parts = {"shard": self.shard.model_dump(mode="json")} if self.shard else shards_json(self.shards)
        return {"format": 1, **asdict(report), "cells": [cell.evidence_document() for cell in self.cells], **parts}


def gate(
    *,
    cuda: str | None = None,
    cudnn: str | None = None,
    framework: str | None = None,
    new: bool = False,
    recheck: str | None = None,
    baseline: Paths = None,
    results: Paths = None,
    target: Texts = None,
    level: LevelName = "certified",
    key: str | None = None,
    file: PathLike = MATRIX,
    only: Texts = None,
    device: DeviceName = "auto",
    gpus: str | None = None,
    rerun: bool = False,
    runner: RunnerName = "docker",
    stage: str | None = None,
    namespace: str | None = None,
    in_flight: int | None = None,
    shard: str | None = None,
    session: Session | None = None,
) -> GateResult:
    """Try a new release across the matrix, against a baseline. A red verdict is a result, not an exception."""
    with working_in(session) as services:
        withdraw_last_verdict(file, shard)
        check_choice("device", device)
        check_choice("level", level)
        has_matrix = Path(file) != MATRIX or MATRIX.exists()
        project = load_project(Path(file)) if has_matrix else None
        named = _read_candidate(framework, cuda, cudnn, project)
        if bool(named) + bool(new) + bool(recheck) != 1:
            hint = "--cuda, --cudnn or --framework; or --new; or --recheck REPO"
            raise InputError("name one thing to try", hint=hint)
        if recheck and (baseline or results or target or stage or shard or runner != "docker"):
            raise InputError("--recheck holds each image against its own certificate, on this host alone")
        rules = GateRules(level, project.gate if project else GateSettings(), datetime.date.today())
        options = BuildOptions(device=device, gpus=gpus, rerun=rerun, stage=stage)
        options = with_runner(options, runner, namespace, in_flight)
        part = read_shard(shard)
        path = _gate_file(file, part)

        if recheck:
            repository = Repository(recheck, services.http(), key)
            _require_device(options, services, certifying=level == "certified")
            findings, cells = recheck_images(repository, texts(only), rules, project, options, services)
            report = CandidateReport(f"{recheck} on this host", findings)
            return _stored(GateResult(level=level, candidates=[report], cells=cells, file=path))

        project = project or load_project(Path(file))
        files = {results_file: read_results(results_file) for results_file in paths(results)}
        gathered = [] if part else shards_in(files.values())
        before = Baseline(_baseline_names(baseline), project.state_folder / "results.json", level, services.http(), key)
        targets = _targets(project, texts(target))
        if not gathered and runner == "docker":
            _require_device(options, services, certifying=level == "certified" and not cells_in(files.values()))
        selection = select(_with_new_releases(project, services) if new else project, texts(only))
        if not selection.allowed:
            raise EnvbuildError("there is nothing to compare with", "every cell is rejected", "envbuild matrix")
        trial = Gate(
            selection=selection,
            baseline=before,
            rules=rules,
            options=replace(options, targets=tuple(map(str, targets))),
            services=services,
            targets=targets,
            elsewhere=cells_in(files.values()),
        )
        candidates = [named] if named else list(newer_releases(selection.project.catalog, selection.allowed))
        reports = trial.gather(candidates, files) if gathered else trial.run(candidates, part)
        result = GateResult(
            level=level,
            candidates=reports,
            cells=list(trial.results.values()),
            file=path,
            may_be_empty=new or bool(part),
            shard=trial.stored_shard,
            shards=gathered,
        )
        replaces_baseline = path.resolve() in {baseline_file.resolve() for baseline_file in before.files}
        return _stored(result, kept_baseline=before.results if replaces_baseline else ())


def withdraw_last_verdict(file: PathLike, shard: str | None) -> None:
    """Turn the last gate's file red. The arguments are as typed, since this comes before anything can refuse them."""
    part = None
    with contextlib.suppress(ValueError):
        part = parse_shard(shard or "")
    withdraw_verdict(_gate_file(file, part))


def _baseline_names(given: Paths) -> list[str]:
    """Return the values of --baseline as texts, since each may name a repository as well as a file."""
    if isinstance(given, str | Path):
        return [str(given)]
    return [str(name) for name in given or ()]


def _gate_file(file: PathLike, shard: Shard | None) -> Path:
    return state_folder(matrix_file(Path(file))) / "gate" / f"gate{shard.suffix if shard else ''}.json"


def _stored(result: GateResult, kept_baseline: Sequence[CellResult] = ()) -> GateResult:
    """Write a result to its file, and return it. A baseline that was read from that file is kept in it."""
    document = result.json()
    if kept_baseline:
        document["baseline"] = [cell.evidence_document() for cell in kept_baseline]
    write_text(result.file, json.dumps(document, indent=1) + "\n")
    return result


def _read_candidate(
    framework: str | None, cuda: str | None, cudnn: str | None, project: Project | None
) -> Candidate | None:
    """Return the candidate that --framework, --cuda and --cudnn name together, or None if they name nothing."""
    recipes = project.catalog.recipes if project else ()
    reader = Reader()
    spec = reader.read("framework", framework, lambda text: parse_framework(text, recipes))
    candidate = Candidate(spec, reader.version("cuda", cuda), reader.version("cudnn", cudnn))
    reader.finish()
    return candidate if spec or candidate.cuda or candidate.cudnn else None


def _require_device(options: BuildOptions, services: Services, certifying: bool) -> None:
    """Ask for the GPU first, so that a host that has lost it fails even on a day with nothing new."""
    device = choose_device(services.engine(), options.device, options.gpus)
    if certifying and device.kind == "cpu" and options.device == "auto":
        raise MachineError("certifying takes a GPU", device.why, "run it on a GPU host, or pass --level verified")


def _targets(project: Project, names: Sequence[str]) -> list[Target]:
    """Return the targets that --target names, by their names or their GPUs, or else all of them."""

    def names_of(target: Target) -> set[str]:
        return {name.lower() for name in (str(target), target.gpu.name if target.gpu else "") if name}

    known = {name for target in project.context.targets for name in names_of(target)}
    for name in names:
        if name.lower() not in known:
            raise InputError(f"{project.path} has no target {name!r}{did_you_mean(name, known)}")
    wanted = {name.lower() for name in names}
    return [target for target in project.context.targets if not wanted or names_of(target) & wanted]


def _with_new_releases(project: Project, services: Services) -> Project:
    """Return the project with a catalog that knows what the index has today. Nothing is stored."""
    http, catalog = services.http(), project.catalog
    with services.progress.step("look for new releases"):
        learned = learn.Learner(http, Uv(http, project.folder).index_urls[0], catalog.learned).learn()
    if not any(learned["releases"].values()):
        raise MachineError("the index lists no framework at all", hint="check your uv and pip settings")
    return replace(project, catalog=Catalog(catalog.facts, merge_learned(catalog.learned, learned), catalog.recipes))
