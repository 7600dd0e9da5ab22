"""Cells as results files and certificates hold them, for the commands that have no matrix to go by."""

from __future__ import annotations

import fnmatch
import functools
import json
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from packaging.version import Version
from pydantic import AfterValidator, Field, StringConstraints, ValidationError, computed_field

from envbuild.catalog.gpus import find_gpu
from envbuild.errors import EnvbuildError, InputError
from envbuild.evidence import Record, Run, Status, cell_status
from envbuild.solver.model import Cell
from envbuild.versions import Ver, ver

FORMAT = 1
Level = Literal["certified", "verified"]
LEVELS: tuple[Level, ...] = ("certified", "verified")
Dotted = Annotated[str, StringConstraints(pattern=r"^[0-9]+(\.[0-9]+)*$")]
Order = tuple[Version, Ver, Ver, Ver]


def selects(only: Sequence[str], cell_id: str, framework: str) -> bool:
    """--only: globs, also separated by commas, on a cell's id or its framework."""
    return not only or any(map(_globs(tuple(only)).match, (cell_id, framework)))


def require_matches(only: Sequence[str], cells: Sequence[Cell | Row]) -> None:
    """Raise unless each glob of --only matches one of these cells, so that a mistyped one is not passed over."""
    for glob in (glob.strip() for text in only for glob in text.split(",")):
        if glob and not any(selects([glob], cell.id, cell.framework) for cell in cells):
            example = f"a cell's id looks like {cells[0].id}" if cells else "there are no cells"
            raise EnvbuildError(f"no cell matches {glob}", example, "a glob, in quotes: --only '*-py3.12'")


@functools.cache
def _globs(only: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(glob.strip().lower()) for text in only for glob in text.split(",")))


def reaches(status: Status, level: Level) -> bool:
    return status in ("certified", level)


def order_of(version: str | None, *axes: str | None) -> Order:
    """Newer is greater: by the framework's release, then CUDA, cuDNN and Python."""
    cuda, cudnn, python = (ver(text or "0") for text in axes)
    return Version(version or "0"), cuda, cudnn, python


def extras_of(cell_id: str) -> str:
    """The part of an id that names the extra axes and a second framework."""
    return found[1] if (found := re.search(r"-py[0-9.]+(-.*)", cell_id)) else ""


def extras_order(cell_id: str) -> tuple[bool, list[str], list[int]]:
    """Among cells that agree on the rest, one with no extras is greatest, and then newer is greater."""
    extras = extras_of(cell_id)
    return not extras, re.findall("[a-z]+", extras), list(map(int, re.findall("[0-9]+", extras)))


class StoredReason(Record):
    rule: str
    axis: str
    message: str
    source: str = ""


class StoredTarget(Record):
    name: str
    served: bool = True
    reasons: tuple[StoredReason, ...] = ()
    gpu: str | None = None  # the catalog's name, unless the target gave only a capability
    capability: Dotted | None = None
    driver: Dotted | None = None
    gpus: int | None = None

    @property
    def label(self) -> str:
        """Two targets may differ in nothing but their count."""
        return self.name + f", {self.gpus} GPUs" * ((self.gpus or 1) > 1)

    def is_covered_by(self, run: Run) -> bool:
        """The same model, as many GPUs, and no newer a driver branch: what passes on one passes on the next."""
        return (
            run.gpu_count >= (self.gpus or 1)
            and self.capability in (None, run.capability)
            and (self.gpu is None or is_model(run, self.gpu))
            and (not self.driver or bool(run.driver and _branch(run.driver) <= _branch(self.driver)))
        )


def is_model(run: Run, name: str) -> bool:
    """A model that the catalog lacks is known by its words."""
    try:
        return find_gpu(run.gpu or "").name == name
    except InputError:
        return set(re.findall(r"\w+", name.lower())) <= set(re.findall(r"\w+", (run.gpu or "").lower()))


def _branch(driver: str) -> str:
    return driver.partition(".")[0].zfill(6)


class StoredFile(Record):
    filename: str
    name: str
    version: str
    index: str
    size: int
    sha256: str


class StoredSource(Record):
    name: str
    sha256: str | None = None
    commit: str | None = None


class Contents(Record):
    """What the lock put into an image."""

    base: str
    files: tuple[StoredFile, ...]
    sources: tuple[StoredSource, ...] = ()  # of its build steps


class Row(Record):
    """A stored status is ignored and derived again."""

    id: Annotated[str, StringConstraints(pattern=r"^\w[\w.-]{0,100}$")]
    framework: Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9]*$")]
    version: Annotated[str, AfterValidator(lambda text: str(Version(text)))] | None = None
    cuda: Dotted | None = None
    cudnn: Dotted | None = None
    python: Dotted | None = None
    axes: dict[str, str | None] = Field(default_factory=dict)
    reasons: tuple[StoredReason, ...] = ()
    warnings: tuple[StoredReason, ...] = ()
    ignored_rules: tuple[StoredReason, ...] = ()
    targets: tuple[StoredTarget, ...] = ()
    architectures: tuple[Dotted, ...] = ()  # the compute capabilities that the solver allows it
    image: str | None = None
    staged: str | None = None
    lock: Contents | None = None
    runs: tuple[Run, ...] = ()
    outdated_runs: tuple[Run, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Status:
        return "rejected" if self.reasons and not self.runs else cell_status(self.runs)

    @property
    def config_digest(self) -> str | None:
        """Merged results may hold runs of several images. This is the latest of those that gave the status."""
        runs = [run for run in self.runs if run.config_digest]
        return (
            max(runs, key=lambda run: (run.status == self.status, run.finished or "")).config_digest if runs else None
        )

    @property
    def images(self) -> int:
        return len({run.config_digest for run in self.runs if run.config_digest})

    @property
    def order(self) -> Order:
        return order_of(self.version, self.cuda, self.cudnn, self.python)

    @property
    def finished(self) -> str:
        return max((run.finished or "" for run in self.runs), default="")

    def passes(self, level: Level, target: StoredTarget | None = None) -> list[Run]:
        """A verified run speaks for every target, since it holds the binaries against each."""
        runs = [run for run in self.runs if reaches(run.status, level)]
        return [run for run in runs if level == "verified" or target is None or target.is_covered_by(run)]

    def untested(self, level: Level) -> list[str]:
        """The targets that it serves and has not passed on."""
        return [target.name for target in self.targets if target.served and not self.passes(level, target)]


def read_rows(
    path: Path, hint: str = "name a file that `envbuild matrix --build` wrote", section: str = "cells"
) -> list[Row]:
    """Read the cells of a results file, or those of one of its optional sections."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            why = f"this envbuild reads format {FORMAT}"
            raise InputError(f"{path} has format {document['format']}", why, "upgrade envbuild")
        rows = document["cells"] if section == "cells" else document.get(section, ())
        return list(map(Row.model_validate, rows))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path} is damaged", f"{'.'.join(map(str, first['loc']))}: {first['msg']}", hint) from None
    except OSError as error:
        raise InputError(f"can't read {path}", error.strerror or str(error), hint) from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a results file", f"{type(error).__name__}: {error}", hint) from None


def merge(rows: Iterable[Row], key: Callable[[Row], Hashable] = lambda row: row.id) -> list[Row]:
    """Runs add up, and so do targets and ignored rules. The rest comes from the row that ran last."""
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(map(_merged, groups.values()))


def _merged(rows: Sequence[Row]) -> Row:
    rows = sorted(rows, key=lambda row: (bool(row.runs), row.finished, bool(row.reasons)))
    targets = {it.model_dump_json(): it for row in rows for it in row.targets}
    return rows[-1].model_copy(
        update={
            "runs": tuple({run.model_dump_json(): run for row in rows for run in row.runs}.values()),
            "outdated_runs": tuple({run.model_dump_json(): run for row in rows for run in row.outdated_runs}.values()),
            "targets": tuple(targets.values()),
            "ignored_rules": tuple(dict.fromkeys(reason for row in rows for reason in row.ignored_rules)),
            "staged": next((row.staged for row in reversed(rows) if row.staged), None),
        }
    )
