"""Treats cells' chains of layers as a tree, to choose the order of the cells and where their loads are cut."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from envbuild.images.layers import Layer

# A chain lists layers from the bottom up. The first is a placeholder that stands for the whole base.
LayerChain = tuple[Layer, ...]
# The overlay2 store holds a whole load twice until it ends, so a load is cut once it has this many bytes.
LARGE_LOAD = 700_000_000
# Layers of Python code have thousands of small files, which take as long to send as to unpack. Cutting their loads
# early lets the two overlap.
LARGE_LOAD_OF_CODE = 50_000_000
LOADS_AT_ONCE = 2  # for each cell that is being built


def real_layers(chain: LayerChain, base_layers: Sequence[Layer]) -> list[Layer]:
    """Return a chain's layers, with those of the base in place of its placeholder."""
    return [*base_layers, *chain[1:]]


def prefixes(chain: LayerChain) -> list[LayerChain]:
    """Return every chain that this one starts with, from the base alone up to the whole chain."""
    return [chain[:height] for height in range(1, len(chain) + 1)]


def sharing_order(chains: Mapping[str, LayerChain]) -> list[str]:
    """Return the cell ids depth first, so that a layer is needed by one unbroken stretch of cells.

    Cells that tie keep the order given.
    """
    return _walk(chains, depth=0, interleave=False)


def spread_order(chains: Mapping[str, LayerChain]) -> list[str]:
    """Return the cell ids so that neighbours share the least. Cells built at once then seldom wait for each other.

    The largest start first, so that none is left to run alone at the end. A twin of an earlier cell comes after all
    that are not, since it shares most of that cell's work.
    """
    largest_first = sorted(chains, key=lambda cell_id: -sum(layer.estimate for layer in chains[cell_id]))
    firsts: dict[str, LayerChain] = {}
    twins: dict[str, LayerChain] = {}
    for cell_id in largest_first:
        chain = chains[cell_id]
        (twins if twins_of(chain, firsts.values()) else firsts)[cell_id] = chain
    return [*_walk(firsts, depth=0, interleave=True), *_walk(twins, depth=0, interleave=True)]


def _walk(chains: Mapping[str, LayerChain], depth: int, interleave: bool) -> list[str]:
    """Order cells whose chains agree below `depth`: branch after branch, or one from each branch in turn."""
    if len(chains) < 2:
        return list(chains)
    branch_orders = [_walk(branch, depth + 1, interleave) for branch in _branches(chains, depth)]
    if not interleave:
        return list(itertools.chain.from_iterable(branch_orders))
    rounds = itertools.zip_longest(*branch_orders)
    return [cell_id for cell_id in itertools.chain.from_iterable(rounds) if cell_id is not None]


def _branches(chains: Mapping[str, LayerChain], depth: int) -> list[dict[str, LayerChain]]:
    """Group cells by their layer at `depth`. A cell whose chain ends below that is a group by itself."""
    branches: dict[object, dict[str, LayerChain]] = defaultdict(dict)
    for cell_id, chain in chains.items():
        branch_key = chain[depth].key if depth < len(chain) else ("ended", cell_id)
        branches[branch_key][cell_id] = chain
    return list(branches.values())


def forks(chains: Collection[LayerChain]) -> set[LayerChain]:
    """Return the prefixes after which the chains part ways. A chain that ends there counts as one of the ways."""
    next_layers: dict[LayerChain, set[Layer | None]] = defaultdict(set)
    for chain in chains:
        for prefix, next_layer in itertools.zip_longest(prefixes(chain), chain[1:]):
            next_layers[prefix].add(next_layer)
    return {prefix for prefix, layers in next_layers.items() if len(layers) > 1}


def twins_of(chain: LayerChain, others: Iterable[LayerChain]) -> dict[LayerChain, int]:
    """Return the prefixes of other chains that are this one with one layer exchanged, each with that layer's height.

    Cells that differ only in cuDNN are such twins. The layer must be one that needs nothing but its downloads.
    """
    twins = {}
    for other in others:
        twin = other[: len(chain)]
        if len(twin) < len(chain) or twin[-1] != chain[-1]:
            continue
        differing = [place for place, layer in enumerate(twin) if layer.key != chain[place].key]
        if len(differing) == 1 and twin[differing[0]].wheels and not twin[differing[0]].bytecode:
            twins[twin] = differing[0] + 1
    return twins


def cuts(chain: LayerChain, shared: Collection[LayerChain]) -> Sequence[LayerChain]:
    """Return the prefixes of a chain that are loaded in turn, ending with the whole chain.

    A load ends at each of the forks in `shared`, and wherever it has grown large. So every cell cuts the part that it
    shares with another in the same places.
    """
    parts = []
    load_size = 0
    for prefix in prefixes(chain)[1:]:  # The base is in the engine already.
        load_size += prefix[-1].estimate
        limit = LARGE_LOAD_OF_CODE if prefix[-1].bytecode else LARGE_LOAD
        if load_size >= limit or len(prefix) == len(chain) or prefix in shared:
            parts.append(prefix)
            load_size = 0
    return parts
