import datetime
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envbuild.catalog import Catalog
from envbuild.config.gate import GateSettings, Waiver
from envbuild.config.project import load_project
from envbuild.gate.candidates import Candidate, adoption, newer_releases
from envbuild.gate.compare import GateRules, exit_code
from envbuild.gate.halving import first_bad
from envbuild.results.gate import GateFinding
from envbuild.results.run import Run
from envbuild.solver.matrix import solve_matrix
from envbuild.solver.selector import Selector
from tests.support.command import write_matrix
from tests.support.evidence import row_of, run_on

TODAY = datetime.date(2026, 6, 1)
RULES = GateRules("certified", GateSettings(), TODAY)
A100, BROKEN = run_on("A100"), run_on("A100", failing=["conv"])


def verdicts(runs, before=(A100,), rules=RULES, targets=("A100",)):
    row = row_of(runs, cudnn="9.13", targets=targets)
    baseline = row_of(before, targets=targets) if before else None
    return [rules.judge(row, baseline, target).verdict for target in row.targets or [None]]


@pytest.mark.parametrize(
    ("runs", "before", "verdict"),
    [
        ([A100], [A100], "pass"),
        ([A100], [BROKEN], "pass"),
        ([BROKEN], [A100], "regression"),
        ([A100, run_on("T4", failing=["conv"])], [A100], "regression"),
        ([BROKEN], [BROKEN], "failed"),
        ([BROKEN], [], "failed"),
        ([], [A100], "no-evidence"),
        ([A100], [], "no-evidence"),
        ([run_on()], [A100], "no-evidence"),
        ([A100], [run_on()], "no-evidence"),
        ([run_on("A30")], [A100], "no-evidence"),
        ([A100, Run(device="gpu", error="disk")], [A100], "error"),
        ([run_on("A100", accuracy=0.35)], [A100], "pass"),
        ([run_on("A100", accuracy=0.30)], [A100], "regression"),
        ([run_on("NVIDIA A100-SXM4-80GB", accuracy=0.30)], [A100], "regression"),
        ([run_on("A100", step=0.0024)], [A100], "pass"),
        ([run_on("A100", step=0.0026)], [A100], "regression"),
    ],
)
def test_verdicts(runs, before, verdict):
    assert verdicts(runs, before) == [verdict]


def test_time_counts_on_the_same_gpu_model_alone():
    assert verdicts([run_on("T4", step=1)], targets=()) == ["pass"]
    assert verdicts([run_on(step=1)], [run_on()], replace(RULES, level="verified")) == ["pass"]


def test_each_target_has_its_own_verdict():
    before, targets = [A100, run_on("T4"), run_on("V100")], ["A100", "T4", "V100"]
    assert verdicts([A100, run_on("T4", failing=["conv"])], before, targets=targets) == [
        "pass",
        "regression",
        "drops-target",
    ]


@pytest.mark.parametrize(
    ("when", "checks", "days", "verdict"),
    [
        ({"cudnn": "9.13"}, [], 0, "waived"),
        ({"framework": "torch"}, ["conv"], 5, "waived"),
        ({"cudnn": "9.13"}, [], -1, "regression"),
        ({"cudnn": "9.12"}, [], 5, "regression"),
        ({"cudnn": "9.13"}, ["pooling"], 5, "regression"),
    ],
)
def test_a_waiver_covers_its_own_cells_checks_and_days(when, checks, days, verdict):
    waiver = Waiver(Selector.parse(when), frozenset(checks), "known", TODAY + datetime.timedelta(days))
    rules = replace(RULES, settings=GateSettings(waivers=(waiver,)))
    assert (verdicts([BROKEN], rules=rules), verdicts([], rules=rules)) == ([verdict], ["no-evidence"])


def test_a_waiver_hides_nothing_else():
    waiver = Waiver(Selector.parse({"framework": "torch"}), frozenset(["conv"]), "known", TODAY)
    rules = replace(RULES, settings=GateSettings(waivers=(waiver,)))
    assert verdicts([run_on(failing=["conv"])], rules=rules) == ["no-evidence"]
    assert verdicts([BROKEN], before=[], rules=rules) == ["no-evidence"]
    assert verdicts([run_on("A100", failing=["conv"], accuracy=0.25)], rules=rules) == ["regression"]


def test_a_baseline_that_failed_on_one_target_still_counts_on_another():
    runs, before = [run_on("A100", accuracy=0.25), run_on("T4")], [A100, run_on("T4", failing=["conv"])]
    assert verdicts(runs, before, targets=["A100", "T4"]) == ["regression", "pass"]


def test_a_new_release_is_the_newest_that_fits_each_cell(tmp_path):
    project, (cell,) = solved(tmp_path, 'matrix = {framework = "torch==2.6.0", cuda = "11.8"}')
    assert project.solver().solve(next(newer_releases(project.catalog, [cell])).applied_to(cell)).version == "2.7.1"


@pytest.mark.parametrize(
    ("words", "named", "scheduled"),
    [
        ("", 1, 0),
        ("not-yet-supported drops-target", 1, 0),
        ("pass not-yet-supported", 0, 0),
        ("pass no-evidence", 1, 1),
        ("pass error", 3, 3),
        ("regression error", 1, 1),
    ],
)
def test_exit_codes(words, named, scheduled):
    findings = [GateFinding("cell", None, None, word) for word in words.split()]
    assert (exit_code(findings, False), exit_code(findings, True)) == (named, scheduled)


def solved(tmp_path, text):
    project = load_project(write_matrix(text, tmp_path))
    return project, solve_matrix(project.solver(), project.matrix)


def test_nothing_is_newer_than_the_newest(tmp_path):
    catalog = Catalog()
    cuda, cudnn = (".".join(map(str, max(it)[:3])) for it in (catalog.cuda_minors, catalog.cudnn_releases))
    _, cells = solved(tmp_path, f'matrix = {{framework = "jax", cuda = "{cuda}", cudnn = "{cudnn}"}}')
    assert list(newer_releases(catalog, cells)) == []
    _, cells = solved(tmp_path, 'matrix = {framework = "jax==0.7.2", cuda = "12.8"}')
    assert [str(it)[:7] for it in newer_releases(catalog, cells)] == ["jax>0.7", "CUDA 12", "CUDA 13", "cuDNN 9"]


def test_a_change_brings_in_no_cell_that_was_not_tried(tmp_path):
    project, cells = solved(tmp_path, 'matrix = {framework = "jax==0.7.2", cuda = "12.8", python = ["3.11", "3.12"]}')
    candidate = Candidate(cuda=(12, 9))
    passed = [project.solver().solve(candidate.applied_to(cell)) for cell in cells]
    assert adoption(project, candidate, passed, cells).endswith('-cuda = ["12.8"]\n+cuda = ["12.8", "12.9"]')
    included = adoption(project, candidate, passed[:1], cells).replace("+", "")
    _, after = solved(tmp_path, f"{project.path.read_text()}\n{included}")
    assert after[-1].id == passed[0].id and len(after) == 3


@given(st.integers(2, 300), st.data())
def test_halving_finds_the_first_bad_release_in_logarithmic_time(count, data):
    culprit, asked = data.draw(st.integers(1, count - 1)), []
    unbuildable = data.draw(st.sets(st.integers(1, count - 1), max_size=4)) - {count - 1}

    def mark(release):
        asked.append(release)
        return "skip" if release in unbuildable else "bad" if release >= culprit else "good"

    *skipped, first = first_bad(range(count), mark)
    assert culprit in (*skipped, first) and set(skipped) <= unbuildable and first not in unbuildable
    assert len(asked) <= math.ceil(math.log2(count)) + len(unbuildable)


def test_a_waiver_about_cuda_does_not_cover_a_cell_without_it():
    waiver = Waiver(Selector.parse({"cuda": "<12"}), frozenset(), "known", TODAY)
    rules = GateRules("verified", GateSettings(waivers=(waiver,)), TODAY)
    row = row_of([run_on(failing=["conv"])]).model_copy(update={"cuda": None})
    assert rules.judge(row, row_of([run_on()]), None).verdict == "regression"


@pytest.mark.parametrize(
    "change", [{"kind": "generated"}, {"images": 2000}, {"accuracy": None}, {"accuracy": math.nan}]
)
def test_an_accuracy_that_cannot_be_compared_is_no_pass(change):
    *others, training = run_on().checks
    checks = (*others, training.model_copy(update={"data": {**training.data, **change}}))
    other, rules = run_on().model_copy(update={"checks": checks}), replace(RULES, level="verified")
    assert verdicts([other], [run_on()], rules) == verdicts([run_on()], [other], rules) == ["no-evidence"]


def test_accuracy_is_not_compared_between_two_unofficial_data_sets():
    rules = replace(RULES, level="verified")
    assert verdicts([run_on(cifar10_id="a")], [run_on(cifar10_id="b")], rules) == ["no-evidence"]


@pytest.mark.parametrize(
    "arguments",
    ["--cuda banana", "", "--cuda 12.9 --level none", "--cuda 12.9 --nonsense", "--cuda 12.9 --results absent.json"],
)
@pytest.mark.parametrize("matrix", ['matrix.framework = "torch"', "not toml"])
def test_a_gate_that_stops_on_bad_input_leaves_no_green(envbuild, arguments, matrix):
    write_matrix(matrix)
    path = Path(".envbuild/gate/gate.json")
    path.parent.mkdir(parents=True)
    cells = [row_of([A100]).model_dump(mode="json")]
    green = {"format": 1, "verdict": "green", "level": "certified", "summary": "", "candidates": [], "cells": cells}
    path.write_text(json.dumps(green))
    envbuild("gate", "--help")
    assert json.loads(path.read_text()) == green
    envbuild("gate", *arguments.split(), code=2)
    left = json.loads(path.read_text())
    assert (left["verdict"], left["cells"]) == ("red", cells)
    assert "did not finish" in envbuild("publish", "127.0.0.1:1/images", path, code=1).err
