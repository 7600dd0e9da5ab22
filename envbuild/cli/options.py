"""Options that several commands share, and reading what people type into them."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from envbuild.errors import InputError

if TYPE_CHECKING:
    from envbuild.net.registry import Reference
    from envbuild.pipeline import Options
    from envbuild.records import Row
    from envbuild.shards import Shard

T = TypeVar("T")
MATRIX = Path("matrix.toml")
RESULTS = Path(".envbuild/results.json")


class DeviceChoice(str, enum.Enum):
    auto = "auto"
    gpu = "gpu"
    cpu = "cpu"


class LevelChoice(str, enum.Enum):
    certified = "certified"
    verified = "verified"


class RunnerChoice(str, enum.Enum):
    docker = "docker"
    kubernetes = "kubernetes"


def text(name: str, metavar: str, help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(name, metavar=metavar, help=help, show_default=False)
    return option


def flag(name: str, help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(name, help=help)
    return option


File = Annotated[Path, typer.Option("--file", "-f", metavar="FILE", help="The matrix file.")]
Json = Annotated[bool, flag("--json", "Print one JSON document.")]
Only = Annotated[list[str] | None, text("--only", "GLOB", "Only the cells whose id or framework matches. Repeatable.")]
Ignore = Annotated[list[str] | None, text("--ignore-rule", "NAME", "Allow what this rule would reject. Repeatable.")]
Locked = Annotated[bool, flag("--locked", "Fail instead of changing the lock.")]
Rerun = Annotated[bool, flag("--rerun", "Run the suite again even where nothing has changed.")]
Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, metavar="N", help="Builds, tests and pushes at once. Default: cores, up to 4."),
]
SigningKey = Annotated[str | None, text("--key", "KEY", "Sign each certificate with this private cosign key.")]
DeviceOption = Annotated[DeviceChoice, typer.Option(help="auto uses a GPU where there is one.")]
Gpus = Annotated[str | None, text("--gpus", "IDS", "Indexes such as 0,1, or UUIDs. Default: all.")]
GpuName = Annotated[
    str | None,
    text("--gpu", "GPU", 'A model, "sm_80", an instance type such as p4d.24xlarge, or "auto" for this host.'),
]
Driver = Annotated[str | None, text("--driver", "VERSION", "Such as 550.127.05, or a branch such as 550.")]
LevelOption = Annotated[LevelChoice, typer.Option(help="verified takes passes without a GPU.")]
Repo = Annotated[str, typer.Argument(metavar="REPO", help="Such as registry.example/team/images.")]
Ref = Annotated[str, typer.Argument(metavar="REF", help="REPO:TAG or REPO@DIGEST.")]
Results = Annotated[list[Path] | None, text("--results", "FILE...", "Results files, which add up.")]
MoreResults = Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="More results files.")]
Partial = Annotated[bool, flag("--partial", "Go on although a shard is missing.")]
ShardOption = Annotated[str | None, text("--shard", "I/N", "Take only part I of N, counting from 1.")]
Runner = Annotated[RunnerChoice, typer.Option(help="Where the suite runs. kubernetes needs a staging repository.")]
Stage = Annotated[str | None, text("--stage", "REPO", "Also push the images here, for other hosts to test.")]
Namespace = Annotated[
    str | None, text("--namespace", "NAME", "For Kubernetes. Default: the matrix's, or the context's.")
]
InFlight = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The most Kubernetes Jobs at once. Default: 10.")
]


def read_shard(typed: str | None) -> Shard | None:
    from envbuild.shards import parse_shard

    reader = Reader()
    shard = reader.read("shard", typed, parse_shard)
    reader.finish()
    return shard


def with_runner(options: Options, runner: RunnerChoice, namespace: str | None, in_flight: int | None) -> Options:
    if runner == RunnerChoice.docker:
        if namespace or in_flight:
            raise InputError(f"--{'namespace' if namespace else 'in-flight'} has no effect without --runner kubernetes")
        return options
    if not (options.stage or options.source):
        raise InputError("Kubernetes pulls its images from a registry", hint="name a repository with --stage REPO")
    if options.gpus or not options.smoke:
        raise InputError(f"--runner kubernetes and --{'gpus' if options.gpus else 'no-smoke'} contradict each other")
    if namespace and not re.fullmatch("[a-z0-9-]{1,63}", namespace):
        raise InputError(f"--namespace: {namespace!r} is not a name that Kubernetes allows")
    return replace(options, on_cluster=True, namespace=namespace, in_flight=in_flight)


def results_files(named: list[Path] | None, more: list[Path] | None) -> list[Path]:
    return [*(named or ()), *(more or ())] or [RESULTS]


def read_results(named: list[Path] | None, more: list[Path] | None) -> list[Row]:
    from envbuild.records import read_rows

    return [row for path in results_files(named, more) for row in read_rows(path)]


def read_image(typed: str) -> Reference:
    from envbuild.net.registry import Reference

    reference = Reference.parse(typed)
    if not (reference.tag or reference.digest):
        raise InputError(f"{typed} names no image", hint=f"add a tag; `envbuild pull {typed} --list` shows them")
    return reference


class Reader:
    """Parses several options, and reports all their mistakes together."""

    def __init__(self) -> None:
        self._mistakes: list[InputError] = []

    def read(self, option: str, typed: str | None, parse: Callable[[str], T]) -> T | None:
        try:
            return None if typed is None else parse(typed)
        except ValueError as error:
            self._mistakes.append(InputError(f"--{option}: {error}"))
        except InputError as error:
            self._mistakes.append(InputError(f"--{option}: {error.what}", error.why, error.hint))
        return None

    def finish(self) -> None:
        if len(self._mistakes) > 1:
            lines = ["; ".join(filter(None, [it.what, it.why, it.hint])) for it in self._mistakes]
            raise InputError(f"{len(lines)} options are wrong", "\n".join(lines))
        if self._mistakes:
            raise self._mistakes[0]
