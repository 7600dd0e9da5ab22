"""Cells as results files and certificates hold them, for the commands that have no matrix to go by."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Annotated, Any, Literal

from packaging.version import Version
from pydantic import AfterValidator, Field, StringConstraints, computed_field

from envbuild.catalog.gpus import find_gpu
from envbuild.errors import EnvbuildError, InputError
from envbuild.results.run import Record, Run, Status, cell_status
from envbuild.solver.model import Cell, Reason, Support, Target
from envbuild.util.versions import Ver, ver

Level = Literal["certified", "verified"]
LEVELS: tuple[Level, ...] = ("certified", "verified")
Dotted = Annotated[str, StringConstraints(pattern=r"^[0-9]+(\.[0-9]+)*$")]
Order = tuple[Version, Ver, Ver, Ver]


def selects(only: Sequence[str], cell_id: str, framework: str) -> bool:
    """--only: globs, also separated by commas, on a cell's id or its framework."""
    return not only or any(map(_globs(tuple(only)).match, (cell_id, framework)))


def require_matches(only: Sequence[str], cells: Sequence[Cell | CellResult]) -> None:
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

    @classmethod
    def of(cls, target: Target, objections: Sequence[Reason] = ()) -> StoredTarget:
        """Describe a matrix's target, with the reasons why a cell doesn't serve it."""
        return cls(**target.json(tuple(objections)))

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


class CellResult(Record):
    """One cell with its evidence. This is the schema of a cell in results files and in certificates.

    A stored status is ignored, and derived again from the runs.
    """

    id: Annotated[str, StringConstraints(pattern=r"^\w[\w.-]{0,100}$")]
    framework: Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9]*$")]
    version: Annotated[str, AfterValidator(lambda text: str(Version(text)))] | None = None
    cuda: Dotted | None = None
    cudnn: Dotted | None = None
    python: Dotted | None = None
    axes: dict[str, str | None] = Field(default_factory=dict)
    support: Support | None = None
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

    @classmethod
    def planned(cls, cell: Cell, ignored_rules: Sequence[Reason] = ()) -> CellResult:
        """Describe a solved cell that has no evidence yet."""
        served = [_stored_target(target, ()) for target in cell.serves]
        unserved = [_stored_target(target, objections) for target, objections in cell.unserved]
        return cls.model_construct(  # a large matrix is spared the validation of what the solver made
            id=cell.id,
            framework=cell.framework,
            version=cell.version,
            cuda=cell.cuda,
            cudnn=cell.cudnn,
            python=cell.python,
            axes=cell.axes,
            support=cell.support,
            reasons=tuple(map(_stored_reason, cell.reasons)),
            warnings=tuple(map(_stored_reason, cell.warnings)),
            ignored_rules=tuple(map(_stored_reason, ignored_rules)),
            targets=(*served, *unserved),
        )

    def document(self) -> dict[str, Any]:
        """Return the cell as a results file and `matrix --json` have it."""
        has_image = self.image and self.lock
        document = self.model_dump(mode="json", exclude=set() if has_image else {"staged", "architectures", "lock"})
        for target, stored in zip(self.targets, document["targets"], strict=True):
            stored["certified"] = self.is_certified_on(target)
        return document

    def evidence_document(self) -> dict[str, Any]:
        """Return the cell as certificates, gates and merged reports have it, without the solver's support level."""
        return self.model_dump(mode="json", exclude={"support"})

    def is_certified_on(self, target: StoredTarget) -> bool:
        """Tell whether the cell is certified, by a run that speaks for this target."""
        return target.served and self.status == "certified" and bool(self.passes("certified", target))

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


@functools.lru_cache(4096)
def _stored_reason(reason: Reason) -> StoredReason:
    return StoredReason(**reason.json())


_stored_target = functools.lru_cache(4096)(StoredTarget.of)


def merge(rows: Iterable[CellResult], key: Callable[[CellResult], Hashable] = lambda row: row.id) -> list[CellResult]:
    """Runs add up, and so do targets and ignored rules. The rest comes from the row that ran last."""
    groups: dict[Hashable, list[CellResult]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(map(_merged, groups.values()))


def _merged(rows: Sequence[CellResult]) -> CellResult:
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
