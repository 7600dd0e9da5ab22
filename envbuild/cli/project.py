"""The commands that write a project's files: init, schema, lock, render and export."""

from __future__ import annotations

import enum
import json as jsonlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envbuild.cli import options as shared
from envbuild.cli.options import flag, text
from envbuild.cli.output import emit, plural, say
from envbuild.errors import EnvbuildError, InputError, first_few
from envbuild.progress import Progress

if TYPE_CHECKING:
    from envbuild.workspace import Workspace

Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FOLDER", help="Default: under .envbuild/.")]


class ExportFormat(str, enum.Enum):
    dockerfile = "dockerfile"
    apptainer = "apptainer"
    devcontainer = "devcontainer"
    compose = "compose"
    pylock = "pylock"


def init(
    file: shared.File = shared.MATRIX,
    framework: Annotated[list[str] | None, text("--framework", "SPEC", "Repeatable. Default: torch and jax.")] = None,
    gpu: Annotated[list[str] | None, text("--gpu", "GPU", 'A model, an instance type or "auto". Repeatable.')] = None,
    driver: shared.Driver = None,
    force: Annotated[bool, flag("--force", "Write over an existing file.")] = False,
    json: shared.Json = False,
) -> None:
    """Write a commented matrix.toml that fits this host, or --gpu."""
    from envbuild import host
    from envbuild.cli.check import read_target
    from envbuild.config.project import name_for
    from envbuild.config.template import first_matrix
    from envbuild.files import write_text
    from envbuild.solver.spec import parse_framework

    if file.exists() and not force:
        raise InputError(f"{file} exists already", hint="name another with -f, or pass --force")
    reader = shared.Reader()
    specs = [reader.read("framework", it, parse_framework) for it in framework or ("torch", "jax")]
    named_gpus: Sequence[str | None] = gpu or [None]
    found = [read_target(reader, name, driver) for name in named_gpus]
    reader.finish()
    if not gpu and driver is None:
        found = [host_gpu.target() for host_gpu in host.host_gpus()[0]]
    targets = list({str(target): target for target in found if target}.values())
    name = name_for(file.absolute().parent)
    write_text(file, first_matrix(name, [spec for spec in specs if spec], targets, insist=bool(framework)))
    if json:
        emit({"files": [str(file)]})
    else:
        named = "" if file == shared.MATRIX else f" -f {file}"
        fits = (
            f"for {' and '.join(map(str, targets))}" if targets else "with no target, as this host shows no NVIDIA GPU"
        )
        say(f"Wrote {file} {fits}. `envbuild matrix{named}` shows its cells.")


def schema(recipe: Annotated[bool, flag("--recipe", "That of a recipe instead.")] = False) -> None:
    """Print the JSON Schema of matrix.toml, for editors."""
    from envbuild.config import recipe as recipes
    from envbuild.config import schema as matrices

    print(jsonlib.dumps((recipes if recipe else matrices).json_schema(), indent=1))


def lock(
    names: Annotated[list[str] | None, typer.Argument(help='With --update: packages, "python" or "base".')] = None,
    file: shared.File = shared.MATRIX,
    only: shared.Only = None,
    update: Annotated[bool, flag("--update", "Move to the newest releases: all, or those named.")] = False,
    locked: shared.Locked = False,
    ignore_rule: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Write envbuild.lock: every file of every allowed cell, by sha256."""
    from envbuild.lock.state import changes
    from envbuild.workspace import Workspace

    if update and locked:
        raise InputError("--update and --locked contradict each other")
    if names and not update:
        raise InputError(f"what should happen to {names[0]}?", hint=f"envbuild lock --update {' '.join(names)}")
    workspace = Workspace(file, only or (), ignore_rule or (), afresh=update and not names)
    before = workspace.saved
    changed = _lock(workspace, locked, names or ())
    path, moved = workspace.project.lock_path, changes(before, workspace.saved)
    refused = [it for it in workspace.selected if it.reasons and it.id in workspace.lock.cells]
    if json:
        rejected = [{"id": cell.id, "reasons": [it.json() for it in cell.reasons]} for cell in refused]
        cells = [cell.id for cell in workspace.allowed]
        emit({"lock": str(path), "changed": changed, "changes": moved, "cells": cells, "rejected": rejected})
    else:
        for line in moved:
            say(line, "  ")
        for cell in refused:
            say(f"{cell.id}: {cell.reasons[0].message}", "rejected ")
        count = f"{plural(len(workspace.allowed), 'cell')} locked" if workspace.allowed else "every cell is rejected"
        say(f"{'Wrote' if changed else 'No change to'} {path}: {count}.")
    raise typer.Exit(0 if workspace.allowed else 1)


def _lock(workspace: Workspace, frozen: bool, names: Sequence[str] = ()) -> bool:
    with Progress() as progress:
        return workspace.update_lock(progress, frozen, names, whole=True)


def _ready(file: Path, only: list[str] | None, ignored: list[str] | None, frozen: bool) -> Workspace:
    from envbuild.workspace import Workspace

    workspace = Workspace(file, only or (), ignored or ())
    _lock(workspace, frozen)
    if not workspace.allowed:
        why = first_few([f"{cell.id}: {cell.reasons[0].message}" for cell in workspace.selected], 3)
        raise EnvbuildError("there is nothing to write, as every cell is rejected", why)
    return workspace


def _list_files(paths: Sequence[Path], json: bool) -> None:
    if json:
        emit({"files": list(map(str, paths))})
    else:
        print(*paths, sep="\n")


def render(
    file: shared.File = shared.MATRIX,
    only: shared.Only = None,
    output: Output = None,
    locked: shared.Locked = False,
    ignore_rule: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Write the Dockerfiles that envbuild builds below and above the package layers."""
    from envbuild.images.export import write_rendered

    workspace = _ready(file, only, ignore_rule, locked)
    folder = output or workspace.project.state / "dockerfiles"
    _list_files(write_rendered(workspace.allowed, workspace.lock, folder), json)


def export(
    format: Annotated[ExportFormat, typer.Option(help="What to write.")] = ExportFormat.dockerfile,
    repository: Annotated[str | None, text("--repository", "REPO", "Name the images published here.")] = None,
    level: shared.LevelOption = shared.LevelChoice.certified,
    file: shared.File = shared.MATRIX,
    only: shared.Only = None,
    output: Output = None,
    locked: shared.Locked = False,
    ignore_rule: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Write a folder for each cell, for plain `docker build`, Apptainer, a dev container, Compose or pip."""
    from envbuild.images import export as job
    from envbuild.images.launchers import LAUNCHERS
    from envbuild.net.fetch import Fetcher
    from envbuild.net.uv import Uv
    from envbuild.release.repository import Repository

    if repository and format.value not in LAUNCHERS:
        raise InputError(f"--repository has no effect on a {format.value}, which names no image")
    if level != shared.LevelChoice.certified and not repository:
        raise InputError("--level has no effect without --repository")
    repository = repository and Repository(repository).name
    workspace = _ready(file, only, ignore_rule, locked)
    folder = output or workspace.project.state / "export"
    cells, store = workspace.allowed, workspace.store
    with Progress() as progress:
        if format == ExportFormat.dockerfile:
            paths = job.write_standalone(cells, workspace.lock, folder, progress)
        elif format == ExportFormat.pylock:
            fetcher = Fetcher(store, Uv(store.http, workspace.project.folder), progress)
            paths = job.write_pylocks(cells, workspace.lock, folder, fetcher)
        else:
            paths = job.write_launchers(
                format.value, cells, folder, workspace.project.image_name, repository, level.value
            )
    _list_files(paths, json)
