"""Runs, their checks, and the one function that derives a status from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, computed_field

from envbuild.errors import MACHINE, NEGATIVE

Status = Literal["rejected", "planned", "error", "failed", "verified", "certified"]
DeviceKind = Literal["cpu", "gpu"]
DataKind = Literal["official", "unofficial", "generated"]
# Why a run no longer counts: the suite, the cell's settings or its image has changed, or a later run disagrees.
Outdated = Literal["suite", "settings", "image", "rerun"]
# No plan of the host's leaves these out, so a record without them proves nothing.
_ALWAYS_REQUIRED = {"versions", "libraries"}
_NUMERICAL = ("conv", "pooling", "cifar10")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Check(Record):
    name: str
    status: Literal["pass", "fail", "skip"]
    required: bool = True
    device: str | None = None
    detail: str = ""
    seconds: float = 0
    data: dict[str, Any] = {}

    @property
    def blocks(self) -> bool:
        return self.status == "fail" or (self.required and self.status != "pass")


class Diagnosis(Record):
    cause: str
    line: str
    explanation: str
    fix: str


class Run(Record):
    """One image on one GPU model, count and driver, or on the CPU. A stored status is ignored and derived again."""

    config_digest: str | None = None
    device: DeviceKind
    gpu: str | None = None
    gpu_count: int = 0
    capability: str | None = None
    driver: str | None = None
    target: str | None = None  # for which a cluster was asked to run it
    cifar10: DataKind | None = None
    cifar10_id: str | None = None  # a hash of that data
    checks: tuple[Check, ...] = ()
    numerical: tuple[str, ...] | None = None  # a recipe's checks that take the place of conv, pooling and cifar10
    error: str | None = None  # how the machine got in the way
    stand_ins: dict[str, str] = {}
    diagnosis: tuple[Diagnosis, ...] = ()
    log: str | None = None
    finished: str | None = None
    suite: str | None = None  # a fingerprint of the suite's code
    standard: str | None = None  # of the image's recipe and of what was asked of it, on any device
    inputs: str | None = None  # of all that went into this run; it is repeated once that differs
    outdated: Outdated | None = None  # set only among a cell's outdated runs, which never give it a status

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Status:
        return run_status(self)

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.blocks]

    @property
    def place(self) -> tuple[str, str | None, int, str | None]:
        return self.device, self.gpu, self.gpu_count, self.driver


def run_status(run: Run) -> Status:
    if run.failures:
        return "failed"
    if run.error:
        return "error"
    passed = {check.name: check for check in run.checks if check.status == "pass"}
    may_lack_cuda = run.numerical is not None and run.device == "cpu"
    if not passed.keys() >= ({"versions"} if may_lack_cuda else _ALWAYS_REQUIRED):
        return "failed"
    if run.device == "cpu":
        return "verified"
    numerical = set(_NUMERICAL if run.numerical is None else run.numerical) - {"gpu-visible"}
    if not (numerical and all(it in passed and passed[it].device == "gpu" for it in ("gpu-visible", *numerical))):
        return "failed"
    identified = run.config_digest and run.gpu and run.gpu_count and run.driver
    official = run.cifar10 == "official" and (
        "cifar10" not in passed or passed["cifar10"].data.get("kind") == "official"
    )
    covered = run.numerical is None or run.gpu_count == 1 or "multi-gpu" in passed
    return "certified" if identified and official and covered else "verified"


def cell_status(runs: Iterable[Run]) -> Status:
    """Failed if one run failed, else the highest that one reached."""
    statuses = {run.status for run in runs}
    ranking: tuple[Status, ...] = ("failed", "certified", "verified", "error")
    return next((status for status in ranking if status in statuses), "planned")


def joined(runs: Mapping[str, Run]) -> Run:
    """One run from those of several frameworks in one image. Checks of all but the first are named FRAMEWORK/CHECK."""
    (_, first), *others = runs.items()
    checks, stand_ins = list(first.checks), dict(first.stand_ins)
    for name, run in others:
        checks += [check.model_copy(update={"name": f"{name}/{check.name}"}) for check in run.checks]
        stand_ins |= {f"{name}/{check}": note for check, note in run.stand_ins.items()}
    diagnosis = tuple(dict.fromkeys(finding for run in runs.values() for finding in run.diagnosis))
    error = next((run.error for run in runs.values() if run.error), None)
    changes = {"checks": tuple(checks), "stand_ins": stand_ins, "diagnosis": diagnosis, "error": error}
    return first.model_copy(update=changes)


def exit_code_of(statuses: Iterable[Status]) -> int:
    """Return the exit code for these statuses. A failure outweighs an error."""
    found = set(statuses)
    if "failed" in found:
        return NEGATIVE
    return MACHINE if "error" in found else 0
