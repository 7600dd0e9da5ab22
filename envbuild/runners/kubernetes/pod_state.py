"""Reads from a Job and its pods whether the suite has ended, is still awaited, or will never end. It does no I/O.

Only a suite that ran to its own end says anything about a cell. Any other end is a fault of the machine.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from envbuild.engine import Ending
from envbuild.runners.kubernetes.objects import Object
from envbuild.suite.output import Broken

TESTED = "smoke"  # the name of the container with the image under test
SUITE = "suite"  # the name of the init container that brings the suite
_HOPELESS_PULL = re.compile(
    r"not found|manifest unknown|unauthorized|denied|authorization failed|no basic auth|no match for platform", re.I
)
_REASONS_AFTER_RUNNING = ("Completed", "Error", "OOMKilled")  # with any other, the container's program has not run
_LONGEST_EXPLANATION = 600


@dataclass(frozen=True)
class Waiting:
    """The suite has not ended. A `stuck` Job needs a change to the cluster, and a `queued` one waits its turn."""

    kind: Literal["stuck", "queued", "running"]
    why: str = ""


@dataclass(frozen=True)
class Ended:
    """The suite has run in this pod, until it exited or its time or memory ran out."""

    pod: Object
    ending: Ending


State = Waiting | Ended | Broken


def state_of(job: Object | None, pods: Sequence[Object]) -> State:
    """Return the state of a Job, which is None if it was deleted. Its pods come oldest first."""
    pod_state = _state_of_pod(pods[-1]) if pods else Waiting("stuck", "the Job has no pod")
    if isinstance(pod_state, Ended):
        return pod_state
    if job is None:
        return Broken("the Job was deleted")
    if end := _true_condition(job, "Failed", "FailureTarget", "Complete"):
        if isinstance(pod_state, Broken):
            return pod_state
        return Broken(f"the Job ended with no result: {_explanation(end)}")
    if job["spec"].get("suspend"):  # a queue may take a running Job's pod away, and start another later
        return Waiting("queued", "the Job is suspended, as by a queue")
    if isinstance(pod_state, Broken) and _is_deleted(pods[-1]):
        return Waiting("stuck", pod_state.why)  # until the Job has failed or has another pod
    return pod_state


def _state_of_pod(pod: Object) -> State:
    """Return what a pod's status says of its Job."""
    status = pod.get("status", {})
    containers = _container_states(status)
    terminated = containers.get(TESTED, {}).get("terminated")
    if status.get("reason") == "DeadlineExceeded" and terminated and terminated.get("startedAt"):
        return Ended(pod, Ending(terminated["exitCode"], out_of_memory=False, timed_out=True))
    if interference := _interference(pod):
        return interference
    if terminated:
        if terminated.get("reason") not in _REASONS_AFTER_RUNNING:
            return Broken(f"the container couldn't run: {_explanation(terminated)}")
        out_of_memory = terminated["reason"] == "OOMKilled"
        return Ended(pod, Ending(terminated["exitCode"], out_of_memory=out_of_memory, timed_out=False))
    if status.get("phase") == "Failed":
        for name, state in containers.items():
            if state.get("terminated", {}).get("exitCode"):
                return Broken(f"the pod's {name} container failed: {_explanation(state['terminated'])}")
    return _state_before_the_end(status, containers)


def _container_states(status: Object) -> dict[str, Object]:
    """Return the state of each of a pod's containers by its name, with the init containers first."""
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return {container["name"]: container.get("state", {}) for container in containers}


def _interference(pod: Object) -> Broken | None:
    """Return the fault if the pod was evicted, failed as a whole or was deleted. Its exit code then means nothing."""
    status = pod.get("status", {})
    if disruption := _true_condition(pod, "DisruptionTarget"):
        return Broken(f"the pod was evicted: {status.get('message') or _explanation(disruption)}")
    if status.get("phase") == "Failed" and status.get("reason"):
        verb = "was evicted" if status["reason"] == "Evicted" else "failed"
        return Broken(f"the pod {verb}: {_explanation(status)}")
    if _is_deleted(pod):
        return Broken("the pod was deleted")
    return None


def _state_before_the_end(status: Object, containers: dict[str, Object]) -> State:
    """Return the state of a pod whose suite is running, or has yet to start."""
    for state in containers.values():
        waiting = state.get("waiting") or {}
        reason = waiting.get("reason", "")
        if "Image" in reason:
            why = f"the image can't be pulled: {_explanation(waiting)}"
            is_hopeless = _HOPELESS_PULL.search(why) or "Invalid" in why
            return Broken(why) if is_hopeless else Waiting("stuck", why)
        if reason.endswith("Error"):
            return Waiting("stuck", f"the container can't be made: {_explanation(waiting)}")
    if "running" in containers.get(TESTED, {}):
        return Waiting("running")
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return _unscheduled(condition)
    return Waiting("queued")


def _unscheduled(condition: Object) -> Waiting:
    """Return the state of a pod that has no node. It is only queued if the right nodes are busy, or a gate holds it."""
    message = condition.get("message", "")
    awaits_its_turn = "Insufficient" in message or condition.get("reason") == "SchedulingGated"
    gist = message.partition(" preemption:")[0].partition(" no new claims")[0]
    return Waiting("queued" if awaits_its_turn else "stuck", f"the pod can't be scheduled: {gist}")


def _is_deleted(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _true_condition(resource: Object, *types: str) -> Object | None:
    """Return the first condition of a Job or a pod that holds and has one of these types."""
    for condition in resource.get("status", {}).get("conditions", ()):
        if condition["type"] in types and condition["status"] == "True":
            return dict(condition)
    return None


def _explanation(status: Object) -> str:
    """Return the reason and the message of a status or a condition, on one line. A long one keeps only its end."""
    text = ": ".join(filter(None, [status.get("reason"), status.get("message")]))
    return " ".join(text.split())[-_LONGEST_EXPLANATION:]
