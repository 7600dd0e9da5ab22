"""Options that several commands share."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import typer


class DeviceChoice(str, enum.Enum):
    auto = "auto"
    gpu = "gpu"
    cpu = "cpu"


class LevelChoice(str, enum.Enum):
    certified = "certified"
    verified = "verified"


class RunnerChoice(str, enum.Enum):
    docker = "docker"
    apptainer = "apptainer"
    slurm = "slurm"
    kubernetes = "kubernetes"


def text(name: str, metavar: str, help: str) -> typer.models.OptionInfo:
    """Return an option that takes a value, and whose default is left out of --help."""
    option: typer.models.OptionInfo = typer.Option(name, metavar=metavar, help=help, show_default=False)
    return option


def flag(name: str, help: str) -> typer.models.OptionInfo:
    """Return an option that takes no value."""
    option: typer.models.OptionInfo = typer.Option(name, help=help)
    return option


File = Annotated[Path, typer.Option("--file", "-f", metavar="FILE", help="The matrix file.")]
From = Annotated[
    list[Path] | None, text("--from", "PATH", "A project's folder, or a file such as pyproject.toml[gpu]. Repeatable.")
]
AsOf = Annotated[str | None, text("--as-of", "DATE", "Use only releases that existed on this day: 2022-08-01.")]
PypiOnly = Annotated[bool, flag("--pypi-only", "Consider only PyPI's builds.")]
Json = Annotated[bool, flag("--json", "Print one JSON document.")]
Only = Annotated[list[str] | None, text("--only", "GLOB", "Only the cells whose id or framework matches. Repeatable.")]
Ignore = Annotated[list[str] | None, text("--ignore-rule", "NAME", "Allow what this rule would reject. Repeatable.")]
Locked = Annotated[bool, flag("--locked", "Fail instead of changing the lock.")]
Rerun = Annotated[bool, flag("--rerun", "Run the suite again even where nothing has changed.")]
Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, metavar="N", help="Builds, tests and pushes at once. Default: up to 4."),
]
SigningKey = Annotated[str | None, text("--key", "KEY", "Sign each certificate with this private cosign key.")]
DeviceOption = Annotated[DeviceChoice, typer.Option(help="auto uses a GPU where there is one.")]
Gpus = Annotated[str | None, text("--gpus", "IDS", "Indexes such as 0,1, or UUIDs. Default: all.")]
GpuName = Annotated[
    str | None,
    text("--gpu", "GPU", 'A model, "sm_80", an instance type such as p4d.24xlarge, or "auto" for this host.'),
]
PlatformName = Annotated[str | None, text("--platform", "NAME", "amd64 or arm64. Default: the GPU's, or this host's.")]
OnePlatform = Annotated[str | None, text("--platform", "NAME", "Of a tag for both platforms, only amd64 or arm64.")]
Driver = Annotated[str | None, text("--driver", "VERSION", "Such as 550.127.05, or a branch such as 550.")]
LevelOption = Annotated[LevelChoice, typer.Option(help="verified takes passes without a GPU.")]
Repo = Annotated[str, typer.Argument(metavar="REPO", help="Such as registry.example/team/images.")]
Ref = Annotated[str, typer.Argument(metavar="REF", help="REPO:TAG or REPO@DIGEST.")]
Results = Annotated[list[Path] | None, text("--results", "FILE...", "Results files, which add up.")]
MoreResults = Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="More results files.")]
Partial = Annotated[bool, flag("--partial", "Go on although a shard is missing.")]
ShardOption = Annotated[str | None, text("--shard", "I/N", "Take only part I of N, counting from 1.")]
Runner = Annotated[RunnerChoice, typer.Option(help="Where the suite runs. All but docker need a staging repository.")]
Stage = Annotated[str | None, text("--stage", "REPO", "Also push the images here, for other hosts to test.")]
Namespace = Annotated[
    str | None, text("--namespace", "NAME", "For Kubernetes. Default: the matrix's, or the context's.")
]
InFlight = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The most jobs at once on a cluster. Default: 10.")
]
