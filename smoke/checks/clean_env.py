"""clean-env: the framework loads and compiles with no environment variables, as under sudo or cron."""

from __future__ import annotations

import dataclasses
import os

from smoke import driver, runner
from smoke.adapters.base import Adapter
from smoke.outcome import Failed, Passed
from smoke.plan import Plan


def driver_environment() -> dict[str, str]:
    """Return the variables that choose GPUs, and the folders of LD_LIBRARY_PATH that hold the driver."""
    kept = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER") if name in os.environ}
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    with_driver = [folder for folder in folders if folder and os.path.exists(os.path.join(folder, driver.LIBRARY))]
    if with_driver:
        kept["LD_LIBRARY_PATH"] = ":".join(with_driver)
    return kept


def _checks_to_repeat(plan: Plan) -> list[str]:
    """Return the checks that have to work in an empty environment."""
    names = ["versions", "libraries", "compile"]
    if plan.recipe:
        planned = [name for name in names if name in plan.checks]
        numerical = [name for name in plan.recipe.numerical if name in plan.checks]
        return planned + numerical[:1]
    if plan.device == "gpu":
        names.append("conv")
    return names


def clean_env(adapter: Adapter, plan: Plan) -> Passed:
    """Repeat some checks with only the driver's variables set. None may fail, and the same versions have to load."""
    by_full_path = dataclasses.replace(plan, python=None)  # there is no PATH to find Python on
    reports = list(runner.run_in_worker(by_full_path, _checks_to_repeat(plan), driver_environment(), leader=False))
    last = reports[-1]  # a worker stops at its first failure
    if last["status"] == "fail":
        raise Failed(f"With an empty environment, {last['name']} fails: {last['detail']}", last["data"])
    versions_report = reports[0]
    for key, usual in adapter.versions()._asdict().items():
        bare = versions_report["data"][key]
        if bare != usual:
            raise Failed(f"With an empty environment, the {key} version is {bare} instead of {usual}.")
    passed = ", ".join(report["name"] for report in reports if report["status"] == "pass")
    return Passed(f"With an empty environment and uid {os.getuid()}, these pass: {passed}.", last["device"])
