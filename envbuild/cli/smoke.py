"""`envbuild smoke`: run the suite in any image, or in this machine's Python."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envbuild.cli import options as shared
from envbuild.cli.options import DeviceChoice, flag, text
from envbuild.cli.output import emit, say
from envbuild.errors import InputError

if TYPE_CHECKING:
    from envbuild.suite.adhoc import Finished


def smoke(
    image: Annotated[str | None, typer.Argument(help="Any image; it is pulled if the engine lacks it.")] = None,
    here: Annotated[bool, flag("--here", "Test the Python on PATH, with no container.")] = False,
    framework: Annotated[str | None, text("--framework", "NAME", "Default: every one that is found.")] = None,
    python: Annotated[str | None, text("--python", "PATH", "The Python to test. Default: it is looked for.")] = None,
    device: shared.DeviceOption = DeviceChoice.auto,
    gpus: shared.Gpus = None,
    gpu: Annotated[list[str] | None, text("--gpu", "GPU", "A GPU that the binaries must serve. Repeatable.")] = None,
    cuda: Annotated[str | None, text("--cuda", "VERSION", "Fail unless this CUDA is loaded.")] = None,
    cudnn: Annotated[str | None, text("--cudnn", "VERSION", "Fail unless this cuDNN is loaded.")] = None,
    memory: Annotated[str | None, text("--memory", "SIZE", "The container's limit, such as 8g.")] = None,
    timeout: Annotated[int | None, typer.Option(min=1, metavar="SECONDS", help="For each check. Default: 300.")] = None,
    user: Annotated[str | None, text("--user", "UID[:GID]", "Default: a uid that the image has no name for.")] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", metavar="FILE", help="Use this matrix file's [smoke] and recipes.")
    ] = None,
    log: Annotated[Path | None, text("--log", "FILE", "Default: in envbuild's cache.")] = None,
    json: shared.Json = False,
) -> None:
    """Run the smoke suite in any image, or with --here in this Python."""
    from envbuild.catalog.gpus import find_gpu
    from envbuild.cli.runs import exit_code
    from envbuild.config.values import parse_size
    from envbuild.progress import Progress
    from envbuild.solver.spec import parse_framework
    from envbuild.suite import adhoc
    from envbuild.suite.settings import SuiteSettings
    from envbuild.versions import dotted, parse_version
    from envbuild.workspace import Workspace

    if bool(image) == here:
        raise InputError("name an image or pass --here" + (", not both" if here else ""))
    if here and (memory or user):
        raise InputError(f"--{'memory' if memory else 'user'} needs a container, and --here starts none")
    workspace, reader = Workspace(file) if file else None, shared.Reader()
    settings = workspace.project.suite if workspace else SuiteSettings()
    recipes = workspace.project.catalog.recipes if workspace and image else ()
    spec = reader.read("framework", framework, lambda it: parse_framework(it, recipes))
    models = [reader.read("gpu", name, find_gpu) for name in gpu or ()]
    expect = {
        axis: dotted(version[:parts])
        for axis, typed, parts in (("cuda", cuda, 2), ("cudnn", cudnn, 3))
        if (version := reader.read(axis, typed, functools.partial(parse_version, axis)))
    }
    if spec and spec.exact:
        expect["framework"] = str(spec.exact)
    elif spec and spec.versions:
        raise InputError(f"--framework {framework} is a range", hint="give a name, or one release: torch==2.8.0")
    size = reader.read("memory", memory, parse_size)
    reader.finish()
    settings = replace(settings, memory=size or settings.memory, timeout=timeout or settings.timeout)
    targets = tuple(map(dotted, sorted({model.capability for model in models if model})))
    name, cells = spec.framework.name if spec else None, {it.id: it for it in workspace.allowed} if workspace else {}
    wish = adhoc.Wish(name, python, device.value, gpus, expect, targets, settings, log, cells)
    with Progress() as progress:
        finished = adhoc.smoke_image(image, user, wish, progress) if image else adhoc.smoke_here(wish, progress)
    if json:
        emit({**finished.run.model_dump(mode="json"), "image": image, "python": finished.python})
    else:
        _show(image or finished.python, finished)
    raise typer.Exit(exit_code([finished.run.status]))


def _show(name: str, finished: Finished) -> None:
    from envbuild.cli.runs import show_cause, why_uncertified
    from envbuild.report import where

    run = finished.run
    size = max((len(check.name) for check in run.checks), default=0) + 2
    for check in run.checks:
        colour = "red" if check.blocks else "green" if check.status == "pass" else "dim"
        word = check.status.upper() if check.blocks else check.status
        say(check.detail, f"{word}  {check.name.ljust(size)}", colour)
    print()
    say(f"{name} ({where(run)})" + (f": {run.error}" if run.error else ""), f"{run.status}: ", "bold")
    if run.status in ("failed", "error"):
        show_cause(run)
        return
    for name, note in run.stand_ins.items():
        say(f"Stand-in for {name}: {note}.")
    if run.status == "verified":
        why = why_uncertified(finished.device, finished.dataset, [])
        say(f"Not certified: {why or 'only an image can be'}.")
