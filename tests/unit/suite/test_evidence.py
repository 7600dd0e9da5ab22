"""From what the suite says to a status. Each test spoils one thing in evidence that would otherwise certify."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from envbuild.catalog import frameworks
from envbuild.catalog.checks import BUILT_IN
from envbuild.config.smoke import SuiteSettings
from envbuild.engine import Ending
from envbuild.errors import InputError
from envbuild.results.cell import StoredTarget
from envbuild.results.file import read_results
from envbuild.results.run import Check, Run, cell_status
from envbuild.suite.device import Device
from envbuild.suite.grade import grade, make_run
from envbuild.suite.output import SuiteOutput, parse_report
from envbuild.suite.plan import Plan
from envbuild.suite.required import Subject, planned_checks, required_checks
from smoke.checks import CHECKS
from tests.support.evidence import still_standing
from tests.support.paths import ROOT

TORCH = Subject(frameworks()["torch"], "2.8.0", targets=("8.0",))
GPU = Plan(TORCH, SuiteSettings(), Device("gpu", route="runtime"), SimpleNamespace(id="data", kind="official"))
CPU = replace(GPU, device=Device())
CLEAN = Ending(0, out_of_memory=False, timed_out=False)


def reports(plan=GPU, capability="8.0", gpus=2, **changes):
    seen = {"gpus": [{"name": "A100", "capability": capability}] * gpus, "driver": "550.127.05"}
    data = {"gpu-visible": seen, "cifar10": {"kind": plan.dataset.kind}}
    good = [Check(name=it, status="pass", device=plan.device.kind, data=data.get(it, {})) for it in plan.checks]
    return [it.model_copy(update=changes.get(it.name, {})) for it in good if changes.get(it.name) != "missing"]


def status(checks, plan=GPU, ending=CLEAN, digest="sha256:1"):
    return make_run(plan, checks, ending, digest).status


def test_whole_evidence_certifies_on_a_gpu_and_only_verifies_on_the_cpu():
    run = make_run(GPU, reports(), CLEAN, "sha256:1")
    assert (run.status, run.gpu, run.gpu_count, run.driver) == ("certified", "A100", 2, "550.127.05")
    assert status(reports(CPU), CPU) == "verified"


@pytest.mark.parametrize(
    ("detail", "under_emulation"),
    [
        ("The result of conv is wrong: relative error nan, where 0.001 is allowed.", "error"),
        ("It was killed by SIGILL.", "error"),
        ("libcudnn.so.9 doesn't load.", "failed"),
    ],
)
def test_what_an_emulator_may_have_caused_is_no_failure_of_the_image(detail, under_emulation):
    emulated = replace(CPU, device=Device(emulated=True))
    checks = reports(CPU, conv={"status": "fail", "detail": detail})
    ending = Ending(1, out_of_memory=False, timed_out=False)
    assert (status(checks, CPU, ending), status(checks, emulated, ending)) == ("failed", under_emulation)


@pytest.mark.parametrize("plan", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("change", ["missing", {"status": "skip"}, {"status": "fail"}], ids=str)
def test_no_required_check_can_be_missing_skipped_or_failed(plan, change):
    assert {status(reports(plan, **{name: change}), plan) for name in plan.checks} == {"failed"}


@pytest.mark.parametrize(("plan", "elsewhere"), [(GPU, "cpu"), (GPU, None), (CPU, "gpu")])
def test_results_from_another_device_fail(plan, elsewhere):
    computing = [name for name in plan.checks if BUILT_IN[name].computes]
    assert {status(reports(plan, **{name: {"device": elsewhere}}), plan) for name in computing} == {"failed"}


@pytest.mark.parametrize("kind", ["unofficial", "generated"])
def test_other_data_never_certifies(kind):
    plan = replace(GPU, dataset=SimpleNamespace(id="data", kind=kind))
    assert status(reports(plan), plan) == status(reports(), plan) == status(reports(plan)) == "verified"


def test_a_run_with_no_image_or_no_named_gpu_never_certifies():
    assert status(reports(), digest=None) == "verified"
    assert status(reports(**{"gpu-visible": {"data": {}}})) == "verified"


def test_the_hardware_excuses_only_what_it_lacks():
    skipped = {name: {"status": "skip"} for name in ("bfloat16", "multi-gpu")}
    assert status(reports(capability="7.5", gpus=1, **skipped)) == "certified"
    assert status(reports(capability="8.0", gpus=1, **skipped)) == "failed"
    assert status(reports(capability="7.5", gpus=2, **skipped)) == "failed"


def test_the_image_can_neither_excuse_a_check_nor_take_back_a_failure():
    excuse = parse_report(b'{"name": "conv", "status": "skip", "required": false}')
    assert status([*reports(conv="missing"), excuse]) == "failed"
    assert status([*reports(conv={"status": "fail"}), *reports()]) == "failed"


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (Ending(70, False, False), "exited with code 70"),
        (Ending(139, False, False), "SIGSEGV"),
        (Ending(137, True, False), "out of memory"),
        (Ending(137, False, True), "timed out"),
    ],
)
def test_a_suite_that_ends_early_fails(ending, words, tmp_path):
    run = grade(GPU, SuiteOutput(reports()[:3], ending), "sha256:1", tmp_path / "log")
    assert run.status == "failed" and words in run.failures[0].detail


@pytest.mark.parametrize("code", [0, 1, 3])
@pytest.mark.parametrize("lost", [CPU.checks[0], "conv", CPU.checks[-1]])
def test_a_report_that_was_lost_is_an_error_although_the_disk_has_room_again(lost, code, tmp_path):
    output = SuiteOutput(reports(CPU, **{lost: "missing"}), Ending(code, False, False), disk_is_full=False)
    run = grade(CPU, output, "sha256:1", tmp_path / "log")
    assert run.status == "error" and f"no report of {lost} arrived" in run.error


@pytest.mark.parametrize(
    "checks",
    [[], reports(CPU, conv="missing", pooling={"status": "fail"})],
    ids=["the suite never began", "another check failed"],
)
def test_a_missing_report_excuses_nothing_else(checks, tmp_path):
    assert grade(CPU, SuiteOutput(checks, Ending(1, False, False)), "sha256:1", tmp_path / "log").status == "failed"


def test_a_bad_exit_after_good_reports_fails_and_a_kill_from_outside_is_an_error():
    assert status(reports(), ending=Ending(1, False, False)) == "failed"
    assert status(reports()[:3], ending=Ending(137, False, False)) == "error"


def test_a_cell_is_failed_if_one_run_failed_and_else_the_highest():
    certified, verified = make_run(GPU, reports(), CLEAN, "sha256:1"), make_run(CPU, reports(CPU), CLEAN, "sha256:1")
    error, empty = Run(device="cpu", error="disk"), Run(device="cpu")
    sums = [[], [error], [error, verified], [verified, certified], [certified, empty]]
    assert list(map(cell_status, sums)) == ["planned", "error", "verified", "certified", "failed"]


def test_a_stored_status_is_derived_again(tmp_path):
    run = {**make_run(CPU, reports(CPU), CLEAN, "sha256:1").model_dump(), "status": "certified"}
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"format": 1, "cells": [{"id": "cell", "framework": "torch", "runs": [run]}]}))
    assert read_results(path).cells[0].runs[0].status == "verified"
    path.write_text("[]")
    with pytest.raises(InputError, match="not a results file"):
        read_results(path)


def test_the_host_and_the_suite_know_the_same_checks():
    assert list(BUILT_IN) == list(CHECKS)


@pytest.mark.parametrize("name", frameworks())
def test_every_framework_has_to_compute_on_the_gpu(name):
    required = required_checks(Subject(frameworks()[name], "99"), "gpu", (9, 0), 2)
    assert {"versions", "libraries", "gpu-visible", "conv", "pooling", "cifar10", "multi-gpu"} <= required


def test_the_table_in_the_docs_is_the_hosts():
    lines = (ROOT / "docs" / "smoke.md").read_text().splitlines()
    rows = {cells[1].strip(" `"): cells for line in lines if len(cells := line.split("|")) == 7}
    whole = replace(TORCH, nvcc=True, infiniband=True, partner=TORCH)
    for name in BUILT_IN:
        for column, device in ((3, "cpu"), (4, "gpu")):
            assert bool(rows[name][column].strip()) == (name in planned_checks(whole, device)), (name, device)
        lacking = [it.name for it in frameworks().values() if name in it.data.get("smoke", {}).get("lacks", ())]
        assert rows[name][5].replace(",", " ").split() == lacking


def test_only_a_gpu_in_exclusive_mode_is_excused_from_sharing():
    checks = reports(**{"shared-device": {"status": "skip"}})
    assert status(checks) == "failed"
    next(check for check in checks if check.name == "gpu-visible").data["exclusive"] = True
    assert status(checks) == "certified"


def test_a_pass_replaces_neither_another_drivers_failure_nor_better_evidence():
    passed = make_run(GPU, reports(), CLEAN, "sha256:1")
    failed = make_run(GPU, reports(conv="missing"), CLEAN, "sha256:1")
    elsewhere, weaker = (
        passed.model_copy(update={"driver": "580.65.06"}),
        passed.model_copy(update={"cifar10": "generated"}),
    )
    assert still_standing([failed], elsewhere, "sha256:1") == [failed]
    assert still_standing([passed], weaker, "sha256:1") == [passed]
    assert still_standing([failed], passed, "sha256:1") == still_standing([passed], failed, "sha256:1") == []
    assert still_standing([failed], elsewhere, "sha256:1", any_driver=True) == []
    assert still_standing([passed], elsewhere, "sha256:2") == []


@pytest.mark.parametrize(
    ("target", "covered"),
    [
        ({"gpu": "A100", "capability": "8.0", "driver": "550", "gpus": 2}, True),
        ({"capability": "8.0", "driver": "570"}, True),
        ({"gpu": "A30", "capability": "8.0"}, False),
        ({"capability": "8.6"}, False),
        ({"driver": "535.54.03"}, False),
        ({"gpus": 4}, False),
    ],
)
def test_a_run_covers_a_target_by_model_driver_and_count(target, covered):
    assert StoredTarget(name="t", **target).is_covered_by(make_run(GPU, reports(), CLEAN, "sha256:1")) == covered


def test_a_fault_of_the_host_is_an_error_that_hides_no_failure():
    excused = {"status": "fail", "data": {"host_fault": "the GPU is taken"}}
    failed = Ending(3, out_of_memory=False, timed_out=False)
    run = make_run(GPU, reports(conv=excused), failed, "sha256:1")
    assert (run.status, run.error) == ("error", "the host kept conv from running: the GPU is taken")
    assert status(reports(conv=excused, matmul={"status": "fail"}), ending=failed) == "failed"
    assert status(reports(CPU, conv=excused), CPU, failed) == "failed"


def test_a_run_on_two_mig_slices_certifies_one():
    seen = {"gpus": [{"name": "A100 MIG 1g.5gb", "capability": "8.0"}] * 2, "driver": "570.133.20"}
    run = make_run(GPU, reports(**{"gpu-visible": {"data": seen}, "multi-gpu": {"status": "skip"}}), CLEAN, "sha256:1")
    assert (run.status, run.gpu, run.gpu_count) == ("certified", "A100 MIG 1g.5gb", 1)
