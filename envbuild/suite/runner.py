"""Runs the suite, in a container or in a Python of this machine."""

from __future__ import annotations

import datetime
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from envbuild.diagnose.advice import diagnose
from envbuild.engine import Ending, Engine, Launch
from envbuild.evidence import Check, Run
from envbuild.images import PYTHON
from envbuild.images.tar import archive, with_folders
from envbuild.progress import Progress
from envbuild.suite.plan import Plan
from envbuild.suite.verdict import NO_RESULT, make_run, parse_report

ROOT = "/envbuild-suite"
NAMELESS = "54321:54321"  # a uid that no image has a name or a home for
_MARK = b"envbuild-report: "
_LONGEST_REPORT = 1 << 20
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|No usable temporary directory")


@dataclass(frozen=True)
class Candidate:
    """An image to test, and how to start Python in it."""

    id: str
    config_digest: str
    python: str = PYTHON
    user: str = NAMELESS
    environment: Mapping[str, str] = field(default_factory=dict)


class _Reports:
    """Splits the suite's stdout into its reports and, for the log, whatever else the image printed there."""

    def __init__(self, log: IO[bytes], on_report: Callable[[Check], object]) -> None:
        self.log, self.on_report = log, on_report
        self.checks: list[Check] = []
        self._pending = b""

    def feed(self, block: bytes) -> None:
        *lines, self._pending = (self._pending[-_LONGEST_REPORT:] + block).split(b"\n")
        for line in lines:
            if check := parse_report(line):
                self.checks.append(check)
                self.on_report(check)
            else:
                self.log.write(line + b"\n")


def suite_command(python: str) -> list[str]:
    """Return the command that starts the suite.

    In envbuild's images this first process is isolated, so that it can report whatever the image's environment does
    to the checks. They run in processes of their own, which get that environment whole.
    """
    return [python, *(["-I"] if python == PYTHON else []), f"{ROOT}/smoke", "--plan", f"{ROOT}/plan.json"]


def run_from_log(plan: Plan, output: bytes, ending: Ending, config_digest: str | None, log: IO[bytes]) -> Run:
    """For a pod's log, in which stdout and stderr are mixed. Only marked lines are reports."""
    reports = []
    for line in output.splitlines():
        before, mark, rest = line.partition(_MARK)
        if mark and (check := parse_report(rest)):
            reports.append(check)
            log.write(before)
        else:
            log.write(line + b"\n")
    return concluded(_unless_the_disk_filled(make_run(plan, reports, ending, config_digest), full=False), log)


def run_in_image(engine: Engine, image: Candidate, plan: Plan, log: IO[bytes], progress: Progress, title: str) -> Run:
    command = suite_command(image.python)
    launch = Launch(image.id, command, image.user, plan.device.access, plan.settings.memory, image.environment)
    with progress.step(title, len(plan.time_limits)) as advance, engine.container(launch) as container:
        reports = _Reports(log, lambda check: advance(1))
        container.put(archive(with_folders(plan.entries(ROOT), writable=f"{ROOT}/work")))
        container.start()
        start = log.tell()
        ending = container.follow(plan.seconds, reports.feed, log)
        run = make_run(plan, reports.checks, ending, image.config_digest)
        if full := bool(run.failures) and not container.has_room():
            log.write(b"envbuild: the engine says: No space left on device\n")
    return concluded(_unless_the_disk_filled(run, full), log, start)


def _unless_the_disk_filled(run: Run, full: bool) -> Run:
    """If each failure names a full disk, or is a report that a full engine lost, the run says nothing of the image."""

    def is_excused(check: Check) -> bool:
        named = _FULL_DISK.search(check.detail) and "shm" not in check.detail
        return bool(named or (full and check.detail.startswith(NO_RESULT)))

    if not run.failures or not all(map(is_excused, run.failures)):
        return run
    error = "the engine's disk filled up while the suite ran: No space left on device"
    return run.model_copy(update={"checks": tuple(it for it in run.checks if not it.blocks), "error": error})


def run_here(python: str, plan: Plan, log: IO[bytes], progress: Progress, title: str) -> Run:
    with (
        tempfile.TemporaryDirectory(prefix="envbuild-") as root,
        progress.step(title, len(plan.time_limits)) as advance,
    ):
        _unpack(plan, root)
        reports, start = _Reports(log, lambda check: advance(1)), log.tell()
        log.flush()
        command = [python, f"{root}/smoke", "--plan", f"{root}/plan.json"]
        environment = {**os.environ, **plan.device.access.environment}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            assert process.stdout
            timer = threading.Timer(plan.seconds, process.kill)
            timer.start()
            try:
                for line in process.stdout:
                    reports.feed(line)
                code = process.wait()
                late = timer.finished.is_set()
            finally:
                timer.cancel()
                process.terminate()
    ending = Ending(128 - code if code < 0 else code, out_of_memory=False, timed_out=late)
    return concluded(make_run(plan, reports.checks, ending, None), log, start)


def _unpack(plan: Plan, root: str) -> None:
    for entry in plan.entries(root):
        path = Path("/", entry.path)
        (path.parent if entry.read else path).mkdir(parents=True, exist_ok=True)
        if entry.read:
            path.write_bytes(b"".join(entry.read()))
            path.chmod(entry.mode)


def concluded(run: Run, log: IO[bytes], start: int = 0) -> Run:
    """The run with its time and, if it didn't pass, what its log says of the cause."""
    log.seek(0, os.SEEK_END)
    for check in run.failures:
        log.write(f"envbuild: {check.status} {check.name}: {check.detail}\n".encode())
    if run.error:
        log.write(f"envbuild: {run.error}\n".encode())
    findings = []
    if run.status in ("failed", "error"):
        log.seek(start)
        anyway = [f"With an empty environment, {check.name} fails" for check in run.failures]  # so that is no cause
        findings = [
            it
            for it in diagnose(log)
            if it.cause != "harmless" and not (it.cause == "environment" and any(text in it.line for text in anyway))
        ]
        log.seek(0, os.SEEK_END)
    log.flush()
    now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return run.model_copy(update={"finished": now, "diagnosis": tuple(findings)})
