"""Runs a plan in child processes and turns whatever becomes of them into one result per check.

This process imports neither NumPy nor a framework, so it outlives anything that they do.
"""

from __future__ import annotations

import itertools
import json
import os
import select
import shutil
import signal
import tempfile
import time
from typing import Any, Iterator, Mapping

from smoke import cgroup, process, worker
from smoke.checks import CHECKS
from smoke.outcome import record
from smoke.plan import Plan, UserCheck
from smoke.process import Child
from smoke.relay import Relay


def run(plan: Plan, scratch: str) -> Iterator[dict[str, Any]]:
    """Yield the result of each check of the plan, in order, as it ends."""
    environment = {**os.environ, "ENVBUILD_DEVICE": plan.device, "TMPDIR": tempfile.mkdtemp(dir=scratch)}
    if plan.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    kills, started = cgroup.oom_kills(), time.monotonic()
    for result in _results(plan, environment):
        if result["status"] == "fail" and cgroup.oom_kills() > kills:
            result["data"]["oom"] = True
            result["detail"] = f"Out of memory (OOM kill): {result['detail']}"
        yield {**result, "seconds": round(time.monotonic() - started, 3)}
        kills, started = cgroup.oom_kills(), time.monotonic()


def _results(plan: Plan, environment: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    path = environment.get("PATH", os.defpath)
    if plan.python and not shutil.which(plan.python, path=path):
        advice = 'To add a folder to it, write env.PATH = "FOLDER:$PATH".'
        detail = f"`{plan.python}` is not on the image's PATH, which is {path}. {advice}"
        yield from (record(name, "fail", detail, None, {}) for name in plan.checks)
        return
    user_checks = {check.name: check for check in plan.user_checks}
    done = 0
    while done < len(plan.checks):
        if plan.checks[done] in user_checks:
            yield _run_user_check(user_checks[plan.checks[done]], plan, environment)
            done += 1
            continue
        names = [plan.checks[done]]
        if names[0] in CHECKS and names[0] not in plan.commands:
            names += itertools.takewhile(lambda name: _can_follow(plan, name), plan.checks[done + 1 :])
        for result in run_in_worker(plan, names, environment, leader=True):
            yield result
            done += 1


def _can_follow(plan: Plan, name: str) -> bool:
    """A GPU in exclusive mode refuses new processes while the last worker holds a context."""
    if name not in CHECKS or name in plan.commands:
        return False
    return not (plan.device == "gpu" and CHECKS[name].starts_workers)


def run_in_worker(
    plan: Plan, names: list[str], environment: Mapping[str, str], leader: bool
) -> Iterator[dict[str, Any]]:
    """Run jobs in one new process, up to and including the first that fails."""
    reading, writing = os.pipe()
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".json", dir=environment.get("TMPDIR")) as file:
            file.write(plan.to_json())
            file.flush()
            command = worker.checks_command(file.name, writing, names, plan.python)
            with Child(command, environment, leader, None, [writing]) as child:
                for name in names:
                    result = _await_result(name, child, reading, plan.seconds_for(name))
                    yield result
                    if result["status"] == "fail":
                        break
    finally:
        os.close(reading)
        os.close(writing)


def _await_result(name: str, child: Child, pipe: int, seconds: float) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    line = b""
    while not line.endswith(b"\n"):
        ended = child.ended()  # asked first, so that a report written just before the end is still read
        if time.monotonic() > deadline:
            child.send(signal.SIGUSR1)  # logs where it hangs
            child.wait(0.2)
            words, data = child.time_out(seconds)
            return record(name, "fail", f"The check {words}.", None, data)
        if select.select([pipe], [], [], 0 if ended else process.POLL_SECONDS)[0]:
            line += os.read(pipe, 1)  # one byte, to leave the next report in the pipe
        elif ended:
            words, data = child.ending()
            return record(name, "fail", f"The check's process {words} before it reported.", None, data)
    try:
        result = json.loads(line)
        if result["name"] == name and result["status"] in ("pass", "fail", "skip"):
            return record(name, result["status"], result["detail"], result["device"], dict(result["data"]))
    except (ValueError, KeyError, TypeError):
        pass
    return record(name, "fail", f"The check's process sent {line[:80]!r}, which is not its report.", None, {})


def _run_user_check(check: UserCheck, plan: Plan, environment: Mapping[str, str]) -> dict[str, Any]:
    command = check.command or [*process.python(plan.python), os.path.abspath(check.script or "")]
    seconds = check.timeout or plan.timeout
    with Relay() as relay:
        try:
            child = Child(command, environment, leader=True, cwd=check.cwd, log=relay.fd)
        except OSError as error:
            return record(check.name, "fail", f"The command could not start: {error}.", None, {})
        with child:
            in_time = child.wait(seconds)
            words, data = child.ending() if in_time else child.time_out(seconds)
    if in_time and child.code == 0:
        return record(check.name, "pass", f"The command {words}.", None, data)
    return record(check.name, "fail", f"The command {words}.{relay.last_words()}", None, data)
