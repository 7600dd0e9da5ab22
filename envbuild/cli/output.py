"""Printing: one JSON document, or text that fits the terminal."""

from __future__ import annotations

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

import typer

from envbuild.errors import printable

if TYPE_CHECKING:
    from envbuild.results.run import Diagnosis
    from envbuild.solver.model import Cell

_COLOURS = {"red": "1;31", "green": "1;32", "yellow": "33", "cyan": "36", "dim": "2", "bold": "1"}


class Result(Protocol):
    """What a function of the API returns."""

    @property
    def exit_code(self) -> int:
        """The command's exit code."""

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""


R = TypeVar("R", bound=Result)


def finish(result: R, as_json: bool, show: Callable[[R], None]) -> NoReturn:
    """Print a command's result, as JSON or through `show`, and exit with its code."""
    if as_json:
        emit(result.json())
    else:
        show(result)
    raise typer.Exit(result.exit_code)


def emit(document: Mapping[str, Any]) -> None:
    """Print one JSON document, indented only at a terminal."""
    print(json.dumps({"format": 1, **document}, indent=1 if sys.stdout.isatty() else None))


def width() -> int:
    return max(60, min(120, shutil.get_terminal_size((80, 24)).columns))


def paint(text: str, colour: str | None) -> str:
    plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain or not colour else f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"


def say(text: str, label: str = "", colour: str | None = None) -> None:
    """A paragraph, hanging from its label."""
    text = printable(text)
    lines = textwrap.wrap(text, max(30, width() - len(label)), break_long_words=False, break_on_hyphens=False)
    print(paint(label, colour) + f"\n{' ' * len(label)}".join(lines))


def table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading."""
    widths = [max(len(row[at]) for row in rows) for at in range(len(rows[0]))]
    for number, row in enumerate(rows):
        line = "  ".join(text.ljust(size) for text, size in zip(row, widths, strict=True)).rstrip()
        print(paint(line, None if number else "bold"))


def show_diagnosis(finding: Diagnosis, indent: str = "  ") -> None:
    say(f"{finding.cause}. {finding.explanation}", f"{indent}cause: ")
    say(finding.fix, f"{indent}  fix: ")


def stack_words(cell: Cell) -> str:
    parts = [f"{cell.framework} {cell.version}" if cell.version else str(cell.request.spec)]
    named = (("CUDA", cell.cuda), ("cuDNN", cell.cudnn), ("Python", cell.python), *cell.axes.items())
    return ", ".join([*parts, *(f"{title} {value}" for title, value in named if value)])
