"""Puts pydantic's complaints about a file into words, and finds the line that each is about."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from envbuild.config.tables import Table
from envbuild.config.values import Vocabulary
from envbuild.errors import did_you_mean

Mistake = Mapping[str, Any]  # one of ValidationError.errors(); its "loc" has the keys and list indexes that lead to it
Keys = tuple[str, ...]  # the way to a table or a value from the top of the file


def describe_mistake(model: type[Table], mistake: Mistake, known: Vocabulary) -> str:
    """Return a message that says where a mistake is, such as `target[2].gpu`, and what is wrong there."""
    location = [part for part in mistake["loc"] if part != "[key]"]
    where = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    keys = tuple(part for part in location if isinstance(part, str))
    if mistake["type"] == "extra_forbidden":
        return f"{where}: {_describe_unknown_key(model, keys, known)}"
    if mistake["type"] == "missing":
        return f"{where} is missing"
    if mistake["type"] == "model_type":
        return f"{where}: should be a table of keys, under a heading such as [{'.'.join(keys)}]"
    message = mistake["msg"].removeprefix("Value error, ").replace("Input should", f"{mistake['input']!r:.60} should")
    return f"{where}: {message}"


def _describe_unknown_key(model: type[Table], keys: Keys, known: Vocabulary) -> str:
    """Return the best advice on an unknown key: how to spell it, where it belongs, or else which keys there are."""
    key = keys[-1]
    table = keys[:-1]
    if keys[0] == "axis":
        table = ("axis", *table[2:])  # The model has no level for the NAME of [axis.NAME].
    keys_by_table = dict(_tables_of(model))
    valid_keys = keys_by_table.get(table, [])
    if key in known.axes and "axes" in valid_keys:
        return f"an extra axis is written axes.{key}"
    if suggestion := did_you_mean(key, valid_keys):
        return f"unknown key{suggestion}"
    for other_table, other_keys in keys_by_table.items():
        if other_table and other_table[0] != "axis" and key in other_keys:
            return f"unknown key; it belongs under [{'.'.join(other_table)}]"
    return f"unknown key; the keys here are {', '.join(valid_keys)}"


def _tables_of(model: type[Table], table: Keys = ()) -> Iterator[tuple[Keys, list[str]]]:
    """Yield the way to a model's table and to each table within it, together with the keys that it takes."""
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    yield table, list(fields)
    for key, field in fields.items():
        for inner_model in _models_in(field.annotation):
            yield from _tables_of(inner_model, (*table, key))


def _models_in(annotation: Any) -> Iterator[type[Table]]:
    """Yield the models that a field's type has, such as X in `list[X] | None`."""
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, Table):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def line_of_mistake(lines: Sequence[str], mistake: Mistake) -> int:
    """Return the number of the line that a mistake is on, or 0 if it can't be found.

    tomllib keeps no positions, so this follows the mistake's headings and keys down the text.
    """
    location = mistake["loc"]
    line_number = 0
    heading = ""
    for depth, key in enumerate(location):
        if isinstance(key, int):
            continue
        heading = f"{heading}.{key}".lstrip(".")
        candidates = _lines_that_start(lines, heading, key, after=line_number)
        headings = [number for number in candidates if lines[number - 1].lstrip().startswith("[")]
        # A list index after the key says which of several [[headings]] is meant.
        next_part = location[depth + 1] if depth + 1 < len(location) else 0
        if isinstance(next_part, int) and next_part < len(headings):
            line_number = headings[next_part]
        elif candidates:
            line_number = candidates[0]

    value = mistake["input"]
    if line_number and isinstance(location[-1], int) and isinstance(value, str):
        # An item of a list may stand on a later line than the list's key.
        for number in range(line_number, len(lines) + 1):
            if value in lines[number - 1]:
                return number
    return line_number


def _lines_that_start(lines: Sequence[str], heading: str, key: str, after: int) -> list[int]:
    """Return the numbers of the lines after a given one that start with `[heading]`, `[[heading]]` or `key =`."""
    key_regex = re.escape(key).replace(r"\-", "[-_]")
    pattern = re.compile(rf"\s*(\[\[?\s*{re.escape(heading)}\s*\]|[\"']?{key_regex}[\"']?\s*=)")
    return [number for number, line in enumerate(lines[after:], after + 1) if pattern.match(line)]
