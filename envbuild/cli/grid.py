"""The matrix as a grid: a row for each stack, a column for each Python, and notes below."""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Iterator, Sequence

from envbuild.cli.output import paint, plural, say, width
from envbuild.report import axes_text, label_of
from envbuild.results import Outcome
from envbuild.solver.model import Cell, Reason, Target
from envbuild.versions import dotted, ver

_COLOURS = {"rejected": "dim", "error": "yellow", "failed": "red", "verified": "cyan", "certified": "green"}
_HEADINGS = ("framework", "CUDA", "cuDNN", "with")
_Entry = tuple[str, str | None]  # text and colour
MOST_NOTES = 200


class _Notes:
    """Each distinct remark gets a number."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.letters = {target: _letter(place) for place, target in enumerate(targets)}
        self.numbers: dict[tuple[str, Reason], int] = {}

    def _remarks(self, outcome: Outcome) -> Iterator[tuple[str, Reason]]:
        cell = outcome.cell
        yield from (("", reason) for reason in cell.reasons)
        yield from (("ignored: ", reason) for reason in outcome.overruled)
        if not cell.reasons:
            for target, reasons in cell.unserved:
                yield from ((f"not for {self.letters[target]}: ", reason) for reason in reasons)
            yield from (("warning: ", reason) for reason in cell.warnings)

    def entry(self, outcome: Outcome) -> _Entry:
        text, colour = label_of(outcome.status, outcome.runs), _COLOURS.get(outcome.status)
        served = ("," if len(self.letters) > 26 else "").join(self.letters[it] for it in outcome.cell.serves)
        numbers = sorted({self.numbers.setdefault(it, len(self.numbers) + 1) for it in self._remarks(outcome)})
        marks = f"[{','.join(map(str, numbers))}]" if numbers else ""
        return " ".join(filter(None, [text, served, marks])), colour

    def show(self) -> None:
        for target, letter in self.letters.items():
            count = f", {plural(target.gpus, 'GPU')}" if target.gpus else ""
            say(f"{target}{count}", f"{letter} = ")
        size = len(str(min(len(self.numbers), MOST_NOTES))) + 3
        for (kind, reason), number in list(self.numbers.items())[:MOST_NOTES]:
            say(f"{kind}{reason.message} ({reason.rule})", f"[{number}]".ljust(size))
        if len(self.numbers) > MOST_NOTES:
            print(f"and {len(self.numbers) - MOST_NOTES} more; narrow it with --only, or see --json")


def _letter(place: int) -> str:
    return (_letter(place // 26 - 1) if place >= 26 else "") + string.ascii_uppercase[place % 26]


def _row_of(cell: Cell) -> tuple[str, ...]:
    build = f"+cu{dotted(cell.request.spec.variant).replace('.', '')}" if cell.odd_build else ""
    name = f"{cell.framework} {cell.version or ''}".strip() + build
    return name, cell.cuda or "-", cell.cudnn or "-", axes_text(cell.axes) or "-"


def show_grid(outcomes: Sequence[Outcome], targets: Sequence[Target]) -> None:
    if not outcomes:
        return
    notes = _Notes(targets)
    shown = 4 if any(outcome.cell.axes for outcome in outcomes) else 3
    by_row: dict[tuple[str, ...], dict[str, Outcome]] = defaultdict(dict)
    for outcome in outcomes:
        by_row[_row_of(outcome.cell)[:shown]][outcome.cell.python or ""] = outcome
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
