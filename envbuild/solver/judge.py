"""Applies the rules. Rules that read the same parts of a cell share a cache, which makes a large matrix cheap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any

from envbuild.catalog import Catalog, data_file
from envbuild.catalog.model import NO_CUDA
from envbuild.solver import machine_rules, recipe_rules, stack_rules
from envbuild.solver.model import Reason, Stack, Target
from envbuild.solver.rules import FIELDS, RULES, Rule, from_data
from envbuild.solver.selector import DataRule

__all__ = [
    "RuleSet",
    "all_rules",
    "machine_rules",
    "recipe_rules",
    "stack_rules",
]  # importing these registers their rules


@functools.cache
def _shipped() -> list[Rule]:
    coded = sorted(RULES, key=lambda rule: "target" in rule.reads)
    return [*coded, *(from_data(DataRule.parse(row)) for row in data_file("rules")["rule"])]


def all_rules(own: Sequence[DataRule] = ()) -> list[Rule]:
    return [*_shipped(), *map(from_data, own)]


class _Group(dict[Any, tuple[Reason, ...]]):
    def __init__(self, catalog: Catalog, rules: Sequence[Rule], for_images: bool) -> None:
        self.catalog, self.rules, self.for_images = catalog, rules, for_images

    def __missing__(self, key: Any) -> tuple[Reason, ...]:
        values = key if len(self.rules[0].reads) > 1 else (key,)
        found = []
        for rule in self.rules:
            if reason := rule.apply(self.catalog, *values):
                harmless = rule.images_only and not self.for_images and reason.level == "reject"
                found.append(reason._replace(level="warn") if harmless else reason)
        self[key] = tuple(found)
        return self[key]


class RuleSet:
    def __init__(self, catalog: Catalog, own: Sequence[DataRule], ignored: Collection[str], for_images: bool) -> None:
        rules = [rule for rule in all_rules(own) if rule.name not in ignored]
        self.reads = {rule.name: rule.reads for rule in rules}
        self._stack: list[tuple[Callable[[Any], Any], _Group]] = []
        self._machine: list[tuple[Callable[[Any], Any], _Group]] = []
        for reads in dict.fromkeys(rule.reads for rule in rules):
            group = _Group(catalog, [rule for rule in rules if rule.reads == reads], for_images)
            (self._machine if "target" in reads else self._stack).append((itemgetter(*map(FIELDS.index, reads)), group))

    def stack(self, stack: Stack) -> tuple[Reason, ...]:
        found: tuple[Reason, ...] = ()
        for key, group in self._stack:
            found += group[key(stack)]
        if stack.image.partner:
            other = _as_partner(stack)
            found += tuple(it for key, group in self._stack for it in group[key(other)] if it not in found)
        return found

    def machine(self, stack: Stack, target: Target) -> tuple[Reason, ...]:
        found: tuple[Reason, ...] = ()
        parts = (*stack, target)
        for key, group in self._machine:
            found += group[key(parts)]
        if stack.image.partner:
            parts = (*_as_partner(stack), target)
            found += tuple(it for key, group in self._machine for it in group[key(parts)] if it not in found)
        return found


def _as_partner(stack: Stack) -> Stack:
    """The second framework is held to every rule, on the first one's CUDA, cuDNN and Python."""
    build = stack.builds[-1]
    cuda, cudnn = stack.cuda if build.framework.uses_cuda else NO_CUDA, stack.cudnn
    return Stack(build, cuda, cudnn if build.framework.uses_cudnn else None, stack.python, stack.image)
