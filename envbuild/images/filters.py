"""The Jinja filters of the Dockerfile templates. Users' templates may use them too, so their names have to stay."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable

from envbuild.solver.variables import split_references

_INDENT = " " * 6  # of the lines that continue a command


def _escaped(text: str) -> str:
    """Return text with a backslash before each character that is special between a Dockerfile's double quotes."""
    return re.sub(r'([\\"$])', r"\\\1", text)


def _quoted(text: str) -> str:
    """Return text as one Dockerfile word, in which nothing is expanded."""
    return f'"{_escaped(text)}"'


def _env_value(value: str, name: str) -> str:
    """Return a variable's value as one Dockerfile word, in which only its references are expanded.

    A colon beside a variable that is unset is dropped, since an empty part of a search path means the current folder.
    That is done by moving the colon into `${NAME:+...}`, which expands to nothing if NAME is unset.
    """
    parts = split_references(name, value)
    texts = parts[0::2]  # There is one, maybe empty, before each reference and after the last.
    word = ""
    for index, reference in enumerate(parts[1::2]):
        before = texts[index]
        after = texts[index + 1]
        is_after_colon = before.endswith(":") and (not after or after.startswith(":"))
        is_first_in_path = index == 0 and not before and after.startswith(":")
        if is_after_colon:
            word += _escaped(before.removesuffix(":")) + f"${{{reference}:+:${reference}}}"
        elif is_first_in_path:
            word += f"${{{reference}:+${reference}:}}"
            texts[index + 1] = after.removeprefix(":")
        else:
            word += _escaped(before) + f"${{{reference}}}"
    return f'"{word}{_escaped(texts[-1])}"'


def _write_to(lines: Iterable[str] | str, path: str) -> str:
    """Return a shell command that writes lines to a file. It also works in builders that have no here-documents."""
    if isinstance(lines, str):
        lines = lines.splitlines()
    command = ["printf '%s\\n'"]
    for line in lines:
        escaped_line = line.replace("'", "'\\''")
        command.append(f"{_INDENT}'{escaped_line}'")
    command.append(f"{_INDENT}> {path}")
    return " \\\n".join(command)


def _has_run(text: str) -> bool:
    """Tell whether a piece of a Dockerfile has a RUN instruction."""
    return bool(re.search(r"(?im)^\s*RUN\s", text))


def _sets_user(text: str) -> bool:
    """Tell whether a piece of a Dockerfile has a USER instruction."""
    return bool(re.search(r"(?im)^\s*USER\s", text))


FILTERS: dict[str, Callable[..., object]] = {
    "env_value": _env_value,
    "has_run": _has_run,
    "quoted": _quoted,
    "sets_user": _sets_user,
    "shell": shlex.quote,
    "write_to": _write_to,
}
