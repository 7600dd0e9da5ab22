"""One of the processes of the shared-device and multi-gpu checks."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from smoke import cases, worker
from smoke.adapters import load_adapter
from smoke.adapters.base import Adapter, Peers
from smoke.outcome import Passed, stand_in
from smoke.plan import parse_plan

ROUNDS = 3


class Job(NamedTuple):
    task: str  # a key of TASKS
    plan: dict[str, Any]
    ports: list[int]  # one for each rank


def report_path(folder: str, rank: int) -> Path:
    return Path(folder, f"report-{rank}.json")


def _meet(peers: Peers, occasion: str) -> None:
    """Wait until every rank has come this far. The check's time limit ends a wait for one that never does."""
    Path(peers.folder, f"{occasion}-{peers.rank}").touch()
    while not all(Path(peers.folder, f"{occasion}-{rank}").exists() for rank in range(peers.size)):
        time.sleep(0.01)


def _share(adapter: Adapter, peers: Peers) -> Passed:
    """Compute in rounds, so that each worker holds the device while the others use it."""
    notes = []
    for turn in range(ROUNDS):
        problem = cases.pose(cases.CONV, seed=turn * peers.size + peers.rank)
        computed = adapter.run(cases.CONV.op, problem.inputs, problem.cotangent)
        cases.judge(problem, computed, adapter.device, adapter.differentiates)
        notes.append(computed.stand_in)
        _meet(peers, f"round{turn}")
    return Passed("Shared the device.", adapter.device, stand_in(notes))


def _reduce(adapter: Adapter, peers: Peers) -> Passed:
    """Take one slice of a batch, and sum the filter's gradient over all ranks."""
    obstacle = adapter.join(peers)
    rows, (_, *image) = 2, cases.CONV.shapes["input"]
    whole = cases.pose(cases.CONV._replace(shapes={**cases.CONV.shapes, "input": (rows * peers.size, *image)}))
    part = cases.slice_batch(whole, slice(rows * peers.rank, rows * (peers.rank + 1)))
    computed = adapter.run(cases.CONV.op, part.inputs, part.cotangent)
    cases.judge(part, computed, adapter.device, adapter.differentiates)
    if obstacle:
        note = f"each process computed its slice of a batch, with no all-reduce: {obstacle}"
        return Passed(
            "each computed its slice of a batch correctly", adapter.device, stand_in([computed.stand_in, note])
        )
    summed = adapter.all_reduce(computed.arrays[2])
    cases.require_device("The all-reduce", summed.devices, adapter.device)
    tolerance = cases.TOLERANCE["float32"]
    cases.require_close("The all-reduced gradient", summed.arrays[0], whole.expected[2], tolerance, adapter.device)
    detail = "all-reduced their gradients to those of a single process"
    return Passed(detail, adapter.device, stand_in([computed.stand_in]))


TASKS = {"share": _share, "reduce": _reduce}


def main(job_path: str, rank: int) -> None:
    job = Job(*json.loads(Path(job_path).read_text()))
    peers = Peers(rank, len(job.ports), job.ports, os.path.dirname(job_path))

    def work() -> Passed:
        passed = TASKS[job.task](load_adapter(parse_plan(job.plan)), peers)
        _meet(peers, "end")  # a rank that left early would break the others' connections
        return passed

    result = worker.attempt(job.task, work)
    draft = Path(peers.folder, f"draft-{rank}")
    draft.write_text(json.dumps(result))
    draft.rename(report_path(peers.folder, rank))
