"""`matrix`: solves a matrix, and builds and tests it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from envbuild.api.arguments import (
    MATRIX,
    DeviceName,
    LevelName,
    PathLike,
    RunnerName,
    Texts,
    check_choice,
    check_count,
    read_one,
    read_shard,
    texts,
    with_runner,
)
from envbuild.api.session import Session, working_in
from envbuild.config.project import load_project
from envbuild.config.values import parse_size
from envbuild.errors import MACHINE, NEGATIVE, EnvbuildError, InputError
from envbuild.lock.update import LockPolicy
from envbuild.pipeline.selection import Selection, lock_selection, select
from envbuild.results.cell import CellResult, StoredTarget
from envbuild.results.file import results_document
from envbuild.results.run import exit_code_of
from envbuild.results.shards import MOST_CI_JOBS, Shard

if TYPE_CHECKING:
    from envbuild.pipeline.build_plan import Forecast
    from envbuild.pipeline.main_job import BuildSummary
    from envbuild.pipeline.options import BuildOptions


# Each flag, with those that it can't be combined with.
_CONTRADICTIONS = {
    "--stage": ["--from"],
    "--from": ["--disk-budget", "--no-smoke", "--dry-run"],
    "--no-smoke": ["--publish", "--rerun", "--gpus"],
    "--runner": ["--dry-run"],
    "--first": ["--no-smoke", "--dry-run", "--disk-budget"],
}


@dataclass(frozen=True, kw_only=True)
class CiJob:
    """One shard, as an entry of a GitHub job matrix."""

    shard: str
    index: int
    name: str
    cells: list[str]


@dataclass(frozen=True, kw_only=True)
class MatrixResult:
    """The selected cells. At most one of `build`, `forecast` and `jobs` is set, by what was asked for."""

    cells: Sequence[CellResult]
    targets: Sequence[StoredTarget]
    image_name: str  # the engine has each built cell as IMAGE_NAME:ID
    build: BuildSummary | None = None
    forecast: Forecast | None = None
    jobs: Sequence[CiJob] | None = None
    options: BuildOptions | None = None
    has_work: bool = True  # False if every cell of every shard is rejected

    @property
    def exit_code(self) -> int:
        """The command's exit code."""
        if self.forecast:
            return MACHINE if self.forecast.obstacle else self._unless_empty()
        if self.build is None:
            return 0
        refusal = NEGATIVE if any(outcome.refusal for outcome in self.build.published) else 0
        if self.build.first:  # the failures of newer cells were expected, but one that couldn't be tried was not
            return MACHINE if any(run.error for run in self.build.attempts) else refusal
        statuses = [*(cell.status for cell in self.cells), *(run.status for run in self.build.attempts)]
        return exit_code_of(statuses) or refusal or self._unless_empty()

    def _unless_empty(self) -> int:
        """Return the exit code for success, unless there was nothing to build."""
        return 0 if self.has_work else NEGATIVE

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        if self.jobs is not None:
            return {"include": list(map(asdict, self.jobs))}
        document = results_document(self.cells, self.build.shard if self.build else None)
        if self.forecast:
            document["dry_run"] = asdict(self.forecast)
        if self.build and self.options and self.options.publish:
            document["published"] = [outcome.json() for outcome in self.build.published]
        if self.build and self.options and self.options.first:
            document["first"] = self.build.first
        return document


def matrix(
    *,
    file: PathLike = MATRIX,
    only: Texts = None,
    build: bool = False,
    first: bool = False,
    device: DeviceName = "auto",
    gpus: str | None = None,
    locked: bool = False,
    rerun: bool = False,
    results: PathLike | None = None,
    stage: str | None = None,
    from_: str | None = None,
    publish: str | None = None,
    level: LevelName = "certified",
    key: str | None = None,
    no_smoke: bool = False,
    jobs: int | None = None,
    disk_budget: str | None = None,
    offline: bool = False,
    dry_run: bool = False,
    runner: RunnerName = "docker",
    namespace: str | None = None,
    in_flight: int | None = None,
    shard: str | None = None,
    format: Literal["grid", "github"] = "grid",
    shards: int | None = None,
    ignore_rule: Texts = None,
    session: Session | None = None,
) -> MatrixResult:
    """Solve the matrix, and with `build` or `from_` test its cells. A cell that fails is a result, not an error."""
    check_choice("device", device)
    check_choice("level", level)
    check_choice("format", format, ("grid", "github"))
    check_count("jobs", jobs)
    check_count("shards", shards, MOST_CI_JOBS)
    does_main_job = build or bool(from_)
    build_flags = {
        "--device": device != "auto",
        "--gpus": gpus,
        "--rerun": rerun,
        "--results": results,
        "--stage": stage,
        "--from": from_,
        "--publish": publish,
        "--no-smoke": no_smoke,
        "--jobs": jobs,
        "--level": level != "certified",
        "--key": key,
        "--disk-budget": disk_budget,
        "--dry-run": dry_run,
        "--first": first,
        "--runner": runner != "docker",
        "--namespace": namespace,
        "--in-flight": in_flight,
    }
    _check_build_flags(build_flags, does_main_job)
    if shards and format != "github":
        raise InputError("--shards has no effect without --format github", hint="--shard I/N takes one part")
    if format == "github" and (does_main_job or shard):
        raise github_only_lists()
    if first and shard:
        raise InputError("--first and --shard contradict each other")

    with working_in(session) as services:
        project = load_project(Path(file), texts(ignore_rule))
        selection = select(project, texts(only), read_shard(shard))
        targets = list(map(StoredTarget.of, project.context.targets))
        result = MatrixResult(cells=(), targets=targets, image_name=project.image_name, has_work=selection.has_work)
        if not does_main_job:
            if locked:
                lock_selection(selection, LockPolicy(frozen=True), services)
            cells = list(map(selection.planned, selection.selected))
            return replace(result, cells=cells, jobs=_ci_jobs(selection, shards) if format == "github" else None)

        from envbuild.pipeline.main_job import build_matrix, forecast
        from envbuild.pipeline.options import BuildOptions

        options = BuildOptions(
            device=device,
            gpus=gpus,
            results=Path(results) if results else None,
            locked=locked,
            offline=offline,
            rerun=rerun,
            stage=stage,
            source=from_,
            publish=publish,
            level=level,
            key=key,
            smoke=not no_smoke,
            jobs=jobs,
            budget=read_one("disk-budget", disk_budget, parse_size),
            first=first,
        )
        options = with_runner(options, runner, namespace, in_flight)
        if dry_run:
            selection, cells, plan = forecast(selection, options, services)
            return replace(result, cells=cells, forecast=plan, options=options, has_work=selection.has_work)
        summary = build_matrix(selection, options, services)
        return replace(result, cells=summary.cells, build=summary, options=options, has_work=summary.has_work)


def github_only_lists() -> InputError:
    """Return the error for `--format github` beside a flag that asks for more than the list of jobs."""
    return InputError("--format github only lists the jobs", hint="each of them runs `matrix --build --shard I/N`")


def _check_build_flags(flags: Mapping[str, object], does_main_job: bool) -> None:
    """Refuse flags that contradict each other, or that would have no effect."""
    given = [name for name, value in flags.items() if value]
    for flag, others in _CONTRADICTIONS.items():
        for other in others:
            if flag in given and other in given:
                raise InputError(f"{flag} and {other} contradict each other")
    if given and not does_main_job:
        raise InputError(f"{given[0]} has no effect without --build")
    for name in ("--level", "--key"):
        if name in given and "--publish" not in given:
            raise InputError(f"{name} has no effect without --publish")


def _ci_jobs(selection: Selection, count: int | None) -> list[CiJob]:
    """Cut the cells into at most `count` shards, and return a CI job for each. By default each cell gets its own."""
    if not selection.has_work:
        raise EnvbuildError("there is nothing to build", "every cell is rejected", "`envbuild matrix` says why")
    parts = selection.parts(count or MOST_CI_JOBS, none_empty=True)
    allowed = {cell.id for cell in selection.allowed}
    jobs = []
    for number, part in enumerate(parts, 1):
        cell_ids = [cell.id for cell in part if cell.id in allowed]
        name = f"{cell_ids[0]} and {len(cell_ids) - 1} more" if len(cell_ids) > 1 else "".join(cell_ids)
        jobs.append(CiJob(shard=str(Shard(number, len(parts))), index=number, name=name, cells=cell_ids))
    return jobs
