"""`report`: turns results into a page, Markdown or JUnit XML."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from envbuild.api.arguments import RESULTS, PathLike, Paths, check_choice, paths
from envbuild.api.session import Session, working_in
from envbuild.errors import NEGATIVE, InputError
from envbuild.net.registry import Reference
from envbuild.report.junit import junit
from envbuild.report.markdown import markdown
from envbuild.report.page import page
from envbuild.results.cell import CellResult, merge
from envbuild.results.file import cells_in, gaps_in, read_results, shards_in
from envbuild.results.shards import StoredShard, shards_json
from envbuild.util.files import write_text

ReportFormat = Literal["html", "markdown", "junit", "none"]
_BY_SUFFIX: dict[str, ReportFormat] = {".md": "markdown", ".xml": "junit"}


@dataclass(frozen=True, kw_only=True)
class ReportResult:
    """The merged results, and the report that was made of them."""

    cells: Sequence[CellResult]
    shards: Sequence[StoredShard]
    gaps: Sequence[str]  # each way in which the shards fall short of a whole matrix
    text: str
    output: Path | None  # where the text was written, if anywhere

    @property
    def exit_code(self) -> int:
        """The command's exit code."""
        return NEGATIVE if self.gaps else 0

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        gaps = {"gaps": list(self.gaps)} if self.gaps else {}
        cells = [cell.evidence_document() for cell in self.cells]
        return {"format": 1, "cells": cells, **shards_json(self.shards), **gaps}


def report(
    results: Paths = None,
    *,
    format: ReportFormat | None = None,
    output: PathLike | None = None,
    repository: str | None = None,
    partial: bool = False,
    session: Session | None = None,
) -> ReportResult:
    """Make one report from any number of results files. The format "none" only merges them.

    HTML is written to `.envbuild/report.html`, and the others to no file, unless `output` names one. "-" names none.
    """
    check_choice("format", format, get_args(ReportFormat))
    sources = paths(results) or [RESULTS]
    destination = Path(output) if output else None
    with working_in(session):
        files = list(map(read_results, sources))
        if destination and destination.resolve() in {source.resolve() for source in sources}:
            raise InputError(f"{destination} holds results, which the report would replace")
        cells = merge(cells_in(files))
        gates = [file.gate for file in files if file.gate]
        gaps = [] if partial else gaps_in(files)
        format = format or _BY_SUFFIX.get(destination.suffix if destination else "", "html")
        text = ""
        if format == "html":
            text = page(cells, gates, Reference.parse(repository).name if repository else None, gaps)
            destination = destination or RESULTS.with_name("report.html")
        elif format == "markdown":
            text = markdown(cells, gates, gaps)
        elif format == "junit":
            text = junit(cells, gates, gaps)
        if format == "none" or str(destination) == "-":
            destination = None
        if destination:
            write_text(destination, text.encode(errors="replace").decode())
        return ReportResult(cells=cells, shards=shards_in(files), gaps=gaps, text=text, output=destination)
