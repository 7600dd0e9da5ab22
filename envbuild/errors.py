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
_SHORTEST_TOKEN = 16
_PACKAGE_FILE = re.compile(r"\.(whl|conda|tar|tgz|zip|deb|json|html|git)\b")
_PLAIN_WORD = re.compile(r"([A-Z]?[a-z]{1,14}|[A-Z]{1,8})\d{0,4}|\d{1,7}")


def redact(text: str) -> str:
    """Take passwords, signed query strings and whatever may be a token out of any address in the text."""
    return _ADDRESS.sub(lambda found: _without_secrets(found[0], _looks_like_token), _USERINFO.sub("", text))


def redact_file_address(url: str, index_urls: Iterable[str]) -> str:
    """Redact a package's address. The hashes in its path stay, unless they are part of an index's own address."""
    of_indexes = {part for index_url in index_urls for part in index_url.split("/")}
    return _without_secrets(_USERINFO.sub("", url), lambda part: part in of_indexes and _looks_like_token(part))


def _without_secrets(url: str, is_secret: Callable[[str], bool]) -> str:
    """Return an address without its query, and with stars for each part of its path that is a secret."""
    without_query = url.partition("?")[0]
    scheme, _, rest = without_query.partition("://")
    host, slash, path = rest.partition("/")
    path = _CONDA_TOKEN.sub("", slash + path)
    path = _NAMED_TOKEN.sub("***", path)
    return f"{scheme}://{host}" + "/".join("***" if is_secret(part) else part for part in path.split("/"))


def _looks_like_token(part: str) -> bool:
    """Tell whether a part of a path may be a token, as Gemfury, Cloudsmith and their like put there.

    That is any long part which doesn't read as words, as a version or as a package's file.
    """
    if len(part) < _SHORTEST_TOKEN or _PACKAGE_FILE.search(part):
        return False
    words = re.findall("[A-Za-z0-9]+", part)
    return not all(_PLAIN_WORD.fullmatch(word) for word in words)


def printable(text: str) -> str:
    """Replace control characters, so that text from a log, a file or a registry can't send codes to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def _wrapped(line: str, columns: int) -> list[str]:
    return textwrap.wrap(line, columns, break_long_words=False, break_on_hyphens=False)


class EnvbuildError(Exception):
    """The base of envbuild's errors. Raised as itself, it is a negative answer, such as a stale lock.

    `what` says what went wrong, `why` gives the cause, and `hint` says what to try. None of them holds a login.
    """

    exit_code = NEGATIVE

    def __init__(self, what: str, why: str = "", hint: str = "") -> None:
        self.what = redact(what)
        self.why = redact(why).strip()
        self.hint = redact(hint)
        super().__init__(f"{self.what}: {self.why}" if self.why else self.what)

    @property
    def described(self) -> str:
        """The whole error on one line, with its advice."""
        return f"{self} (try: {self.hint})" if self.hint else str(self)

    def render(self, columns: int = 10_000) -> str:
        """Return the error as the command line prints it, wrapped to a width."""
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
    """The engine, GPU, disk or network got in the way. That says nothing about a cell."""

    exit_code = MACHINE


class BuildError(EnvbuildError):
    """A cell's image can't be made, for a reason that lies in the cell."""


@contextlib.contextmanager
def as_machine_error() -> Iterator[None]:
    """Turn an OSError, such as a full disk or a folder that can't be written, into a MachineError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        what = f"can't use {error.filename}" if error.filename else "a file couldn't be read or written"
        raise MachineError(what, error.strerror or str(error)) from error


def first_few(lines: Sequence[str], count: int, total: int | None = None) -> str:
    """Join the first `count` lines, and say how many more there are. `total` counts lines that were not passed in."""
    shown = list(lines[:count])
    rest = (len(lines) if total is None else total) - count
    if rest > 0:
        shown.append(f"and {rest} more")
    return "\n".join(shown)


def did_you_mean(typed: str, valid: Iterable[str]) -> str:
    """Return a clause that suggests the nearest valid word, or nothing if none is near."""
    import difflib

    near = difflib.get_close_matches(typed.lower(), list(valid), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""
