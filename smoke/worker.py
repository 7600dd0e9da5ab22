"""The child process in which checks run."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import resource
import signal
import sys
import traceback
from typing import Any, Callable, NoReturn

from smoke import commands, process
from smoke.adapters import load_adapter
from smoke.checks import CHECKS, axes
from smoke.outcome import Failed, Passed, Unavailable, record
from smoke.plan import read_plan

FLAG = "--worker"


def _command(*arguments: str, python: str | None = None) -> list[str]:
    return [*process.python(python), os.path.dirname(os.path.abspath(__file__)), FLAG, *arguments]


def checks_command(plan_path: str, pipe: int, names: list[str], python: str | None) -> list[str]:
    """Return the command that runs checks and reports on the pipe."""
    return _command("checks", plan_path, str(pipe), *names, python=python)


def rank_command(job_path: str, rank: int) -> list[str]:
    """Return the command that runs one of the processes of a multi-process check."""
    return _command("rank", job_path, str(rank))


def attempt(name: str, check: Callable[[], Passed]) -> dict[str, Any]:
    """Call a check and return its result, logging the traceback of any error that it did not expect."""
    try:
        passed = check()
    except Unavailable as reason:
        return record(name, "skip", str(reason), None, {})
    except Failed as failure:
        if failure.__cause__:
            traceback.print_exc()
        return record(name, "fail", str(failure), failure.device, failure.data)
    except Exception as error:
        traceback.print_exc()
        return record(name, "fail", f"{type(error).__name__}: {error}", None, {})
    return record(name, "pass", passed.detail, passed.device, passed.data)


def _run_checks(plan_path: str, pipe: int, names: list[str]) -> None:
    os.set_inheritable(pipe, False)
    plan = read_plan(plan_path)
    probes, adapter = {probe.name: probe for probe in plan.probes}, None

    def run() -> Passed:
        nonlocal adapter
        if name in probes:
            return axes.probe(probes[name])
        if name in plan.commands and name != "versions":  # that one's answer is held against the plan
            return commands.run(name, plan)
        adapter = adapter or load_adapter(plan)
        module = importlib.import_module(f"smoke.checks.{CHECKS[name].module}")
        passed: Passed = getattr(module, CHECKS[name].function)(adapter, plan)
        return passed

    with open(pipe, "w") as reports:
        for name in names:
            result = attempt(name, run)
            peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
            result["data"].setdefault("peak_memory_mb", peak // 1024)
            _flush_log()
            print(json.dumps(result, allow_nan=False), file=reports, flush=True)
            if result["status"] == "fail":  # it may have left the framework in any state
                return


def _flush_log() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def main(arguments: list[str]) -> NoReturn:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Thread pools size themselves by the host's cores and spin, which crawls where a container gets only a share.
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    role, path, number, *names = arguments
    if role == "checks":
        _run_checks(path, int(number), names)
    else:
        from smoke import rank

        rank.main(path, int(number))
    _flush_log()
    os._exit(0)  # the frameworks' own shutdown is slow, and waits for ranks that have gone
