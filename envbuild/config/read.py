"""From the bytes of a TOML file to a checked table, or to one error that lists every mistake."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from envbuild.config.tables import Table
from envbuild.config.values import Vocabulary
from envbuild.errors import InputError, did_you_mean, first_few
from envbuild.util.files import tomllib
from envbuild.util.text import read_text

MOST_LISTED = 40
Place = Sequence[int | str]
T = TypeVar("T", bound=Table)


def read_toml(path: Path, format: int | None = None) -> tuple[dict[str, Any], str]:
    """The document and its text. `format` is the newest that can be read."""
    text = read_text(path)
    try:
        document = tomllib.loads(text, parse_float=str)  # so that 3.10 stays 3.10
    except (tomllib.TOMLDecodeError, RecursionError, ValueError) as error:
        raise _syntax_error(path, text, error) from None
    if format and isinstance(stated := document.get("format"), int) and stated > format:
        raise InputError(f"{path} has format {stated}", f"this envbuild reads format {format}", "upgrade envbuild")
    return document, text


def validated(model: type[T], document: Mapping[str, Any], text: str, path: Path, known: Vocabulary) -> T:
    try:
        return model.model_validate(document, context=known)
    except ValidationError as error:
        found, lines = error.errors(), text.split("\n")
        described = (
            (_line_of(lines, it["loc"], it["input"]), _describe(model, it, known)) for it in found[:MOST_LISTED]
        )
        listed = [f"line {number}: {message}" if number else message for number, message in sorted(described)]
        what = f"{path} has {len(found)} mistake{'s' * (len(found) > 1)}"
        raise InputError(what, first_few(listed, MOST_LISTED, len(found))) from None


def _syntax_error(path: Path, text: str, error: Exception) -> InputError:
    found = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(found[1]) - 1].strip()[:200] if found else ""
    if re.search("[\u201c\u201d\u2018\u2019\u00a0]", line):
        hint = "replace its curly quotes or no-break spaces with plain ones"
    elif re.match(r"[\w-]+\s*:", line):
        hint = "write `key = value`: this is TOML, not YAML"
    else:
        hint = 'put versions and names in quotes: cuda = ["12.8.1"]' if "=" in line and '"' not in line else ""
    return InputError(f"{path} is not valid TOML", f"{error}\n{line}", hint)


def _tables(model: type[Table], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each table of a file, with its keys."""

    def within(annotation: Any) -> Iterator[type[Table]]:
        if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, Table):
            yield annotation
        for argument in get_args(annotation):
            yield from within(argument)

    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    yield path, list(fields)
    for key, field in fields.items():
        for table in within(field.annotation):
            yield from _tables(table, (*path, key))


def _describe(model: type[Table], mistake: Mapping[str, Any], known: Vocabulary) -> str:
    place = [part for part in mistake["loc"] if part != "[key]"]
    where = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    names = tuple(part for part in place if isinstance(part, str))
    if mistake["type"] == "extra_forbidden":
        key, tables = names[-1], dict(_tables(model))
        valid = tables.get(names[:1] + names[2:-1] if names[0] == "axis" else names[:-1], [])
        if key in known.axes and "axes" in valid:
            return f"{where}: an extra axis is written axes.{key}"
        homes = [".".join(table) for table, keys in tables.items() if table and key in keys and table[0] != "axis"]
        advice = did_you_mean(key, valid) or (f"; it belongs under [{homes[0]}]" if homes else "")
        return f"{where}: unknown key{advice or '; the keys here are ' + ', '.join(valid)}"
    if mistake["type"] == "missing":
        return f"{where} is missing"
    if mistake["type"] == "model_type":
        return f"{where}: should be a table of keys, under a heading such as [{'.'.join(names)}]"
    message = mistake["msg"].removeprefix("Value error, ").replace("Input should", f"{mistake['input']!r:.60} should")
    return f"{where}: {message}"


def _line_of(lines: Sequence[str], place: Place, value: object) -> int:
    """tomllib keeps no positions, so follow the headings and keys down the text. 0 if that fails."""
    found, path = 0, ""
    for depth, part in enumerate(place):
        if isinstance(part, int):
            continue
        path = f"{path}.{part}".lstrip(".")
        key = re.escape(part).replace(r"\-", "[-_]")
        pattern = re.compile(rf"\s*(\[\[?\s*{re.escape(path)}\s*\]|[\"']?{key}[\"']?\s*=)")
        hits = [number for number in range(found, len(lines)) if pattern.match(lines[number])]
        following = place[depth + 1] if depth + 1 < len(place) else 0
        headings = [number for number in hits if lines[number].lstrip().startswith("[")]
        if isinstance(following, int) and following < len(headings):
            found = headings[following] + 1
        elif hits:
            found = hits[0] + 1
    if found and isinstance(place[-1], int) and isinstance(value, str):
        return next((number + 1 for number in range(found - 1, len(lines)) if value in lines[number]), found)
    return found
