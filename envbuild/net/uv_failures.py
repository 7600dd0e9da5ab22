"""Reads from what uv has printed whether it failed, and whose fault that is."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from envbuild.errors import InputError, MachineError, redact
from envbuild.net.wheel_question import NeedsMetadataError, UnsatisfiableError

_FAILED_BUILD = re.compile(r"Failed to (?:download and )?build `([\w.-]+)==([^`]+)`")
_FAILED_DIRECT_BUILD = re.compile(r"Failed to (?:download and )?build `([\w.-]+) @")


def require_success(done: subprocess.CompletedProcess[str], scratch: Path) -> None:
    """Raise the error that a failure of `uv pip compile` stands for. `scratch` has the sources that uv wanted built."""
    report = redact(done.stderr)
    if done.returncode == 1 and "No solution found" in report and not _blames_machine(report):
        raise UnsatisfiableError(_plainly(report), report)
    if done.returncode and (failed := _FAILED_BUILD.search(report)):
        glimpses = [path.read_bytes() for path in scratch.glob("*.tar")]
        raise NeedsMetadataError(failed[1], failed[2], report, glimpses)
    if done.returncode and (failed := _FAILED_DIRECT_BUILD.search(report)):
        what = f"uv's settings take {failed[1]} from an address, which uv would have to build on this machine"
        raise InputError(what, hint="give that address as one of the image's packages instead")
    if done.returncode:
        hint = "check the network, and your uv and pip settings"
        raise MachineError("uv can't resolve packages", report, hint)


def require_whole(answer: str) -> None:
    """Raise InputError if a setting that no flag can undo has left any package out of uv's answer."""
    if left_out := re.findall(r"(?m)^# (\S+)$", answer.partition("excluded from the output:")[2]):
        what = f"uv's setting no-emit-package leaves out {', '.join(left_out)}, which the image needs"
        raise InputError(what, hint="remove that setting, or put a uv.toml without it beside the matrix file")


def _blames_machine(report: str) -> bool:
    """Tell whether uv failed for a refused login or a lack of network, both of which it takes for a missing package."""
    return re.search(r"authentication credentials|\b40[13]\b [A-Z]|network was disabled", report) is not None


def _plainly(report: str) -> str:
    """Return uv's proof that there is no solution on one line, without its markers and hints."""
    _, _, conclusion = report.partition("No solution found")
    _, _, explanation = conclusion.partition("\n")
    proof = re.split(r"\n\s*hint:", explanation)[0]
    proof = re.sub(r"\{[^{}]*\}|^\s*(cause:|╰─▶)", "", proof)
    proof = " ".join(proof.split()).replace("envbuild-cell depends on", "the cell needs")
    proof = proof.replace("you require", "the cell needs").replace("your requirements", "the cell's requirements")
    return proof if len(proof) <= 900 else f"{proof[:400]} ... {proof[-450:]}"
