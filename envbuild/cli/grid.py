"""The matrix as a grid: a row for each stack, a column for each Python, and notes below."""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Iterator, Sequence

from envbuild.cli.output import paint, say, width
from envbuild.report import axes_text, label_of
from envbuild.results.cell import CellResult, StoredReason, StoredTarget
from envbuild.solver.cell_id import framework_title
from envbuild.util.text import plural
from envbuild.util.versions import ver

_COLOURS = {"rejected": "dim", "error": "yellow", "failed": "red", "verified": "cyan", "certified": "green"}
_HEADINGS = ("framework", "CUDA", "cuDNN", "with")
_Entry = tuple[str, str | None]  # text and colour
MOST_NOTES = 200


class _Notes:
    """Gives each target a letter, and each distinct remark a number."""

    def __init__(self, targets: Sequence[StoredTarget]) -> None:
        self._letters = {_identity(target): _letter(place) for place, target in enumerate(targets)}
        self._targets = targets
        self.numbers: dict[tuple[str, StoredReason], int] = {}

    def _remarks(self, cell: CellResult) -> Iterator[tuple[str, StoredReason]]:
        """Yield each reason that bears on a cell, with the words that introduce it."""
        yield from (("", reason) for reason in cell.reasons)
        yield from (("ignored: ", reason) for reason in cell.ignored_rules)
        if not cell.reasons:
            for target in cell.targets:
                yield from ((f"not for {self._letters[_identity(target)]}: ", reason) for reason in target.reasons)
            yield from (("warning: ", reason) for reason in cell.warnings)

    def entry(self, cell: CellResult) -> _Entry:
        """Return a cell's place in the grid: its status, the targets that it serves, and its remarks' numbers."""
        separator = "," if len(self._letters) > 26 else ""
        served = separator.join(self._letters[_identity(target)] for target in cell.targets if target.served)
        numbers = sorted({self.numbers.setdefault(remark, len(self.numbers) + 1) for remark in self._remarks(cell)})
        marks = f"[{','.join(map(str, numbers))}]" if numbers else ""
        return " ".join(filter(None, [label_of(cell.status, cell.runs), served, marks])), _COLOURS.get(cell.status)

    def show(self) -> None:
        """Print what the letters and the numbers stand for."""
        for target in self._targets:
            count = f", {plural(target.gpus, 'GPU')}" if target.gpus else ""
            say(f"{target.name}{count}", f"{self._letters[_identity(target)]} = ")
        label_width = len(str(min(len(self.numbers), MOST_NOTES))) + 3
        for (introduction, reason), number in list(self.numbers.items())[:MOST_NOTES]:
            say(f"{introduction}{reason.message} ({reason.rule})", f"[{number}]".ljust(label_width))
        if len(self.numbers) > MOST_NOTES:
            print(f"and {len(self.numbers) - MOST_NOTES} more; narrow it with --only, or see --json")


def _identity(target: StoredTarget) -> tuple[object, ...]:
    return target.name, target.capability, target.driver, target.gpus


def _letter(place: int) -> str:
    return (_letter(place // 26 - 1) if place >= 26 else "") + string.ascii_uppercase[place % 26]


def _row_of(cell: CellResult) -> tuple[str, ...]:
    return framework_title(cell.id, cell.framework), cell.cuda or "-", cell.cudnn or "-", axes_text(cell.axes) or "-"


def show_grid(results: Sequence[CellResult], targets: Sequence[StoredTarget]) -> None:
    if not results:
        return
    notes = _Notes(targets)
    shown = 4 if any(cell.axes for cell in results) else 3
    by_row: dict[tuple[str, ...], dict[str, CellResult]] = defaultdict(dict)
    for cell in results:
        by_row[_row_of(cell)[:shown]][cell.python or ""] = cell
    pythons = sorted({it for row in by_row.values() for it in row}, key=lambda text: ver(text or "99"))
    rows = {key: {it: notes.entry(row[it]) for it in pythons if it in row} for key, row in by_row.items()}
    left = [max(len(key[at]) for key in (_HEADINGS, *rows)) + 2 for at in range(shown)]
    titles = {python: f"Python {python or 'any'}" for python in pythons}
    sizes = {it: max(len(titles[it]), *(len(row[it][0]) for row in rows.values() if it in row)) + 2 for it in pythons}
    for columns in _fitting(sizes, width() - sum(left) + 2):
        heading = [*map(str.ljust, _HEADINGS, left), *(titles[it].ljust(sizes[it]) for it in columns)]
        print(paint("".join(heading).rstrip(), "bold"))
        for key, row in rows.items():
            if any(python in row for python in columns):
                entries = [(*row.get(python, ("", None)), sizes[python]) for python in columns]
                cells = (paint(text, colour) + " " * (size - len(text)) for text, colour, size in entries)
                print("".join([*map(str.ljust, key, left), *cells]).rstrip())
        print()
    if notes.numbers or targets:
        notes.show()
        print()


def _fitting(sizes: dict[str, int], room: int) -> list[list[str]]:
    """Columns that don't fit go into another grid below."""
    grids: list[list[str]] = []
    for name, size in sizes.items():
        if not grids or sum(map(sizes.__getitem__, grids[-1])) + size > room:
            grids.append([])
        grids[-1].append(name)
    return grids
