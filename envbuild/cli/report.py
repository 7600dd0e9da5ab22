"""`envbuild report`: results as a page, Markdown or JUnit XML."""

from __future__ import annotations

import enum
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envbuild import api
from envbuild.cli import options as shared
from envbuild.cli.options import text
from envbuild.cli.output import finish
from envbuild.errors import printable

if TYPE_CHECKING:
    from envbuild.api import reporting


class ReportFormat(str, enum.Enum):
    html = "html"
    markdown = "markdown"
    junit = "junit"


def report(
    more: shared.MoreResults = None,
    results: shared.Results = None,
    format: Annotated[ReportFormat | None, typer.Option(help="Default: by the output's name, else html.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: .envbuild/report.html; the others go to stdout."),
    ] = None,
    repository: Annotated[str | None, text("--repository", "REPO", "Put pull commands for it in the page.")] = None,
    partial: shared.Partial = False,
    json: shared.Json = False,
) -> None:
    """Write one report from any number of results files. --json prints them merged. Exits 1 if a shard is missing."""
    format_name: reporting.ReportFormat | None = format.value if format else None
    if json and not output:  # the merged results are all that is printed
        format_name = "none"
    result = api.report(
        [*(results or ()), *(more or ())],
        format=format_name,
        output=output,
        repository=repository,
        partial=partial,
    )
    if result.gaps:
        print(printable(f"These results are not whole: {'; '.join(result.gaps)}."), file=sys.stderr)
    finish(result, json, _show)


def _show(result: api.ReportResult) -> None:
    if result.output:
        print(f"Wrote {result.output}")
    else:
        print(result.text, end="")
