"""Adds to a finding what the solver says would work, going by the versions in the log."""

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
# The causes that other versions can mend.
_SOLVABLE = {
    "gpu-arch", "driver-too-old", "cudnn-missing", "cudnn-too-old", "cuda-library-missing", "cpu-only-build",
    "numpy-abi",
}  # fmt: skip


def diagnose(log: IO[bytes]) -> list[Diagnosis]:
    findings = scan(cast(BinaryIO, log))
    checker = Checker(Catalog()) if any(finding.cause in _SOLVABLE for finding in findings) else None
    return [
        Diagnosis(
            cause=finding.cause,
            line=finding.line,
            explanation=finding.explanation,
            fix=" ".join(filter(None, [finding.fix, _what_works(checker, finding) if checker else None])),
        )
        for finding in findings
    ]


def diagnose_text(text: str) -> list[Diagnosis]:
    return diagnose(io.BytesIO(text.encode()))


def _read(facts: Mapping[str, str], key: str, parse: Callable[[str], T]) -> T | None:
    with contextlib.suppress(KeyError, ValueError, InputError):
        return parse(facts[key])
    return None


def _driver(catalog: Catalog, facts: Mapping[str, str]) -> Ver | None:
    """Frameworks name a driver by the newest CUDA that it came with."""
    if driver := _read(facts, "driver", lambda text: parse_version("driver", text)):
        return driver
    cuda = _read(facts, "driver_cuda", lambda text: parse_version("cuda", text))
    released = catalog.cuda((*cuda, 0)[:2]).driver if cuda else None
    return released and released[:1]


def _what_works(checker: Checker, finding: Finding) -> str | None:
    facts = finding.facts
    spec = _read(facts, "framework", parse_framework)
    if finding.cause not in _SOLVABLE or spec is None:
        return None
    gpu = _read(facts, "gpu", find_gpu) or _read(facts, "capability", find_gpu)
    driver = _driver(checker.catalog, facts)
    release = _read(facts, "framework_version", lambda text: parse_framework(f"{spec}=={text.partition('+')[0]}"))
    needs = {"gpu-arch": gpu, "driver-too-old": driver, "numpy-abi": release}
    if not needs.get(finding.cause, release or gpu or driver):
        return None
    python = _read(facts, "python", lambda text: parse_version("python", text)[:2]) or AUTO
    query = Query(Request(spec), gpu, driver, ("numpy>=2",) if finding.cause == "numpy-abi" else ())
    # Keep as much of the user's set-up as can be kept.
    attempts: list[tuple[FrameworkSpec | None, Ver]] = [(release, python), (spec, python), (spec, AUTO)]
    for framework, version in attempts:
        if framework and (cell := checker.passes(replace(query, request=Request(framework, python=version)))):
            return _sentence(cell, query)
    return None


def _sentence(cell: Cell, query: Query) -> str:
    parts = [f"CUDA {cell.cuda}", cell.cudnn and f"cuDNN {cell.cudnn}", f"Python {cell.python}"]
    machine = [query.gpu and query.gpu.name, query.driver and f"driver {dotted(query.driver)}", *query.packages]
    given = " and ".join(it for it in machine if isinstance(it, str))
    stack = f"{cell.framework} {cell.version} with {', '.join(filter(None, parts))}"
    return f"The solver finds that {stack} works" + (f" with {given}." if given else ".")
