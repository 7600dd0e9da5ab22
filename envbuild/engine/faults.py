"""KeyedLock what the SDK raises, and what a build prints, into envbuild's errors."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import requests
import urllib3
from docker import errors

from envbuild.errors import BuildError, EnvbuildError, MachineError

FAULTS = (errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError, ConnectionError)
_MACHINE_FAULT = re.compile(
    r"no space left|quota exceeded|Temporary failure resolving|Could not resolve|Failed to fetch|Could not connect"
    r"|Failed to download metadata|OCI runtime|unexpected EOF|non-zero code: (137|143|255)|context canceled"
    r"|enough free space",
    re.IGNORECASE,
)


@contextlib.contextmanager
def asking(what: str) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise MachineError(f"the engine couldn't {what}", cause_of(error)) from error


def check_refusal(response: requests.Response, **_: object) -> None:
    """The SDK raises KeyError at an error that has no `message`, as Podman's for a push has none."""
    if not response.ok:
        with contextlib.suppress(ValueError):
            if isinstance(said := response.json(), dict) and "message" not in said:
                raise errors.APIError(response.reason, response, str(said.get("error") or said))


def cause_of(error: BaseException) -> str:
    """The engine's own words, or the system's from under the wrappings of requests and urllib3."""
    if isinstance(error, errors.APIError):
        return str(error.explanation or error)
    if inner := next((it for it in (*error.args, error.__cause__) if isinstance(it, Exception)), None):
        return cause_of(inner)
    return str(getattr(error, "strerror", None) or error)


def build_failure(output: str, what: str) -> EnvbuildError:
    lines = [line for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines() if line.strip()]
    telling = [line for line in lines if re.match(r"E: |error: |Error: |\S+ (fatal )?error: ", line)] or lines[-3:]
    kind = MachineError if _MACHINE_FAULT.search(output) else BuildError
    return kind(what, "\n".join(line[:300] for line in telling[-4:]))
