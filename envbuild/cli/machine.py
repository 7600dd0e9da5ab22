"""What `envbuild check` prints when it is given a machine and no framework."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace

from envbuild.catalog import Catalog
from envbuild.cli.check import stack_words
from envbuild.cli.output import emit, say
from envbuild.errors import NEGATIVE
from envbuild.solver.machine import limits_of
from envbuild.solver.model import Target
from envbuild.verdict import Verdict
from envbuild.versions import dotted


def show_machine(catalog: Catalog, target: Target, verdicts: Sequence[Verdict], json: bool) -> int:
    """Returns the exit code."""
    limits = limits_of(catalog, target)
    best = min(verdicts, key=lambda verdict: ("ok", "unknown", "rejected").index(verdict.word))
    if json:
        emit({**best.json(), "limits": asdict(limits), "frameworks": [verdict.json() for verdict in verdicts]})
        return NEGATIVE if best.word == "rejected" else 0
    capability = f", compute capability {dotted(target.gpu.capability)}" if target.gpu else ""
    say(f"{target}{capability}")
    newest = f"{limits.cuda}, with cuDNN {limits.cudnn}" if limits.cudnn else limits.cuda or "none"
    say(newest, "  newest CUDA: ")
    if limits.driver:
        say(f"branch {limits.driver}", "  last driver: ")
    if target.gpu and (early := target.gpu.last_driver) and not target.driver:
        then = limits_of(catalog, replace(target, driver=(early,))).cuda
        say(f"this model is reported to stop at driver {early}, which runs CUDA {then} (unverified)", "      warning: ")
    print()
    for verdict in verdicts:
        cell = verdict.cell
        if cell.reasons:
            releases = [build.version for build in catalog.builds(cell.framework)]
            say(f"{cell.framework} {min(releases)} to {max(releases)}", "rejected: ", "red")
            say(cell.reasons[0].message, " " * 10)
        else:
            say(stack_words(cell), f"{verdict.word}: ".ljust(10), "green" if verdict.word == "ok" else "yellow")
    if best.word == "rejected" and limits.cuda:
        print()
        say(f"Older releases may run on CUDA {limits.cuda}. Describe one in a recipe, and pass its matrix file to -f.")
    return NEGATIVE if best.word == "rejected" else 0
