"""pair:one-process: two frameworks work in one process, whichever is imported first."""

from __future__ import annotations

import os
from dataclasses import replace

from smoke import runner
from smoke.adapters import load_adapter
from smoke.adapters.base import Adapter
from smoke.checks import ONE_PROCESS, devices, versions
from smoke.outcome import Failed, Passed, Unavailable
from smoke.plan import Plan


def one_process(adapter: Adapter, plan: Plan) -> Passed:
    other = plan.partner
    if other is None:
        raise Unavailable("The plan has no second framework.")
    if ONE_PROCESS in plan.checks:  # the other order, before this process takes a GPU
        swapped = replace(other, partner=replace(plan, partner=None))
        (result,) = runner.run_in_worker(swapped, [ONE_PROCESS], os.environ, leader=False)
        if result["status"] != "pass":
            raise Failed(f"With {other.framework} imported first: {result['detail']}", result["data"])
    second = load_adapter(other)
    for each, its_plan in ((adapter, plan), (second, other), (adapter, plan)):
        versions.versions(each, its_plan)
        devices.compute_planned(each, its_plan)
    return Passed(f"{plan.framework} and {other.framework} work in one process, imported in either order.")
