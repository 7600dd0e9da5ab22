"""Splitting a matrix among machines, and telling whether their results add up to the whole."""

from __future__ import annotations

import itertools
import json
import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from envbuild.errors import InputError, first_few
from envbuild.evidence import Record
from envbuild.records import merge, read_rows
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


def read_shards(*paths: Path) -> list[StoredShard]:
    """For files that are known to hold results. One that was merged from shards lists them all."""
    found: list[StoredShard] = []
    for path in paths:
        document = json.loads(path.read_bytes())
        try:
            found += map(StoredShard.model_validate, filter(None, [document.get("shard"), *document.get("shards", ())]))
        except (ValidationError, TypeError):
            raise InputError(f"{path} is damaged", "its shard can't be read") from None
    return list(dict.fromkeys(found))


def shards_json(shards: Sequence[StoredShard]) -> dict[str, object]:
    return {"shards": [shard.model_dump(mode="json") for shard in shards]} if shards else {}


def gaps_in(paths: Sequence[Path]) -> list[str]:
    """Each way in which these results fall short of a whole matrix."""
    rows = {row.id: row for row in merge(row for path in paths for row in read_rows(path))}
    gaps = []
    splits: dict[tuple[int, str], dict[int, StoredShard]] = {}
    for shard in read_shards(*paths):
        splits.setdefault((shard.count, shard.split), {})[shard.index] = shard
    for (count, _), shards in splits.items():
        for index in range(1, min(count, 9999) + 1):
            if index not in shards:
                other = any(index in its and key[0] == count for key, its in splits.items())
                gaps.append(f"shard {index}/{count} " + ("ran on another matrix or lock" if other else "is missing"))
            elif left := [it for it in shards[index].cells if it not in rows or rows[it].status == "planned"]:
                gaps.append(f"shard {index}/{count} did not test {', '.join(first_few(left, 2).splitlines())}")
    return list(dict.fromkeys(gaps))
