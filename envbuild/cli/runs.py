"""Runs, in words: what failed and why, and what a pass does and doesn't amount to."""

from __future__ import annotations

from collections.abc import Sequence

from envbuild.cli.output import say, show_diagnosis
from envbuild.report import where
from envbuild.results.run import Run
from envbuild.suite.cifar import Dataset
from envbuild.suite.device import Device
from envbuild.util.text import plural

MOST_FAILURES = 3


def show_trouble(name: str, run: Run) -> None:
    failures = run.failures
    if failures:
        say(name + (f" ({where(run)})" if run.config_digest else ""), "FAIL ", "red")
    else:
        name += f" for {run.target}" * bool(run.target)
        say(f"{name} (says nothing about the cell; tried again next time)", "ERROR ", "yellow")
        say(run.error or "", "  ")
    for check in failures[:MOST_FAILURES]:
        say(("required, but skipped: " if check.status == "skip" else "") + check.detail, f"  {check.name}: ")
    if len(failures) > MOST_FAILURES:
        say(", ".join(check.name for check in failures[MOST_FAILURES:]), "  also: ")
    show_cause(run)


def show_cause(run: Run) -> None:
    if run.diagnosis:
        show_diagnosis(run.diagnosis[0])
    elif run.failures:
        print("  cause: no known cause")
    if run.log:
        print(f"    log: {run.log}")
    print()


def why_uncertified(device: Device, dataset: Dataset | None, passed: Sequence[Run]) -> str:
    """For runs that were verified and no more."""
    causes = []
    if device.kind == "cpu":
        causes.append(f"no GPU was used, because {device.why}")
    elif on_cpu := sum(run.device == "cpu" for run in passed):
        causes.append(
            f"{plural(on_cpu, 'cell')} ran on the CPU, being for other machines or of a recipe that can't certify"
        )
    if dataset and dataset.shortfall:
        causes.append(dataset.shortfall)
    return "; and ".join(causes)
