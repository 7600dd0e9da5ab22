"""`envbuild check`: judge one combination."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envbuild.cli import options as shared
from envbuild.cli.options import flag, text
from envbuild.cli.output import emit, say
from envbuild.errors import NEGATIVE, InputError

if TYPE_CHECKING:
    from envbuild.catalog.gpus import Gpu
    from envbuild.catalog.recipe import Axis
    from envbuild.solver.fixes import Fix, Query
    from envbuild.solver.model import Cell, Reason, Target
    from envbuild.verdict import Verdict

_SUPPORT = {
    "vendor": "what the framework pins or documents",
    "compatible": "allowed by NVIDIA's rules, although the framework pins otherwise",
    "unknown": "the catalog can't tell; only a build can",
}


def check(
    framework: Annotated[
        str | None, text("--framework", "SPEC", "Such as torch==2.8.0 or 'torch + jax'. Default: what --gpu can run.")
    ] = None,
    cuda: Annotated[str, text("--cuda", "VERSION", "Such as 12.8, cu128 or 12.")] = "auto",
    cudnn: Annotated[str, text("--cudnn", "VERSION", "Such as 9.10.")] = "auto",
    python: Annotated[str, text("--python", "VERSION", "Such as 3.12 or py312.")] = "auto",
    axis: Annotated[list[str] | None, text("--axis", "NAME=VALUE", "An extra axis. Repeatable.")] = None,
    gpu: shared.GpuName = None,
    driver: shared.Driver = None,
    packages: Annotated[list[str] | None, text("--with", "REQ", "Another package. Repeatable; uses the index.")] = None,
    base: Annotated[str | None, text("--base", "IMAGE", "The system, for its glibc: ubuntu:20.04.")] = None,
    forward_compatibility: Annotated[bool, flag("--forward-compatibility", "The host has cuda-compat.")] = False,
    pypi_only: Annotated[bool, flag("--pypi-only", "Consider only PyPI's builds.")] = False,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", metavar="FILE", help="Use this matrix file's recipes, rules and facts."),
    ] = None,
    ignore_rule: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Judge one combination, say why, and say what would work. Axes left out are chosen."""
    from envbuild.catalog import Catalog
    from envbuild.solver.fixes import Checker, Query
    from envbuild.solver.image import DEFAULT_BASE
    from envbuild.solver.model import Request, Target
    from envbuild.solver.search import Context
    from envbuild.solver.spec import FrameworkSpec, check_requirement, parse_frameworks
    from envbuild.verdict import Referee
    from envbuild.versions import parse_version

    if framework is None and not (gpu or driver):
        raise InputError("name a --framework", hint="or name a machine with --gpu, to see what it can run")
    own_gpus: Sequence[Gpu] = ()
    if file:
        from envbuild.config.project import load_project

        project = load_project(file, ignore_rule or ())
        catalog, context, own_gpus = project.catalog, project.context, project.gpus
    else:
        catalog, context = Catalog(), Context(ignored=frozenset(ignore_rule or ()))
    reader = shared.Reader()
    spec = reader.read("framework", framework, lambda it: parse_frameworks(it, catalog.recipes))
    typed = {"cuda": cuda, "cudnn": cudnn, "python": python}
    versions = [reader.read(name, it, functools.partial(parse_version, name)) or () for name, it in typed.items()]
    extra: dict[str, str] = {}
    for name, value in filter(None, (reader.read("axis", it, lambda it: _axis(it, context.axes)) for it in axis or ())):
        if extra.setdefault(name, value) != value:
            raise InputError(f"--axis gives {name} two values", "a combination has one", "check each in turn")
    target = read_target(reader, gpu, driver, own_gpus) or Target()
    for package in packages or ():
        reader.read("with", package, check_requirement)
    reader.finish()

    def query_for(spec: FrameworkSpec) -> Query:
        request = Request(spec, versions[0], versions[1], versions[2], tuple(sorted(extra.items())))
        return Query(
            request, target.gpu, target.driver, tuple(packages or ()), base or DEFAULT_BASE, forward_compatibility
        )

    referee = Referee(Checker(catalog, replace(context, pypi_only=pypi_only or context.pypi_only)), Path.cwd())
    if spec is None:
        from envbuild.cli.machine import show_machine

        verdicts = [referee.verdict(query_for(FrameworkSpec(it))) for it in catalog.frameworks.values()]
        raise typer.Exit(
            show_machine(catalog, replace(target, forward_compatibility=forward_compatibility), verdicts, json)
        )
    verdict = referee.verdict(query := query_for(spec))
    if json:
        emit(verdict.json())
    else:
        _show(verdict, query)
    raise typer.Exit(NEGATIVE if verdict.word == "rejected" else 0)


def _axis(typed: str, axes: Mapping[str, Axis]) -> tuple[str, str]:
    from envbuild.catalog.recipe import find_axis

    name, _, value = (part.strip() for part in typed.partition("="))
    find_axis(name, axes).check(value)
    return name, value


def read_target(reader: shared.Reader, gpu: str | None, driver: str | None, own: Sequence[Gpu] = ()) -> Target | None:
    from envbuild.catalog.gpus import find_gpu
    from envbuild.solver.model import Target
    from envbuild.versions import parse_version

    version = reader.read("driver", driver, functools.partial(parse_version, "driver"))
    if gpu and gpu.strip().lower() == "auto":
        from envbuild.host import this_machine

        here = this_machine()
        return Target(here.gpu, version or here.driver)
    model = reader.read("gpu", gpu, lambda name: find_gpu(name, own))
    return Target(model, version) if model or version else None


def stack_words(cell: Cell) -> str:
    parts = [f"{cell.framework} {cell.version}" if cell.version else str(cell.request.spec)]
    named = (("CUDA", cell.cuda), ("cuDNN", cell.cudnn), ("Python", cell.python), *cell.axes.items())
    return ", ".join([*parts, *(f"{title} {value}" for title, value in named if value)])


def _show(verdict: Verdict, query: Query) -> None:
    from envbuild.solver.model import Target

    cell, machine = verdict.cell, str(Target(query.gpu, query.driver))
    colour = {"ok": "green", "rejected": "red", "unknown": "yellow"}[verdict.word]
    say(stack_words(cell) + (f" on {machine}" if machine else ""), f"{verdict.word}: ", colour)
    if cell.support:
        say(f"{cell.support} ({_SUPPORT[cell.support]})", "  support: ")
    if verdict.driver and not query.driver:
        say(f"{verdict.driver} or later; --driver takes yours into account", "  driver: ")
    for reason in cell.reasons:
        _show_reason(reason, "  why: ")
    for reason in cell.warnings:
        _show_reason(reason, "  warning: ")
    if verdict.fixes:
        print("\nWhat would work:")
    for fix in verdict.fixes:
        say(f"{fix.message} ({_flags(fix)})", "  - ")
        say(stack_words(fix.cell), "    gives ")
    if verdict.install:
        print(f"\nTo install it with no image, in Python {cell.python}:")
        for command in verdict.install.commands:
            print(f"  {command}")
        for note in verdict.install.notes:
            say(note)


def _show_reason(reason: Reason, label: str) -> None:
    say(reason.message, label)
    say(f"rule {reason.rule}; source: {reason.source}", " " * len(label))


def _flags(fix: Fix) -> str:
    words = []
    for option, value in fix.change.items():
        values = value if isinstance(value, list) else [value]
        words += [f"--{option} {shlex.quote(it)}" for it in values] or [f"no --{option}"]
    return " ".join(words)
