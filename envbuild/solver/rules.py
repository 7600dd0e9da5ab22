"""The named rules. Each is a function of the catalog and of the few parts of a cell that its parameters name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from envbuild.catalog import Catalog
from envbuild.catalog.model import NO_CUDA
from envbuild.solver.model import Level, Reason
from envbuild.solver.selector import DataRule

FIELDS = ("build", "cuda", "cudnn", "python", "image", "target")
_READS = {"framework": "build", "gpu": "target", "driver": "target", **{field: field for field in FIELDS[1:4]}}


class Problem(NamedTuple):
    message: str
    source: str
    level: Level = "reject"
    axis: str = ""  # where it isn't the rule's own


def weakly(weak: bool) -> Level:
    return "doubt" if weak else "reject"


Test = Callable[..., Problem | None]


@dataclass(frozen=True)
class Rule:
    name: str
    axis: str
    reads: tuple[str, ...]
    test: Test
    summary: str
    images_only: bool = False  # it only stops envbuild from making an image, so `check` warns instead

    def apply(self, catalog: Catalog, *values: object) -> Reason | None:
        if any(value is NO_CUDA for value in values):
            return None
        problem = self.test(catalog, *values)
        if problem and problem.level == "doubt":
            problem = problem._replace(message=f"{problem.message} (weakly sourced, so not rejected)")
        return problem and Reason(self.name, problem.axis or self.axis, *problem[:3])


RULES: list[Rule] = []


def rule(name: str, axis: str, images_only: bool = False) -> Callable[[Test], Test]:
    def register(test: Test) -> Test:
        reads = test.__code__.co_varnames[1 : test.__code__.co_argcount]
        assert list(reads) == [field for field in FIELDS if field in reads], f"{name}: order parameters as {FIELDS}"
        RULES.append(Rule(name, axis, reads, test, test.__doc__ or "", images_only))
        return test

    return register


def from_data(data: DataRule) -> Rule:
    keys = data.when.keys
    wanted = {_READS.get(key, "image") for key in keys}
    reads = tuple(field for field in FIELDS if field in wanted)
    conditions = [data.when.test(field) for field in reads]

    def test(_: Catalog, *values: object) -> Problem | None:
        matches = all(condition(value) for condition, value in zip(conditions, values, strict=True))
        return Problem(data.message, data.source, data.level) if matches else None

    return Rule(data.name, keys[-1], reads, test, data.message, data.images_only)
