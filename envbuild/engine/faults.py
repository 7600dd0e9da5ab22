"""Turns what the SDK raises, and what a failed build prints, into envbuild's errors."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import requests
import urllib3
from docker import errors

from envbuild.errors import BuildError, EnvbuildError, MachineError

SDK_ERRORS = (errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError, ConnectionError)
# A build that prints one of these failed because of the disk, the network or the engine, and not because of the cell.
_MACHINE_FAULT = re.compile(
    r"no space left|quota exceeded|Temporary failure resolving|Could not resolve|Failed to fetch|Could not connect"
    r"|Failed to download metadata|OCI runtime|unexpected EOF|non-zero code: (137|143|255)|context canceled"
    r"|enough free space",
    re.IGNORECASE,
)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_ERROR_LINE = re.compile(r"E: |error: |Error: |\S+ (fatal )?error: ")
_MOST_ERROR_LINES = 4
_LAST_LINES = 3  # These are quoted if no line looks like an error.
_LONGEST_LINE = 300  # characters


@contextlib.contextmanager
def engine_call(what: str) -> Iterator[None]:
    """Turn an SDK error in the block into a MachineError. `what` ends the sentence "the engine couldn't ..."."""
    try:
        yield
    except SDK_ERRORS as error:
        raise MachineError(f"the engine couldn't {what}", cause_of(error)) from error


def raise_if_nonstandard_error(response: requests.Response, **_: object) -> None:
    """Raise APIError for an error response that has no `message`, such as Podman's to a push.

    This is a response hook for requests. Left to itself, the SDK would raise KeyError at such a response.
    """
    if response.ok:
        return
    with contextlib.suppress(ValueError):
        body = response.json()
        if isinstance(body, dict) and "message" not in body:
            raise errors.APIError(response.reason, response, str(body.get("error") or body))


def cause_of(error: BaseException) -> str:
    """Return the engine's own words for an error, or the system's from under the wrappings of requests and urllib3."""
    if isinstance(error, errors.APIError):
        return str(error.explanation or error)
    for inner in (*error.args, error.__cause__):
        if isinstance(inner, Exception):
            return cause_of(inner)
    return str(getattr(error, "strerror", None) or error)


def build_failure(output: str, what: str) -> EnvbuildError:
    """Return the error for a failed build, quoting the lines of its output that tell the most.

    It is a MachineError if the output puts the blame on the machine, and otherwise a BuildError.
    """
    lines = [line for line in _COLOUR_CODE.sub("", output).splitlines() if line.strip()]
    error_lines = [line for line in lines if _ERROR_LINE.match(line)]
    quoted_lines = error_lines[-_MOST_ERROR_LINES:] or lines[-_LAST_LINES:]
    error_class = MachineError if _MACHINE_FAULT.search(output) else BuildError
    return error_class(what, "\n".join(line[:_LONGEST_LINE] for line in quoted_lines))
