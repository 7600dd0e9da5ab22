"""Splitting a matrix among machines, and telling whether their results add up to the whole."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from envbuild.results.run import Record
from envbuild.solver.model import Cell

MOST = 256  # GitHub's limit for the jobs of a matrix


class Shard(NamedTuple):
    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    @property
    def suffix(self) -> str:
        return f"-{self.number}-of-{self.total}"


def parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,4}) */ *([0-9]{1,4})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError(f'{text!r} is not a shard; write it like "2/3", counting from 1')
    return Shard(int(found[1]), int(found[2]))


def _layers(cell: Cell) -> tuple[str, ...]:
    """What decides a cell's layers, from the bottom."""
    parts = cell.chosen.image.base, cell.cuda, cell.framework, cell.version, cell.cudnn, cell.python, cell.id
    return tuple(part or "" for part in parts)


def split(cells: Sequence[Cell], count: int) -> list[list[Cell]]:
    """Even stretches of the cells in the order of their layers. Each cut moves a little, to where less is shared."""
    ordered = sorted((cell for cell in cells if not cell.reasons), key=_layers)
    keys, cuts, size = list(map(_layers, ordered)), [0], len(ordered) / count

    def shared(at: int) -> int:
        return sum(itertools.takewhile(bool, map(operator.eq, keys[at - 1], keys[at])))

    for part in range(1, count):
        even = size * part
        near = range(max(cuts[-1] + 1, round(even - size / 3)), min(len(ordered), round(even + size / 3) + 1))
        best = min(((shared(at), abs(at - even), at) for at in near if size > 1), default=None)
        cuts.append(best[2] if best else min(cuts[-1] + 1, len(ordered)))
    parts = [ordered[start:end] for start, end in itertools.pairwise([*cuts, len(ordered)])]
    parts[0] += [cell for cell in cells if cell.reasons]
    return parts


class StoredShard(Record):
    """What a shard's results say of themselves."""

    index: int
    count: int
    split: str  # a fingerprint of what was split: the cells and their lock
    cells: tuple[str, ...]


def shards_json(shards: Sequence[StoredShard]) -> dict[str, object]:
    return {"shards": [shard.model_dump(mode="json") for shard in shards]} if shards else {}
