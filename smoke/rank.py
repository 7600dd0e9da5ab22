"""The work of one rank, which is one of the processes of the shared-device and multi-gpu checks."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from smoke import cases
from smoke.adapters import load_adapter
from smoke.adapters.base import Adapter, Peers
from smoke.outcome import Passed, attempt, stand_in
from smoke.plan import parse_plan

ROUNDS = 3
_IMAGES_PER_RANK = 2
_FILTER_GRADIENT = 2  # its place among a convolution's arrays, after the result and the input's gradient


class Assignment(NamedTuple):
    """What a group of ranks is to do. Each rank reads it from a file in the folder that they share."""

    task: str  # a key of TASKS
    plan: dict[str, Any]
    ports: list[int]  # one for each rank


def report_path(folder: str, rank: int) -> Path:
    """Return the file in which a rank leaves its report."""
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
    _, *image_shape = cases.CONV.shapes["input"]
    shapes = {**cases.CONV.shapes, "input": (_IMAGES_PER_RANK * peers.size, *image_shape)}
    whole = cases.pose(cases.CONV._replace(shapes=shapes))
    part = cases.slice_batch(whole, slice(_IMAGES_PER_RANK * peers.rank, _IMAGES_PER_RANK * (peers.rank + 1)))
    computed = adapter.run(cases.CONV.op, part.inputs, part.cotangent)
    cases.judge(part, computed, adapter.device, adapter.differentiates)
    if obstacle:
        note = f"each process computed its slice of a batch, with no all-reduce: {obstacle}"
        detail = "each computed its slice of a batch correctly"
        return Passed(detail, adapter.device, stand_in([computed.stand_in, note]))
    reduced = adapter.all_reduce(computed.arrays[_FILTER_GRADIENT])
    cases.require_device("The all-reduce", reduced.devices, adapter.device)
    tolerance = cases.TOLERANCE["float32"]
    expected = whole.expected[_FILTER_GRADIENT]
    cases.require_close("The all-reduced gradient", reduced.arrays[0], expected, tolerance, adapter.device)
    detail = "all-reduced their gradients to those of a single process"
    return Passed(detail, adapter.device, stand_in([computed.stand_in]))


TASKS = {"share": _share, "reduce": _reduce}


def main(assignment_path: str, rank: int) -> None:
    """Do one rank's part of an assignment, and leave the report in the shared folder."""
    assignment = Assignment(*json.loads(Path(assignment_path).read_text()))
    peers = Peers(rank, size=len(assignment.ports), ports=assignment.ports, folder=os.path.dirname(assignment_path))

    def work() -> Passed:
        passed = TASKS[assignment.task](load_adapter(parse_plan(assignment.plan)), peers)
        _meet(peers, "end")  # a rank that left early would break the others' connections
        return passed

    report = attempt(assignment.task, work)
    draft = Path(peers.folder, f"draft-{rank}")  # renamed once whole, so that nobody reads half a report
    draft.write_text(json.dumps(report))
    draft.rename(report_path(peers.folder, rank))
