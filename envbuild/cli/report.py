"""`envbuild report`: results as a page, Markdown or JUnit XML."""

from __future__ import annotations

import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from envbuild.cli import options as shared
from envbuild.cli.options import text
from envbuild.cli.output import emit
from envbuild.errors import NEGATIVE, InputError, printable


class ReportFormat(str, enum.Enum):
    html = "html"
    markdown = "markdown"
    junit = "junit"


_BY_SUFFIX = {".md": ReportFormat.markdown, ".xml": ReportFormat.junit}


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
    from envbuild.files import write_text
    from envbuild.gate.document import read_gate
    from envbuild.net.registry import Reference
    from envbuild.records import merge
    from envbuild.report.junit import junit
    from envbuild.report.markdown import markdown
    from envbuild.report.page import page
    from envbuild.shards import gaps_in, read_shards, shards_json

    rows = merge(shared.read_results(results, more))
    paths = shared.results_files(results, more)
    gates = list(filter(None, map(read_gate, paths)))
    if output and output.resolve() in {path.resolve() for path in paths}:
        raise InputError(f"{output} holds results, which the report would replace")
    gaps = [] if partial else gaps_in(paths)
    if json:
        emit(
            {
                "cells": [row.model_dump(mode="json") for row in rows],
                **shards_json(read_shards(*paths)),
                **({"gaps": gaps} if gaps else {}),
            }
        )
    if output or not json:
        format = format or _BY_SUFFIX.get(output.suffix if output else "", ReportFormat.html)
        if format == ReportFormat.html:
            content = page(rows, gates, repository and Reference.parse(repository).name, gaps)
            output = output or shared.RESULTS.with_name("report.html")
        else:
            content = (markdown if format == ReportFormat.markdown else junit)(rows, gates, gaps)
        if output is None or str(output) == "-":
            print(content, end="")
        else:
            write_text(output, content.encode(errors="replace").decode())
            print(f"Wrote {output}\n" * (not json), end="")
    if gaps:
        print(printable(f"These results are not whole: {'; '.join(gaps)}."), file=sys.stderr)
        raise typer.Exit(NEGATIVE)
