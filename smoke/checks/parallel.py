"""shared-device and multi-gpu: several processes at once."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, Sequence

from smoke import driver, process, rank, worker
from smoke.adapters.base import Adapter
from smoke.outcome import Failed, Passed, Unavailable, stand_in
from smoke.plan import Plan
from smoke.process import Child

# The ranks talk over the loopback interface, which is all that a container without a network has.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def _gpu_ids() -> list[str]:
    """Return what CUDA_VISIBLE_DEVICES must hold to select each visible GPU."""
    count = len(driver.gpus())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[:count] if chosen else [str(index) for index in range(count)]


def _outcome(number: int, child: Child, folder: str) -> dict[str, Any] | None:
    """Return a rank's report, or None while it works. Raise if it died without one."""
    ended = child.ended()
    path = rank.report_path(folder, number)
    if path.exists():
        report: dict[str, Any] = json.loads(path.read_text())
        return report
    if ended:
        words, data = child.ending()
        raise Failed(f"Rank {number} {words} before it reported.", data)
    return None


def _await_reports(children: Sequence[Child], folder: str) -> list[dict[str, Any]]:
    while True:
        time.sleep(process.POLL_SECONDS)
        if any(child.ended() for child in children):
            # One death brings the other ranks down, some by SIGABRT. Let them fall, then blame the likeliest first.
            for child in children:
                child.wait(0.5)
        suspects = sorted(enumerate(children), key=lambda pair: pair[1].code in (None, 0, 1, -6))
        reports = {number: _outcome(number, child, folder) for number, child in suspects}
        for number, report in reports.items():
            if report and report["status"] == "fail":
                raise Failed(f"Rank {number}: {report['detail']}", report["data"], report["device"])
            if report and report["status"] == "skip":
                raise Unavailable(report["detail"])
        if all(reports.values()):
            return [report for report in reports.values() if report]


def _run_ranks(task: str, plan: Plan, gpus: Sequence[str]) -> list[dict[str, Any]]:
    """Run one process for each entry of `gpus`, seeing that GPU alone. Return their reports if all passed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        job = Path(folder, "job.json")
        job.write_text(json.dumps(rank.Job(task, asdict(plan), _free_ports(len(gpus)))))
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        children = []
        for number, gpu in enumerate(gpus):
            environment = {**inherited, **_LOOPBACK, "CUDA_VISIBLE_DEVICES": gpu}
            children.append(stack.enter_context(Child(worker.rank_command(str(job), number), environment, False)))
        return _await_reports(children, folder)


def _passed(detail: str, reports: Sequence[dict[str, Any]]) -> Passed:
    notes = stand_in(report["data"].get("stand_in") for report in reports)
    return Passed(detail, reports[0]["device"], {"processes": len(reports), **notes})


def shared_device(adapter: Adapter, plan: Plan) -> Passed:
    if plan.device == "gpu" and driver.is_exclusive():
        raise Unavailable("This GPU is set to take one process at a time.")
    gpu = _gpu_ids()[0] if plan.device == "gpu" else ""
    reports = _run_ranks("share", plan, [gpu, gpu])
    return _passed(f"Two workers computed correct convolutions on one {plan.device.upper()} at once.", reports)


def multi_gpu(adapter: Adapter, plan: Plan) -> Passed:
    gpus = _gpu_ids() if plan.device == "gpu" else ["", ""]
    if len(gpus) < 2:
        raise Unavailable("Fewer than two GPUs are visible.")
    reports = _run_ranks("reduce", plan, gpus)
    where = "one per GPU" if plan.device == "gpu" else "on the CPU"
    return _passed(f"{len(gpus)} processes, {where}, {reports[0]['detail']}.", reports)
