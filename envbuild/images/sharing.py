"""Cells as a tree of stacked layers: the order in which they share the most, and where their loads are cut."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from envbuild.images.layers import Layer

LayerChain = tuple[Layer, ...]  # from the bottom; the first stands for the base
# The overlay2 store holds a whole load twice until it ends, so a load is cut once it is this large.
LARGE_LOAD = 700_000_000
LOADS_AT_ONCE = 2  # for each cell that is being built


def sharing_order(stacks: Mapping[str, LayerChain]) -> list[str]:
    """Depth first, so that a layer is needed by one unbroken stretch of cells. Ties keep the order given."""
    return [name for branch in _branches(stacks, 0) for name in _walk(branch, 1, spread=False)]


def spread_order(stacks: Mapping[str, LayerChain]) -> list[str]:
    """Neighbours share the least, so that cells which are built at once don't wait for each other."""
    return _walk(stacks, 0, spread=True)


def _branches(stacks: Mapping[str, LayerChain], depth: int) -> list[dict[str, LayerChain]]:
    groups: dict[object, dict[str, LayerChain]] = defaultdict(dict)
    for name, stack in stacks.items():
        groups[stack[depth].key if depth < len(stack) else (name,)][name] = stack
    return list(groups.values())


def _walk(stacks: Mapping[str, LayerChain], depth: int, spread: bool) -> list[str]:
    if len(stacks) < 2:
        return list(stacks)
    orders = [_walk(branch, depth + 1, spread) for branch in _branches(stacks, depth)]
    rows = itertools.zip_longest(*orders) if spread else orders
    return [name for row in rows for name in row if name]


def forks(stacks: Collection[LayerChain]) -> set[LayerChain]:
    """The stacks on top of which cells part ways."""
    above: dict[LayerChain, set[LayerChain]] = defaultdict(set)
    for stack in stacks:
        for height in range(1, len(stack) + 1):
            above[stack[:height]].add(stack[height : height + 1])
    return {stack for stack, ways in above.items() if len(ways) > 1}


def cuts(stack: LayerChain, shared: Collection[LayerChain]) -> Sequence[LayerChain]:
    """What is loaded in turn on the way to a stack. Every cell cuts the part that it shares in the same places."""
    found, size = [], 0
    for height in range(2, len(stack) + 1):
        size += stack[height - 1].estimate
        if size >= LARGE_LOAD or height == len(stack) or stack[:height] in shared:
            found.append(stack[:height])
            size = 0
    return found
