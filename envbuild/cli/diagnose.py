"""`envbuild diagnose` and `envbuild doctor`: what is wrong with a log, and with this host."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from envbuild import api
from envbuild.cli import options as shared
from envbuild.cli.output import finish, say, stack_words

_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


def diagnose(
    file: Annotated[str, typer.Argument(help="A log, or - for standard input.")] = "-", json: shared.Json = False
) -> None:
    """Explain a failure log: the cause, the line that shows it, and a fix."""
    if file == "-" and sys.stdin.isatty():
        print("Paste the log, then press Ctrl-D.", file=sys.stderr)
    finish(api.diagnose(sys.stdin.buffer if file == "-" else file), json, _show_findings)


def doctor(json: shared.Json = False) -> None:
    """Examine this host: engine, toolkit, GPUs, driver and disk. Exits 3 if it has a problem."""
    finish(api.doctor(), json, _show_host)


def _show_findings(result: api.DiagnoseResult) -> None:
    """Print each cause that a log shows, with its line and its fix."""
    if all(finding.cause == "harmless" for finding in result.findings):
        say("no known cause" + (". These lines look alarming, but aren't it:" if result.findings else ""))
    for number, finding in enumerate(result.findings):
        is_harmless = finding.cause == "harmless"
        if number or is_harmless:
            print()
        say(finding.explanation, f"{finding.cause}: ", "dim" if is_harmless else "red")
        say(finding.line, "  line: ")
        say(finding.fix, "   fix: ")


def _show_host(result: api.DoctorResult) -> None:
    """Print the findings about this host, and the newest stack of each framework."""
    for item in result.items:
        label = f"{item.status:8}{item.name:10}"
        say(item.detail, label, _COLOURS[item.status])
        if item.fix:
            say(item.fix, "fix: ".rjust(len(label)))
    has_gpu = any(item.name == "driver" and item.status == "ok" for item in result.items)
    scope = "that this host can run" if has_gpu else "(for no GPU in particular)"
    print(f"\nThe newest stacks {scope}:")
    for cell in result.newest:
        say(f"{cell.framework}: none; {cell.reasons[0].message}" if cell.reasons else stack_words(cell), "  ")
