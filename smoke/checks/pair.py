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
    """Check both frameworks in this process, and in a worker that imports them in the other order."""
    partner = plan.partner
    if partner is None:
        raise Unavailable("The plan has no second framework.")
    # The other order goes first, before this process takes a GPU. A partner's plan lacks the check, so that ends it.
    if ONE_PROCESS in plan.checks:
        swapped = replace(partner, partner=replace(plan, partner=None))
        (report,) = runner.run_in_worker(swapped, [ONE_PROCESS], os.environ, leader=False)
        if report["status"] != "pass":
            raise Failed(f"With {partner.framework} imported first: {report['detail']}", report["data"])
    partner_adapter = load_adapter(partner)
    for current_adapter, current_plan in ((adapter, plan), (partner_adapter, partner), (adapter, plan)):
        versions.versions(current_adapter, current_plan)
        devices.compute_planned(current_adapter, current_plan)
    return Passed(f"{plan.framework} and {partner.framework} work in one process, imported in either order.")
