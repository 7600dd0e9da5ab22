"""`envbuild bisect`: the first bad release."""

from __future__ import annotations

from typing import Annotated

import typer

from envbuild import api
from envbuild.api.arguments import MATRIX
from envbuild.cli import options as shared
from envbuild.cli.options import DeviceChoice, text
from envbuild.cli.output import finish, say, show_diagnosis
from envbuild.cli.progress import terminal_session
from envbuild.util.text import plural


def bisect(
    subject: Annotated[
        str, typer.Argument(metavar="WHAT", help="cuda, cudnn, the framework, an extra axis or any package.")
    ],
    good: Annotated[str, text("--good", "VERSION", "A release with which the cell passes.")],
    bad: Annotated[str | None, text("--bad", "VERSION", "One with which it fails. Default: the newest.")] = None,
    check: Annotated[str | None, text("--check", "NAME", "Go by this check alone.")] = None,
    file: shared.File = MATRIX,
    only: shared.Only = None,
    device: shared.DeviceOption = DeviceChoice.auto,
    gpus: shared.Gpus = None,
    ignore_rule: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Find the first release that breaks one cell, by building and testing."""
    with terminal_session() as session:
        result = api.bisect(
            subject,
            good=good,
            bad=bad,
            check=check,
            file=file,
            only=only,
            device=device.value,
            gpus=gpus,
            ignore_rule=ignore_rule,
            session=session,
        )
    finish(result, json, _show)


def _show(result: api.BisectResult) -> None:
    print()
    found = f"{result.subject} {result.first_bad}, after {result.last_good}"
    say(f"{found}; found in {plural(len(result.steps), 'build')}", "first bad: ", "red")
    if result.skipped:
        say(f"It may be any of these, which couldn't be built: {', '.join(result.skipped)}.", "  ")
    say(result.culprit.detail, "  ")
    if result.diagnosis:
        show_diagnosis(result.diagnosis[0])
