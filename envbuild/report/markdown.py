"""For a job summary: the grid, then only what needs attention."""

from __future__ import annotations

import re
from collections.abc import Sequence

from envbuild.report import Grid, label_of, outdated_notes, tally, where
from envbuild.results.cell import CellResult
from envbuild.results.gate import GateReport


def _text(text: str | None) -> str:
    return re.sub(r"[\\`*_\[\]<>|#&~!@:$]", lambda found: f"&#{ord(found[0])};", " ".join((text or "").split())[:1000])


def _gate_lines(gate: GateReport) -> list[str]:
    lines = [f"## envbuild gate: {gate.verdict}", "", _text(gate.summary), ""]
    for tried in gate.candidates:
        lines += [f"### {_text(tried.name)}", "", "| Verdict | Cell | Target | Detail |", "| --- | --- | --- | --- |"]
        lines += [f"| {' | '.join(map(_text, (it.verdict, it.cell, it.target, it.detail)))} |" for it in tried.findings]
        if tried.change:
            lines += ["", "To adopt it:", "", *(f"    {line}" for line in tried.change.splitlines())]
        lines.append("")
    return lines


def markdown(rows: Sequence[CellResult], gates: Sequence[GateReport] = (), gaps: Sequence[str] = ()) -> str:
    lines = [f"**These results are not whole:** {_text('; '.join(gaps))}.", ""] * bool(gaps)
    lines += [line for gate in gates for line in _gate_lines(gate)]
    return "\n".join([*lines, *(_cell_lines(rows) if rows or not gates else ())])


def _cell_lines(rows: Sequence[CellResult]) -> list[str]:
    grid = Grid.of(rows)
    table = [[*grid.headings, *(f"Python {python or 'any'}" for python in grid.pythons)]]
    table.append(["---"] * len(table[0]))
    for key, line in grid.lines.items():
        labels = [label_of(row.status, row.runs) if (row := line.get(it)) else "" for it in grid.pythons]
        table.append([*map(_text, key), *(f"**{it}**" if it in ("FAIL", "ERROR") else it for it in labels)])
    lines = ["## envbuild", "", tally([row.status for row in rows]), "", *(f"| {' | '.join(it)} |" for it in table), ""]
    places = dict.fromkeys(where(run) for row in rows if row.status == "certified" for run in row.passes("certified"))
    lines += [f"Certified on {_text('; '.join(places))}." if places else "Nothing was certified.", ""]
    if mixed := [row.id for row in rows if row.images > 1]:
        lines += [f"The runs of {_text(', '.join(mixed))} are of different builds, and are published apart.", ""]
    for row in rows:
        for run in row.runs:
            if run.status in ("failed", "error"):
                lines += [f"### {_text(row.id)}: {run.status} on {_text(where(run))}", ""]
                lines += [f"- {_text(it.name)}: {_text(it.detail)}" for it in run.failures] or [f"- {_text(run.error)}"]
                lines += [f"- **Cause:** {_text(it.explanation)} **Fix:** {_text(it.fix)}" for it in run.diagnosis[:1]]
                lines.append("")
    outdated = [f"{row.id}: {note}" for row in rows for note in outdated_notes(row.runs, row.outdated_runs)]
    if outdated:
        lines += ["### Outdated runs", "", *(f"- {_text(note)}" for note in outdated), ""]
    notes = [f"{row.id} ignores the rule {reason.rule}" for row in rows for reason in row.ignored_rules]
    notes += dict.fromkeys(reason.message for row in rows for reason in row.reasons)
    if notes:
        lines += ["### Rejections", "", *(f"- {_text(note)}" for note in notes), ""]
    return lines
