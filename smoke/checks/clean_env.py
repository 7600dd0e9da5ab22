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
    return {**kept, "LD_LIBRARY_PATH": ":".join(with_driver)} if with_driver else kept


def clean_env(adapter: Adapter, plan: Plan) -> Passed:
    names = ["versions", "libraries", "compile", *(["conv"] if plan.device == "gpu" else [])]
    if plan.recipe:
        numerical = [name for name in plan.recipe.numerical if name in plan.checks]
        names = [*(name for name in names[:3] if name in plan.checks), *numerical[:1]]
    by_full_path = dataclasses.replace(plan, python=None)  # there is no PATH to find Python on
    results = list(runner.run_in_worker(by_full_path, names, driver_environment(), leader=False))
    last = results[-1]
    if last["status"] == "fail":
        raise Failed(f"With an empty environment, {last['name']} fails: {last['detail']}", last["data"])
    for key, usual in adapter.versions()._asdict().items():
        bare = results[0]["data"][key]
        if bare != usual:
            raise Failed(f"With an empty environment, the {key} version is {bare} instead of {usual}.")
    passed = ", ".join(result["name"] for result in results if result["status"] == "pass")
    return Passed(f"With an empty environment and uid {os.getuid()}, these pass: {passed}.", last["device"])
