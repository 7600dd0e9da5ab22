"""Splits a matrix into shards, each of which one machine builds and tests."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from envbuild.results.run import Record
from envbuild.solver.model import Cell

MOST_CI_JOBS = 256  # GitHub's limit for the jobs of a matrix


class Shard(NamedTuple):
    """One of several parts of a matrix, counting from 1, as --shard names it."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    @property
    def suffix(self) -> str:
        """The text that tells this shard's files from those of the others."""
        return f"-{self.number}-of-{self.total}"


def parse_shard(text: str) -> Shard:
    """Read a shard that is written like "2/3", or raise ValueError."""
    found = re.fullmatch(r"([0-9]{1,4}) */ *([0-9]{1,4})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError(f'{text!r} is not a shard; write it like "2/3", counting from 1')
    return Shard(int(found[1]), int(found[2]))


def _layer_key(cell: Cell) -> tuple[str, ...]:
    """Return what decides a cell's layers, from the bottom layer up."""
    parts = cell.chosen.image.base, cell.cuda, cell.framework, cell.version, cell.cudnn, cell.python, cell.id
    return tuple(part or "" for part in parts)


def split(cells: Sequence[Cell], count: int) -> list[list[Cell]]:
    """Split cells into `count` shards of about equal size, keeping those that share layers together.

    Rejected cells take no work, and all go to the first shard.
    """
    ordered = sorted((cell for cell in cells if not cell.reasons), key=_layer_key)
    cuts = _cuts([_layer_key(cell) for cell in ordered], count)
    shards = [ordered[start:end] for start, end in itertools.pairwise([*cuts, len(ordered)])]
    shards[0] += [cell for cell in cells if cell.reasons]
    return shards


def _cuts(keys: Sequence[tuple[str, ...]], count: int) -> list[int]:
    """Return the position among the sorted layer keys at which each shard starts.

    A cut may move from its even position by a third of a shard, to where the cells on its two sides share least.
    """
    shard_size = len(keys) / count
    leeway = shard_size / 3
    cuts = [0]
    for number in range(1, count):
        even = shard_size * number
        earliest = cuts[-1] + 1
        nearby = range(max(earliest, round(even - leeway)), min(len(keys), round(even + leeway) + 1))
        if shard_size > 1 and nearby:
            ranked = [(_shared_depth(keys[cut - 1], keys[cut]), abs(cut - even), cut) for cut in nearby]
            _, _, best_cut = min(ranked)
            cuts.append(best_cut)
        else:
            cuts.append(min(earliest, len(keys)))
    return cuts


def _shared_depth(key: Sequence[str], other: Sequence[str]) -> int:
    """Count the parts, from the bottom, on which two layer keys agree."""
    return sum(itertools.takewhile(bool, map(operator.eq, key, other)))


class StoredShard(Record):
    """The record of which shard a results file holds, and of the cells that it was to test."""

    index: int
    count: int
    split: str  # a fingerprint of what was split: the cells and their lock
    cells: tuple[str, ...]


def shards_json(shards: Sequence[StoredShard]) -> dict[str, object]:
    """Return the "shards" entry of a JSON document, or no entry if there are none."""
    return {"shards": [shard.model_dump(mode="json") for shard in shards]} if shards else {}
