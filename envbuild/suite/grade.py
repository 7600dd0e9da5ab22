"""From what the suite printed, and how it ended, to a run. Whatever it didn't say counts against the image."""

from __future__ import annotations

import datetime
import os
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from envbuild.catalog.checks import SUITE
from envbuild.diagnose.advice import diagnose
from envbuild.engine import STOPPED, Ending
from envbuild.results.run import Check, Run, joined
from envbuild.suite.output import Broken, SuiteOutput
from envbuild.suite.plan import Plan, suite_version
from envbuild.suite.required import required_checks
from envbuild.util.versions import ver

NO_RESULT = "No result:"


def grade(plan: Plan, outcome: SuiteOutput | Broken, config_digest: str | None, log: Path, start: int = 0) -> Run:
    """Turn what a runner brought back into a finished run. The suite's part of the log begins at `start`."""
    if isinstance(outcome, Broken):
        run = Run(config_digest=config_digest, device=plan.device.kind, error=outcome.why)
    else:
        run = make_run(plan, outcome.reports, outcome.ending, config_digest)
        run = _unless_the_disk_filled(run, outcome.disk_is_full)
    with log.open("a+b") as stream:
        return finalize_run(run, stream, start)


def make_run(plan: Plan, reports: Sequence[Check], ending: Ending, config_digest: str | None) -> Run:
    run = _of_one_framework(plan, reports, ending, config_digest)
    if partner := plan.partner:
        name = partner.subject.framework.name
        its = [
            it.model_copy(update={"name": it.name[len(name) + 1 :]}) for it in reports if it.name.startswith(f"{name}/")
        ]
        run = joined({"": run, name: _of_one_framework(partner, its, ending, config_digest)})
    if ending.code and not run.error and not run.failures:
        failure = Check(name=SUITE, status="fail", detail=f"The suite {_how(ending)}.")
        run = run.model_copy(update={"checks": (*run.checks, failure)})
    return run


def _of_one_framework(plan: Plan, reports: Sequence[Check], ending: Ending, config_digest: str | None) -> Run:
    by_name: dict[str, Check] = {}
    for report in reports:
        if report.name not in by_name or report.status != "pass":  # a second report can't undo a failure
            by_name[report.name] = report
    hardware = _hardware(plan, by_name.get("gpu-visible"))
    capability = ver(hardware["capability"]) if hardware.get("capability") else None
    required = required_checks(plan.subject, plan.device.kind, capability, hardware.get("gpu_count", 0))
    if "gpu-visible" in by_name and by_name["gpu-visible"].data.get("exclusive") is True:
        required.discard("shared-device")
    stopped = ending.code in STOPPED and not (ending.out_of_memory or ending.timed_out)
    missing = f"{NO_RESULT} the suite {_how(ending)} first."
    checks = [
        _held_to(plan, by_name.get(name) or Check(name=name, status="fail", detail=missing), name in required)
        for name in plan.checks
        if name in by_name or not stopped
    ]
    stand_ins = {check.name: str(check.data["stand_in"]) for check in checks if "stand_in" in check.data}
    if plan.device.kind == "cpu" and (note := plan.subject.framework.data.get("smoke", {}).get("cpu-stand-in")):
        stand_ins["conv"] = note
    recipe = plan.subject.framework.recipe
    numerical = tuple(name for name in recipe.numerical if name in required) if recipe else None
    if recipe and plan.device.kind == "gpu":
        lacking = [name for name in ("conv", "pooling", "cifar10") if name not in plan.checks]
        stand_ins |= dict.fromkeys(lacking, f"its recipe has {', '.join(recipe.numerical) or 'nothing'} instead")
    return Run(
        numerical=numerical,
        config_digest=config_digest,
        device=plan.device.kind,
        cifar10=plan.dataset.kind,
        cifar10_id=plan.dataset.id,
        checks=tuple(checks),
        error=f"the suite was stopped from outside: it {_how(ending)}" if stopped else None,
        stand_ins=stand_ins,
        suite=suite_version(),
        **hardware,
    )


def _how(ending: Ending) -> str:
    if ending.out_of_memory:
        return "ran out of memory (OOM kill)"
    if ending.timed_out:
        return "timed out"
    names = {128 + number: number.name for number in signal.Signals}
    return f"was killed by {names[ending.code]}" if ending.code in names else f"exited with code {ending.code}"


def _held_to(plan: Plan, check: Check, required: bool) -> Check:
    changes: dict[str, Any] = {"required": required}
    if check.status == "pass" and plan.subject.computes(check.name) and check.device != plan.device.kind:
        where = f"computed on the {check.device.upper()}" if check.device else "from no stated device"
        changes |= {"status": "fail", "detail": f"Its results were {where}, not on the {plan.device.kind.upper()}."}
    return check.model_copy(update=changes)


def _hardware(plan: Plan, visible: Check | None) -> dict[str, Any]:
    """As the framework's own process saw it, or else as the host did. A GPU that nobody saw has no name."""
    device = plan.device
    if device.kind == "cpu":
        return {}
    seen = visible.data if visible else {}
    try:
        ((name, capability),) = {(str(gpu["name"]), str(gpu["capability"])) for gpu in seen["gpus"]}
        ver(capability)
        driver = seen["driver"] and str(seen["driver"])
        return {"gpu": name, "gpu_count": len(seen["gpus"]), "capability": capability, "driver": driver}
    except (KeyError, TypeError, ValueError):
        if not device.gpus or (visible and visible.status == "pass"):
            return {}
        first = device.gpus[0]
        return {"gpu": first.name, "gpu_count": device.count, "capability": first.capability, "driver": first.driver}


_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|No usable temporary directory")


def _unless_the_disk_filled(run: Run, full: bool) -> Run:
    """If each failure names a full disk, or is a report that a full engine lost, the run says nothing of the image."""

    def is_excused(check: Check) -> bool:
        named = _FULL_DISK.search(check.detail) and "shm" not in check.detail
        return bool(named or (full and check.detail.startswith(NO_RESULT)))

    if not run.failures or not all(map(is_excused, run.failures)):
        return run
    error = "the engine's disk filled up while the suite ran: No space left on device"
    return run.model_copy(update={"checks": tuple(it for it in run.checks if not it.blocks), "error": error})


def finalize_run(run: Run, log: IO[bytes], start: int = 0) -> Run:
    """The run with its time and, if it didn't pass, what its log says of the cause."""
    log.seek(0, os.SEEK_END)
    for check in run.failures:
        log.write(f"envbuild: {check.status} {check.name}: {check.detail}\n".encode())
    if run.error:
        log.write(f"envbuild: {run.error}\n".encode())
    findings = []
    if run.status in ("failed", "error"):
        log.seek(start)
        anyway = [f"With an empty environment, {check.name} fails" for check in run.failures]  # so that is no cause
        findings = [
            it
            for it in diagnose(log)
            if it.cause != "harmless" and not (it.cause == "environment" and any(text in it.line for text in anyway))
        ]
        log.seek(0, os.SEEK_END)
    log.flush()
    now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return run.model_copy(update={"finished": now, "diagnosis": tuple(findings)})
