"""JUnit XML: a suite for each run, and a case for each check."""

from __future__ import annotations

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from envbuild.report import where
from envbuild.results.cell import CellResult
from envbuild.results.gate import GateReport
from envbuild.results.run import Run

_Case = tuple[str, str | None, str, float]  # name, what went wrong, detail, seconds


def _cases(run: Run) -> list[_Case]:
    cases: list[_Case] = [
        (it.name, "failure" if it.blocks else "skipped" if it.status == "skip" else None, it.detail, it.seconds)
        for it in run.checks
    ]
    if run.error:
        cases.append(("run", "error", run.error, 0))
    elif run.status == "failed" and not run.failures:
        cases.append(("run", "failure", "Checks that every run needs are missing.", 0))
    return cases


def junit(rows: Sequence[CellResult], gates: Sequence[GateReport] = (), gaps: Sequence[str] = ()) -> str:
    root = ElementTree.Element("testsuites", name="envbuild")
    if gaps:
        _add_suite(root, "error", "shards", [("whole", "error", gap, 0) for gap in gaps])
    for gate in gates:
        verdict: _Case = ("gate", "failure" if gate.verdict == "red" else None, gate.summary, 0)
        _add_suite(root, gate.verdict, "gate", [verdict])
    for row in rows:
        for run in row.runs:
            advice = "".join(f"\n{it.cause}: {it.explanation} {it.fix}" for it in run.diagnosis[:1])
            _add_suite(root, row.status, f"{row.id} on {where(run)}", _cases(run), advice)
        if not row.runs:
            why = "; ".join(reason.message for reason in row.reasons) or "not run"
            _add_suite(root, row.status, row.id, [(row.status, "skipped", why, 0)])
    for count in ("tests", "failures", "errors", "skipped"):
        root.set(count, str(sum(int(suite.attrib[count]) for suite in root)))
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode", xml_declaration=True)
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "?", text) + "\n"  # XML can't hold these


def _add_suite(root: ElementTree.Element, status: str, name: str, cases: Sequence[_Case], advice: str = "") -> None:
    kinds = [kind for _, kind, _, _ in cases]
    counts = {"failures": kinds.count("failure"), "errors": kinds.count("error"), "skipped": kinds.count("skipped")}
    attributes = {"name": name, "tests": len(cases), **counts, "time": round(sum(case[3] for case in cases), 3)}
    suite = ElementTree.SubElement(root, "testsuite", {key: str(value) for key, value in attributes.items()})
    ElementTree.SubElement(ElementTree.SubElement(suite, "properties"), "property", name="status", value=status)
    for check, kind, detail, seconds in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=check, time=str(seconds))
        if kind:
            ElementTree.SubElement(case, kind, message=detail).text = detail + advice * (kind != "skipped")
