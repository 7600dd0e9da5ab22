"""Grades what the suite printed, and how it ended, into a run. Whatever it didn't report is never a pass."""

from __future__ import annotations

import datetime
import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from envbuild.catalog.checks import PACKAGES, SUITE
from envbuild.diagnose.advice import diagnose
from envbuild.engine import STOPPED, Ending
from envbuild.results.packages import PackageResult
from envbuild.results.run import Check, Run, joined
from envbuild.suite import packages
from envbuild.suite.output import Broken, SuiteOutput
from envbuild.suite.plan import Plan, suite_version
from envbuild.suite.required import required_checks
from envbuild.util.versions import ver

NO_RESULT = "No result:"  # starts the detail of a check that the suite never reported
_HOST_FAULT = "host_fault"  # the key under which the suite says how the host made a check fail
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|No usable temporary directory")
_EMULATORS_FAULT = re.compile("timed out|SIGILL|SIGSEGV|qemu: |is wrong: relative error")
_OWN_EXIT_CODES = (0, 1, 3)  # of the suite: all passed, some failed, and the host made some fail
_EXIT_SIGNALLED = 128  # plus the signal's number, as in a shell


def grade(plan: Plan, outcome: SuiteOutput | Broken, config_digest: str | None, log: Path, start: int = 0) -> Run:
    """Turn what a runner brought back into a finished run. The suite's part of the log begins at `start`."""
    if isinstance(outcome, Broken):
        run = Run(
            config_digest=config_digest, device=plan.device.kind, emulated=plan.device.emulated, error=outcome.why
        )
    else:
        run = make_run(plan, outcome.reports, outcome.ending, config_digest)
        run = _excuse_machine(run, outcome)
    with log.open("a+b") as stream:
        return finalize_run(run, stream, start)


def make_run(plan: Plan, reports: Sequence[Check], ending: Ending, config_digest: str | None) -> Run:
    """Return the run that the reports amount to, for the plan's framework and any second one.

    A suite that exits with an error fails the run, even if every check passed.
    """
    run = _run_of_one_framework(plan, reports, ending, config_digest)
    if partner := plan.partner:
        name = partner.subject.framework.name
        partner_run = _run_of_one_framework(partner, _reports_under(f"{name}/", reports), ending, config_digest)
        run = joined({"": run, name: partner_run})
    if ending.code and not run.error and not run.failures:
        failure = Check(name=SUITE, status="fail", detail=f"The suite {_describe_ending(ending)}.")
        run = run.model_copy(update={"checks": (*run.checks, failure)})
    return run


def _reports_under(prefix: str, reports: Sequence[Check]) -> list[Check]:
    """Return the reports whose names start with a prefix, with the prefix taken off."""
    return [
        report.model_copy(update={"name": report.name.removeprefix(prefix)})
        for report in reports
        if report.name.startswith(prefix)
    ]


def _run_of_one_framework(plan: Plan, reports: Sequence[Check], ending: Ending, config_digest: str | None) -> Run:
    """Return the run of the plan's own checks.

    A check with no report fails, unless the suite was stopped from outside. That makes the run an error instead, and
    so does a check that the host made fail.
    """
    by_name = _reports_by_name(reports)
    gpu_visible = by_name.get("gpu-visible")
    hardware = _hardware(plan, gpu_visible)
    required = _required_on(hardware, plan, gpu_visible)
    was_stopped = ending.code in STOPPED and not (ending.out_of_memory or ending.timed_out)
    how_it_ended = _describe_ending(ending)

    error = f"the suite was stopped from outside: it {how_it_ended}" if was_stopped else None
    checks = []
    found_packages: list[PackageResult] = []
    for name in plan.checks:
        if name in by_name:
            report = by_name[name]
        elif was_stopped:
            continue
        else:
            report = Check(name=name, status="fail", detail=f"{NO_RESULT} the suite {how_it_ended} first.")
        if host_fault := _host_fault(plan, report):
            error = error or f"the host kept {name} from running: {host_fault}"
            continue
        if name == PACKAGES and plan.subject.packages:
            report, found_packages = packages.graded(report, plan.subject.packages, plan.settings, plan.device.kind)
        checks.append(_grade_check(plan, report, required=name in required))

    recipe = plan.subject.framework.recipe
    return Run(
        numerical=tuple(name for name in recipe.numerical if name in required) if recipe else None,
        config_digest=config_digest,
        device=plan.device.kind,
        emulated=plan.device.emulated,
        cifar10=plan.dataset.kind,
        cifar10_id=plan.dataset.id,
        checks=tuple(checks),
        error=error,
        stand_ins=_stand_ins(plan, checks),
        packages=tuple(found_packages) if plan.subject.packages else None,
        suite=suite_version(),
        **hardware,
    )


def _host_fault(plan: Plan, report: Check) -> str | None:
    """Return the fault of the host's GPU, driver or emulator that made a check fail, if one was found."""
    if plan.device.emulated and report.status == "fail" and _EMULATORS_FAULT.search(report.detail):
        return f"it is emulated, which may be why: {report.detail}"
    is_excused = plan.device.kind == "gpu" and report.status == "fail" and report.data.get(_HOST_FAULT)
    return str(report.data[_HOST_FAULT]) if is_excused else None


def _reports_by_name(reports: Sequence[Check]) -> dict[str, Check]:
    """Return one report for each name. A later pass never replaces an earlier report, so it can't undo a failure."""
    by_name: dict[str, Check] = {}
    for report in reports:
        if report.name not in by_name or report.status != "pass":
            by_name[report.name] = report
    return by_name


def _required_on(hardware: dict[str, Any], plan: Plan, gpu_visible: Check | None) -> set[str]:
    """Return the names of the checks that have to pass on this hardware."""
    capability = ver(hardware["capability"]) if hardware.get("capability") else None
    required = required_checks(plan.subject, plan.device.kind, capability, hardware.get("gpu_count", 0))
    if gpu_visible is not None and gpu_visible.data.get("exclusive") is True:
        required.discard("shared-device")
    return required


def _stand_ins(plan: Plan, checks: Sequence[Check]) -> dict[str, str]:
    """Return, by the name of a check, what ran in place of the real thing."""
    framework = plan.subject.framework
    stand_ins = {check.name: str(check.data["stand_in"]) for check in checks if "stand_in" in check.data}
    cpu_stand_in = framework.data.get("smoke", {}).get("cpu-stand-in")
    if plan.device.kind == "cpu" and cpu_stand_in:
        stand_ins["conv"] = cpu_stand_in
    if framework.recipe and plan.device.kind == "gpu":
        substitutes = ", ".join(framework.recipe.numerical) or "nothing"
        for name in ("conv", "pooling", "cifar10"):
            if name not in plan.checks:
                stand_ins[name] = f"its recipe has {substitutes} instead"
    return stand_ins


def _describe_ending(ending: Ending) -> str:
    """Describe how the suite's process ended, in words that follow "The suite"."""
    if ending.out_of_memory:
        return "ran out of memory (OOM kill)"
    if ending.timed_out:
        return "timed out"
    signal_by_code = {_EXIT_SIGNALLED + number: number.name for number in signal.Signals}
    if ending.code in signal_by_code:
        return f"was killed by {signal_by_code[ending.code]}"
    return f"exited with code {ending.code}"


def _grade_check(plan: Plan, check: Check, required: bool) -> Check:
    """Mark a check as required or not, and fail a pass whose results didn't come from the run's device."""
    changes: dict[str, Any] = {"required": required}
    if check.status == "pass" and plan.subject.computes(check.name) and check.device != plan.device.kind:
        where = f"computed on the {check.device.upper()}" if check.device else "from no stated device"
        changes |= {"status": "fail", "detail": f"Its results were {where}, not on the {plan.device.kind.upper()}."}
    return check.model_copy(update=changes)


def _hardware(plan: Plan, gpu_visible: Check | None) -> dict[str, Any]:
    """Return the fields of a run that describe its GPUs, as the gpu-visible check saw them.

    The host's view serves only if that check didn't pass. The result is empty for the CPU, and for a GPU that
    nobody identified.
    """
    device = plan.device
    if device.kind == "cpu":
        return {}
    try:
        return _reported_hardware(gpu_visible.data if gpu_visible else {})
    except (KeyError, TypeError, ValueError):
        if not device.gpus or (gpu_visible and gpu_visible.status == "pass"):
            return {}
        first = device.gpus[0]
        return {"gpu": first.name, "gpu_count": device.count, "capability": first.capability, "driver": first.driver}


def _reported_hardware(data: Mapping[str, Any]) -> dict[str, Any]:
    """Read the data of gpu-visible. Raise KeyError, TypeError or ValueError unless it shows GPUs of one model."""
    models = {(str(gpu["name"]), str(gpu["capability"])) for gpu in data["gpus"]}
    ((name, capability),) = models
    ver(capability)  # raises if it is no version
    driver = str(data["driver"]) if data["driver"] else data["driver"]
    # NCCL can't join MIG slices, so a run on several speaks for one.
    count = 1 if " MIG " in name else len(data["gpus"])
    return {"gpu": name, "gpu_count": count, "capability": capability, "driver": driver}


def _excuse_machine(run: Run, output: SuiteOutput) -> Run:
    """Turn a failed run into an error if the machine explains every failure, since it then says nothing of the image.

    It explains a failure that names a full disk, and a report that was lost on its way. An engine drops what a
    container prints while its disk is full, and may have room again by the time that it is asked.
    """
    # The suite outlives its checks and reports each, so a gap means lost output or a crash of the suite itself.
    has_run_to_end = bool(output.reports) and output.ending.code in _OWN_EXIT_CODES and not output.ending.timed_out

    def names_full_disk(check: Check) -> bool:
        return bool(_FULL_DISK.search(check.detail)) and "shm" not in check.detail

    def was_lost(check: Check) -> bool:
        return check.detail.startswith(NO_RESULT) and (output.disk_is_full or has_run_to_end)

    if not run.failures or not all(names_full_disk(check) or was_lost(check) for check in run.failures):
        return run
    if output.disk_is_full or any(map(names_full_disk, run.failures)):
        error = "the engine's disk filled up while the suite ran: No space left on device"
    else:
        names = ", ".join(check.name for check in run.failures)
        error = f"no report of {names} arrived, as happens when the disk is out of space for a moment"
    other_checks = tuple(check for check in run.checks if not check.blocks)
    return run.model_copy(update={"checks": other_checks, "error": error})


def finalize_run(run: Run, log: IO[bytes], start: int = 0) -> Run:
    """Append a run's failures to its log, and return the run with its finishing time and any diagnosis.

    Only a run that failed or ended in an error is diagnosed, from the part of the log that begins at `start`.
    """
    log.seek(0, os.SEEK_END)
    for check in run.failures:
        log.write(f"envbuild: {check.status} {check.name}: {check.detail}\n".encode())
    if run.error:
        log.write(f"envbuild: {run.error}\n".encode())
    findings = []
    if run.status in ("failed", "error"):
        log.seek(start)
        findings = [finding for finding in diagnose(log) if _may_explain(run, finding.cause, finding.line)]
        log.seek(0, os.SEEK_END)
    log.flush()
    now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return run.model_copy(update={"finished": now, "diagnosis": tuple(findings)})


def _may_explain(run: Run, cause: str, line: str) -> bool:
    """Tell whether a cause that was found in a line of the log may be why the run didn't pass."""
    if cause == "environment":
        # An empty environment is not the cause if the same check also fails in the usual one.
        return not any(f"With an empty environment, {check.name} fails" in line for check in run.failures)
    return cause != "harmless"
