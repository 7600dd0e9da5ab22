"""Every failure that envbuild reports, shaped as what, why and what to try, with its exit code."""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence

NEGATIVE = 1
BAD_INPUT = 2
MACHINE = 3
INTERRUPTED = 130

_USERINFO = re.compile(r"(?<=://)[^/\s]+@")
_ADDRESS = re.compile(r"https?://[^\s)`'\"]+")
_CONDA_TOKEN = re.compile(r"/t/[^/]+(?=/|$)")  # the address works without it, given a login
_NAMED_TOKEN = re.compile(r"(?:(?<=/auth/)|(?<=/priv/)|(?<=/token/))[^/]+")


def redact(text: str) -> str:
    """Take passwords, signed query strings and whatever may be a token out of any address in the text."""
    return _ADDRESS.sub(lambda found: _without_secrets(found[0], _looks_like_token), _USERINFO.sub("", text))


def redact_file_address(url: str, index_urls: Iterable[str]) -> str:
    """Redact a package's address. The hashes in its path stay, unless they are part of an index's own address."""
    of_indexes = {part for index_url in index_urls for part in index_url.split("/")}
    return _without_secrets(_USERINFO.sub("", url), lambda part: part in of_indexes and _looks_like_token(part))


def _without_secrets(url: str, is_secret: Callable[[str], bool]) -> str:
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    path = _CONDA_TOKEN.sub("", slash + path)
    path = _NAMED_TOKEN.sub("***", path)
    return f"{scheme}://{host}" + "/".join("***" if is_secret(part) else part for part in path.split("/"))


def _looks_like_token(part: str) -> bool:
    """Tell whether a part of a path is long and random, as the tokens of Gemfury, Cloudsmith and their like are."""
    if len(part) < 16 or not re.fullmatch(r"[\w=~%-]+", part):
        return False
    words = re.findall("[A-Za-z0-9]{8,}", part)
    return any(re.search(r"\d[A-Za-z]|[a-z][A-Z].*[a-z][A-Z]|^\d+$", word) for word in words)


def printable(text: str) -> str:
    """Text from a log, a file or a registry can't send the terminal codes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def _wrapped(line: str, columns: int) -> list[str]:
    return textwrap.wrap(line, columns, break_long_words=False, break_on_hyphens=False)


class EnvbuildError(Exception):
    exit_code = NEGATIVE

    def __init__(self, what: str, why: str = "", hint: str = "") -> None:
        self.what, self.why, self.hint = redact(what), redact(why).strip(), redact(hint)
        super().__init__(f"{self.what}: {self.why}" if self.why else self.what)

    @property
    def described(self) -> str:
        """The whole error on one line, with its advice."""
        return f"{self} (try: {self.hint})" if self.hint else str(self)

    def render(self, columns: int = 10_000) -> str:
        lines = [f"error: {self.what}"]
        for label, text in (("why", self.why), ("try", self.hint)):
            if text:
                wrapped = [part for line in text.split("\n") for part in _wrapped(line, columns - 7)]
                lines.append(f"  {label}: " + "\n       ".join(wrapped))
        return printable("\n".join(lines))


class InputError(EnvbuildError):
    """The user's file or flags are wrong."""

    exit_code = BAD_INPUT


class MachineError(EnvbuildError):
    """The engine, GPU, disk or network got in the way. Says nothing about a cell."""

    exit_code = MACHINE


class BuildError(EnvbuildError):
    """A cell's image can't be made, for a reason that lies in the cell."""


@contextlib.contextmanager
def as_machine_error() -> Iterator[None]:
    """A full disk or a folder that can't be written is the machine's doing."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        what = f"can't use {error.filename}" if error.filename else "a file couldn't be read or written"
        raise MachineError(what, error.strerror or str(error)) from error


def first_few(lines: Sequence[str], count: int, total: int | None = None) -> str:
    rest = (len(lines) if total is None else total) - count
    return "\n".join([*lines[:count], *[f"and {rest} more"] * (rest > 0)])


def did_you_mean(typed: str, valid: Iterable[str]) -> str:
    """A clause to end a message with, or nothing if no valid word is near."""
    import difflib

    near = difflib.get_close_matches(typed.lower(), list(valid), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""
