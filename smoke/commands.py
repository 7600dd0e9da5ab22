"""A recipe's checks that are commands, in any language. Each reports in JSON lines, as the suite does."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from typing import Any, Iterator, NoReturn

from smoke import driver, process
from smoke.outcome import Failed, Passed, Unavailable
from smoke.plan import Plan
from smoke.relay import Relay


def run(name: str, plan: Plan) -> Passed:
    """What the driver and the suite know is never taken from the command."""
    if name == "cifar10":
        with _cifar10(plan) as (files, kind):
            passed = report(name, plan, files)
        passed.data["kind"] = kind
        return passed
    if name != "gpu-visible":
        return report(name, plan)
    seen = driver.survey(plan.expect.gpu_count)
    try:
        passed = report(name, plan)
    except Failed as failure:
        failure.data.update(seen)
        raise
    return Passed(passed.detail, passed.device, seen)


@contextlib.contextmanager
def _cifar10(plan: Plan) -> Iterator[tuple[dict[str, str], str]]:
    from smoke.checks.training import records

    *parts, kind = records(plan.cifar10)
    with tempfile.TemporaryDirectory() as folder:
        files = {f"ENVBUILD_CIFAR10_{name}": os.path.join(folder, name) for name in ("TRAIN", "TEST")}
        for part, path in zip(parts, files.values()):
            part.tofile(path)
        yield files, kind


def report(name: str, plan: Plan, variables: dict[str, str] | None = None) -> Passed:
    """It takes a line that passes this check, no line that fails any, and exit code 0."""
    check = plan.commands[name]
    command = check.command or [*process.python(), check.script or ""]
    environment = {**os.environ, "ENVBUILD_DEVICE": plan.device, "ENVBUILD_CHECK": name, **(variables or {})}
    lines = []
    with Relay() as errors:
        try:
            child = subprocess.Popen(command, cwd=check.cwd, env=environment, stdout=subprocess.PIPE, stderr=errors.fd)
        except OSError as error:
            raise Failed(f"The command could not start: {error}.") from None
        with child:
            for raw in child.stdout or ():
                text = raw.decode(errors="replace")
                print(text, end="", file=sys.stderr, flush=True)
                lines += _parse(text)
    for line in lines:
        if line["status"] == "fail":
            raise Failed(_detail(line, name), line["data"], line["device"])
    if child.returncode:
        raise Failed(f"The command {process.how_it_ended(child.returncode)}.{errors.last_words()}")
    own = [line for line in lines if line["name"] == name]
    if not own:
        raise Failed(f'The command printed no line such as {{"name": "{name}", "status": "pass"}}.')
    for line in own:
        if line["status"] == "skip":
            raise Unavailable(_detail(line, name))
        if line["device"] not in (None, plan.device):
            where = f"on the {line['device'].upper()}, although the {plan.device.upper()} was asked for"
            raise Failed(f"Its results were computed {where}.", line["data"], line["device"])
    device = plan.device if all(line["device"] for line in own) else None
    return Passed(_detail(own[0], name), device, own[0]["data"])


def _parse(text: str) -> list[dict[str, Any]]:
    """A line that looks like a report and isn't one may be a failure that two processes wrote over each other."""
    if not text.lstrip().startswith("{") or '"status"' not in text:
        return []
    try:
        line = {"device": None, "detail": "", "data": {}, **json.loads(text, parse_constant=_refuse)}
        kinds = isinstance(line["name"], str) and isinstance(line["data"], dict)
        if kinds and line["status"] in ("pass", "fail", "skip") and line["device"] in (None, "cpu", "gpu"):
            return [line]
    except (ValueError, KeyError, RecursionError):
        pass
    detail = f"The command printed {text.strip()[:200]}, which is not a valid report."
    return [{"name": None, "status": "fail", "device": None, "detail": detail, "data": {}}]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _detail(line: dict[str, Any], name: str) -> str:
    detail = str(line["detail"] or f"The command said: {line['status']}.")
    return detail if line["name"] in (name, None) else f"{line['name']}: {detail}"
