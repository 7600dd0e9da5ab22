"""What a Job and its pods amount to. Only a suite that ran to its own end says anything about a cell. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from envbuild.engine import Ending
from envbuild.suite.output import Broken

Object = dict[str, Any]
TESTED, SUITE = "smoke", "suite"  # the container with the image under test, and the one that brings the suite
_HOPELESS_PULL = re.compile(
    r"not found|manifest unknown|unauthorized|denied|authorization failed|no basic auth|no match for platform", re.I
)


@dataclass(frozen=True)
class Waiting:
    """A `stuck` Job has nothing to wait for but a change to the cluster. A `queued` one waits its turn."""

    kind: Literal["stuck", "queued", "running"]
    why: str = ""


@dataclass(frozen=True)
class Ended:
    pod: Object
    ending: Ending


State = Waiting | Ended | Broken


def state_of(job: Object | None, pods: Sequence[Object]) -> State:
    state = _of_pod(pods[-1]) if pods else Waiting("stuck", "the Job has no pod")
    if isinstance(state, Ended):
        return state
    if job is None:
        return Broken("the Job was deleted")
    if over := _condition(job, "Failed", "FailureTarget", "Complete"):
        return state if isinstance(state, Broken) else Broken(f"the Job ended with no result: {_said(over)}")
    if job["spec"].get("suspend"):  # a queue may take a running Job's pod away, and start another later
        return Waiting("queued", "the Job is suspended, as by a queue")
    if isinstance(state, Broken) and "deletionTimestamp" in pods[-1]["metadata"]:
        return Waiting("stuck", state.why)  # until the Job has failed or has another pod
    return state


def _of_pod(pod: Object) -> State:
    status = pod.get("status", {})
    containers = {
        it["name"]: it.get("state", {}) for key in ("initC", "c") for it in status.get(f"{key}ontainerStatuses", ())
    }
    ended = containers.get(TESTED, {}).get("terminated")
    if status.get("reason") == "DeadlineExceeded" and ended and ended.get("startedAt"):
        return Ended(pod, Ending(ended["exitCode"], False, timed_out=True))
    if cause := _condition(pod, "DisruptionTarget"):
        return Broken(f"the pod was evicted: {status.get('message') or _said(cause)}")
    if status.get("phase") == "Failed" and status.get("reason"):
        verb = "was evicted" if status["reason"] == "Evicted" else "failed"
        return Broken(f"the pod {verb}: {_said(status)}")
    if "deletionTimestamp" in pod["metadata"]:
        return Broken("the pod was deleted")
    if ended and ended.get("reason") not in ("Completed", "Error", "OOMKilled"):
        return Broken(f"the container couldn't run: {_said(ended)}")
    if ended:
        return Ended(pod, Ending(ended["exitCode"], ended["reason"] == "OOMKilled", False))
    for name, state in containers.items():
        if status.get("phase") == "Failed" and state.get("terminated", {}).get("exitCode"):
            return Broken(f"the pod's {name} container failed: {_said(state['terminated'])}")
    return _not_ended(pod, containers)


def _not_ended(pod: Object, containers: dict[str, Object]) -> State:
    for waiting in filter(None, (state.get("waiting") for state in containers.values())):
        if "Image" in waiting.get("reason", ""):
            why = f"the image can't be pulled: {_said(waiting)}"
            return Broken(why) if _HOPELESS_PULL.search(why) or "Invalid" in why else Waiting("stuck", why)
        if waiting.get("reason", "").endswith("Error"):
            return Waiting("stuck", f"the container can't be made: {_said(waiting)}")
    if "running" in containers.get(TESTED, {}):
        return Waiting("running")
    for condition in pod.get("status", {}).get("conditions", ()):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            busy = "Insufficient" in condition.get("message", "") or condition.get("reason") == "SchedulingGated"
            why = condition.get("message", "").partition(" preemption:")[0].partition(" no new claims")[0]
            return Waiting("queued" if busy else "stuck", f"the pod can't be scheduled: {why}")
    return Waiting("queued")


def _condition(item: Object, *kinds: str) -> Object | None:
    conditions = item.get("status", {}).get("conditions", ())
    return next((it for it in conditions if it["type"] in kinds and it["status"] == "True"), None)


def _said(part: Object) -> str:
    return " ".join(": ".join(filter(None, [part.get("reason"), part.get("message")])).split())[-600:]
