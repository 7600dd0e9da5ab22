"""The plan: which checks to run, on what, and what to expect."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from smoke.adapters import ADAPTERS
from smoke.checks import CHECKS


class BadPlan(Exception):
    """The plan or the command line makes no sense."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise BadPlan(message)


def _positive(value: object) -> bool:
    return isinstance(value, (int, float)) and value > 0


@dataclass(frozen=True)
class Expect:
    framework: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    python: str | None = None
    gpu_count: int | None = None


@dataclass(frozen=True)
class Cifar10:
    train: str | None = None
    test: str | None = None
    kind: str = "unofficial"
    images: int = 5000
    epochs: int = 1

    def __post_init__(self) -> None:
        _require(self.kind in ("official", "unofficial", "generated"), f"unknown kind of CIFAR-10: {self.kind!r}")
        _require(bool(self.train) == bool(self.test), "cifar10 needs both train and test, or neither")
        _require(self.images >= 1000 and self.epochs >= 1, "cifar10 needs at least 1000 images and one epoch")


@dataclass(frozen=True)
class UserCheck:
    name: str
    command: list[str] | None = None
    script: str | None = None
    timeout: float | None = None
    cwd: str | None = None

    def __post_init__(self) -> None:
        _require(bool(self.command) != bool(self.script), f"check {self.name!r} needs either a command or a script")
        _require(not self.command or isinstance(self.command, list), f"the command of {self.name!r} must be a list")
        _require(self.timeout is None or _positive(self.timeout), f"the timeout of {self.name!r} must be positive")


@dataclass(frozen=True)
class Probe:
    """The output of the command has to show the value's version."""

    name: str
    command: list[str]
    value: str


@dataclass(frozen=True)
class Recipe:
    folder: str
    adapter: str | None = None
    commands: list[UserCheck] = field(default_factory=list)
    numerical: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    framework: str
    device: str
    checks: list[str]
    expect: Expect = field(default_factory=Expect)
    libraries: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    cifar10: Cifar10 = field(default_factory=Cifar10)
    timeout: float = 300
    user_checks: list[UserCheck] = field(default_factory=list)
    binaries: list[str] = field(default_factory=list)  # globs
    probes: list[Probe] = field(default_factory=list)
    recipe: Recipe | None = None
    partner: Plan | None = None  # for a second framework, whose checks are reported as FRAMEWORK/CHECK
    python: str | None = None  # the program that runs the checks, looked for on PATH; by default this Python
    marked: bool = False  # for a log that mixes stdout and stderr

    def __post_init__(self) -> None:
        named = self.recipe or self.framework in ADAPTERS
        _require(named, f"unknown framework {self.framework!r}; try {', '.join(ADAPTERS)}")
        for check in self.user_checks:
            _require(check.name not in CHECKS, f"{check.name!r} is a built-in check; give yours another name")
        _require(self.device in ("cpu", "gpu"), f"the device must be cpu or gpu, not {self.device!r}")
        _require(self.checks, "the plan names no checks")
        _require(_positive(self.timeout), "the timeout must be a positive number of seconds")
        known = [*{**CHECKS, **self.commands}, *(it.name for it in self.user_checks), *(it.name for it in self.probes)]
        _require(len(set(known)) == len(known), "two user checks have the same name")
        for name in self.checks:
            _require(name in known, f"unknown check {name!r}; try {', '.join(known)}")
        for target in self.targets:
            _require(re.fullmatch(r"\d+\.\d", target), f"a target is a compute capability such as 8.9, not {target!r}")

    @property
    def commands(self) -> dict[str, UserCheck]:
        return {check.name: check for check in self.recipe.commands} if self.recipe else {}

    def seconds_for(self, name: str) -> float:
        return (name in self.commands and self.commands[name].timeout) or self.timeout

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def _given(document: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if value is not None}


def parse_plan(raw: dict[str, Any]) -> Plan:
    document = _given(raw)
    document["expect"] = Expect(**document.get("expect", {}))
    document["cifar10"] = Cifar10(**_given(document.get("cifar10", {})))
    document["user_checks"] = [UserCheck(**check) for check in document.get("user_checks", [])]
    document["probes"] = [Probe(**probe) for probe in document.get("probes", [])]
    if "recipe" in document:
        commands = [UserCheck(**check) for check in document["recipe"].get("commands", [])]
        document["recipe"] = Recipe(**{**document["recipe"], "commands": commands})
    if "partner" in document:
        document["partner"] = parse_plan(document["partner"])
    return Plan(**document)


def read_plan(path: str) -> Plan:
    """Read a plan. Unknown keys are errors, so that a misspelt expectation can't go unchecked."""
    try:
        with open(path, encoding="utf-8") as file:
            return parse_plan(json.load(file))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise BadPlan(f"can't read the plan {path}: {error}") from error
