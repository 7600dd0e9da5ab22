"""Diagnoses a log, and adds to each fix what the solver says would work, going by the versions in the log."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import IO, BinaryIO, TypeVar, cast

from envbuild.catalog import Catalog
from envbuild.catalog.gpus import find_gpu
from envbuild.diagnose.scan import Finding, scan
from envbuild.errors import InputError
from envbuild.results.run import Diagnosis
from envbuild.solver.fixes import Checker, Query
from envbuild.solver.model import Cell, Request
from envbuild.solver.spec import FrameworkSpec, parse_framework
from envbuild.util.versions import AUTO, Ver, dotted, parse_version

T = TypeVar("T")
# Other versions can mend these causes.
_SOLVABLE_CAUSES = {
    "gpu-arch", "driver-too-old", "cudnn-missing", "cudnn-too-old", "cuda-library-missing", "cpu-only-build",
    "numpy-abi",
}  # fmt: skip


def diagnose(log: IO[bytes]) -> list[Diagnosis]:
    """Return the known causes that a log shows, the most likely first."""
    findings = scan(cast(BinaryIO, log))
    needs_solver = any(finding.cause in _SOLVABLE_CAUSES for finding in findings)
    checker = Checker(Catalog()) if needs_solver else None
    diagnoses = []
    for finding in findings:
        advice = _what_works(checker, finding) if checker else None
        fix = " ".join(filter(None, [finding.fix, advice]))
        diagnoses.append(Diagnosis(cause=finding.cause, line=finding.line, explanation=finding.explanation, fix=fix))
    return diagnoses


def diagnose_text(text: str) -> list[Diagnosis]:
    """Return the known causes that a message shows, the most likely first."""
    return diagnose(io.BytesIO(text.encode()))


def _what_works(checker: Checker, finding: Finding) -> str | None:
    """Return a sentence that names a stack which would work, or None if there is none or the log tells too little."""
    facts = finding.facts
    spec = _parse_fact(facts, "framework", parse_framework)
    if finding.cause not in _SOLVABLE_CAUSES or spec is None:
        return None
    gpu = _parse_fact(facts, "gpu", find_gpu) or _parse_fact(facts, "capability", find_gpu)
    driver = _driver_version(checker.catalog, facts)
    release = _parse_fact(facts, "framework_version", lambda text: parse_framework(f"{spec}=={text.partition('+')[0]}"))

    # Three causes can't be judged without one certain fact. For the others, any of these will do.
    deciding_facts = {"gpu-arch": gpu, "driver-too-old": driver, "numpy-abi": release}
    if not deciding_facts.get(finding.cause, release or gpu or driver):
        return None

    python = _parse_fact(facts, "python", lambda text: parse_version("python", text)[:2]) or AUTO
    packages = ("numpy>=2",) if finding.cause == "numpy-abi" else ()
    query = Query(Request(spec), gpu, driver, packages)
    # Keep as much of the user's set-up as can be kept.
    attempts: list[tuple[FrameworkSpec | None, Ver]] = [(release, python), (spec, python), (spec, AUTO)]
    for framework, python_version in attempts:
        if framework is None:
            continue
        if cell := checker.passes(replace(query, request=Request(framework, python=python_version))):
            return _describe_working_stack(cell, query)
    return None


def _parse_fact(facts: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T | None:
    """Return a fact as `parse` reads it, or None if the log lacks it or it can't be parsed."""
    with contextlib.suppress(KeyError, ValueError, InputError):
        return parse(facts[name])
    return None


def _driver_version(catalog: Catalog, facts: Mapping[str, str]) -> Ver | None:
    """Return the version of the driver that a log names.

    Frameworks name a driver by the newest CUDA that it came with, which tells only the driver's branch.
    """
    if driver := _parse_fact(facts, "driver", lambda text: parse_version("driver", text)):
        return driver
    cuda = _parse_fact(facts, "driver_cuda", lambda text: parse_version("cuda", text))
    if not cuda:
        return None
    bundled_driver = catalog.cuda((*cuda, 0)[:2]).driver
    return bundled_driver[:1] if bundled_driver else None


def _describe_working_stack(cell: Cell, query: Query) -> str:
    """Return the sentence which says that a cell works with the query's GPU, driver and packages."""
    versions = [f"CUDA {cell.cuda}"]
    if cell.cudnn:
        versions.append(f"cuDNN {cell.cudnn}")
    versions.append(f"Python {cell.python}")

    conditions = []
    if query.gpu:
        conditions.append(query.gpu.name)
    if query.driver:
        conditions.append(f"driver {dotted(query.driver)}")
    conditions += query.packages

    sentence = f"The solver finds that {cell.framework} {cell.version} with {', '.join(versions)} works"
    return f"{sentence} with {' and '.join(conditions)}." if conditions else f"{sentence}."
