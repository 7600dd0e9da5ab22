"""`envbuild gate`: try a new release across the matrix."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from envbuild import api
from envbuild.api.arguments import MATRIX
from envbuild.cli import options as shared
from envbuild.cli.options import DeviceChoice, LevelChoice, flag, text
from envbuild.cli.output import finish, paint, say
from envbuild.cli.progress import terminal_session

if TYPE_CHECKING:
    from envbuild.results.gate import GateFinding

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
    file: shared.File = MATRIX,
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
    files = [*(results or ()), *(more or ())]
    with terminal_session() as session:
        result = api.gate(
            cuda=cuda,
            cudnn=cudnn,
            framework=framework,
            new=new,
            recheck=recheck,
            baseline=baseline,
            results=files,
            target=target,
            level=level.value,
            key=key,
            file=file,
            only=only,
            device=device.value,
            gpus=gpus,
            rerun=rerun,
            runner=runner.value,
            stage=stage,
            namespace=namespace,
            in_flight=in_flight,
            shard=shard,
            session=session,
        )
    finish(result, json, functools.partial(_show, matrix_file=file))


def before_parsing(options: Mapping[str, Any]) -> None:
    """Withdraw the last gate's verdict before anything can stop this one, even a mistyped flag."""
    from envbuild.api.gating import withdraw_last_verdict

    withdraw_last_verdict(options.get("file") or MATRIX, options.get("shard"))


def _show(result: api.GateResult, matrix_file: Path) -> None:
    """Print each candidate's findings, then the runs that failed, and last the verdict."""
    from envbuild.cli.runs import show_failed_runs

    print()
    for candidate in result.candidates:
        print(paint(candidate.name, "bold"))
        for finding in candidate.findings:
            _show_finding(finding)
        if candidate.change:
            print(f"\nTo adopt it, in {matrix_file}:\n{candidate.change}")
        print()
    show_failed_runs(result.cells)
    say(result.summary, f"{result.verdict}: ", result.verdict)
    print(f"Results: {result.file}")


def _show_finding(finding: GateFinding) -> None:
    subject = f"{finding.cell} on {finding.target}" if finding.target else finding.cell
    label = f"  {finding.verdict:19}"
    indent = " " * len(label)
    say(subject, label, _COLOURS.get(finding.verdict, "dim"))
    if finding.verdict in ("pass", "regression") and finding.baseline not in (None, finding.cell):
        say(f"against {finding.baseline}", indent)
    if finding.detail:
        say(finding.detail, indent)
