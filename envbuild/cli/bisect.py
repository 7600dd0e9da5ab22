"""`envbuild bisect`: the first bad release."""

from __future__ import annotations

from typing import Annotated

import typer

from envbuild.cli import options as shared
from envbuild.cli.options import DeviceChoice, text
from envbuild.cli.output import emit, plural, say


def bisect(
    subject: Annotated[
        str, typer.Argument(metavar="WHAT", help="cuda, cudnn, the framework, an extra axis or any package.")
    ],
    good: Annotated[str, text("--good", "VERSION", "A release with which the cell passes.")],
    bad: Annotated[str | None, text("--bad", "VERSION", "One with which it fails. Default: the newest.")] = None,
    check: Annotated[str | None, text("--check", "NAME", "Go by this check alone.")] = None,
    file: shared.File = shared.MATRIX,
    only: shared.Only = None,
    device: shared.DeviceOption = DeviceChoice.auto,
    gpus: shared.Gpus = None,
    ignore_rule: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Find the first release that breaks one cell, by building and testing."""
    from envbuild.cli.output import show_diagnosis
    from envbuild.gate.bisect import Bisection
    from envbuild.pipeline import Options
    from envbuild.progress import Progress
    from envbuild.workspace import Workspace

    with Progress() as progress:
        job = Bisection(
            Workspace(file, only or (), ignore_rule or ()), subject, check, Options(device.value, gpus), progress
        )
        *skipped, first = job.run(good, bad)
    last_good = [step.release for step in job.steps if step.mark == "good"][-1]
    culprit = next(step for step in job.steps if step.release == first)
    findings = culprit.run.diagnosis if culprit.run else ()
    if json:
        steps = [{"release": step.release, "mark": step.mark, "detail": step.detail} for step in job.steps]
        answer = {"first_bad": first, "last_good": last_good, "skipped": skipped, "steps": steps}
        emit({"subject": job.subject, "cell": job.cell.id, **answer, "diagnosis": [it.model_dump() for it in findings]})
        return
    print()
    say(f"{job.subject} {first}, after {last_good}; found in {plural(len(job.steps), 'build')}", "first bad: ", "red")
    if skipped:
        say(f"It may be any of these, which couldn't be built: {', '.join(skipped)}.", "  ")
    say(culprit.detail, "  ")
    for finding in findings[:1]:
        show_diagnosis(finding)
