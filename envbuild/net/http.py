"""One HTTP client, with the user's credentials, trust settings and a retry policy."""

from __future__ import annotations

import contextlib
import copy
import netrc
import os
import ssl
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

import httpx

from envbuild import __version__
from envbuild.errors import MachineError

T = TypeVar("T")
ATTEMPTS = 5
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60.0
_PASSING_FAULTS = {408, 425, 429, 500, 502, 503, 504}


class TransientError(Exception):
    """Worth another try."""

    def __init__(self, message: str, pause: float = 0) -> None:
        super().__init__(message)
        self.pause = pause


class NotFoundError(MachineError):
    pass


def raise_if_transient(response: httpx.Response) -> None:
    if response.status_code in _PASSING_FAULTS:
        pause = response.headers.get("Retry-After", "")
        raise TransientError(_status(response), float(pause) if pause.isdigit() else 0)


def _status(response: httpx.Response) -> str:
    return f"the server answered {response.status_code} {response.reason_phrase}"


def trust() -> ssl.SSLContext:
    """The system's authorities and certifi's, unless SSL_CERT_FILE or SSL_CERT_DIR names others."""
    context = httpx.create_ssl_context()
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        context.load_default_certs()
    return context


class Http:
    def __init__(self) -> None:
        self.client = httpx.Client(
            follow_redirects=True,
            timeout=httpx.Timeout(120, connect=15),
            verify=trust(),
            headers={"User-Agent": f"envbuild/{__version__}"},
        )
        self.stopped = threading.Event()
        self._logins: dict[tuple[str, bytes], tuple[str, str]] = {}

    def for_one_job(self) -> Http:
        """Return a client with the same connections and logins that can be stopped without stopping this one."""
        other = copy.copy(self)
        other.stopped = threading.Event()
        return other

    def remember_login(self, url: str, login: tuple[str, str] | None = None) -> str:
        """Use this login, or the one inside the address, for its host alone. Returns the address without it."""
        parsed = httpx.URL(url)
        if login := login or ((parsed.username, parsed.password) if parsed.userinfo else None):
            self._logins[parsed.scheme, parsed.netloc] = login
        return str(parsed.copy_with(userinfo=b"")) if parsed.userinfo else url

    def _login(self, url: httpx.URL) -> tuple[str, str] | None:
        if login := self._logins.get((url.scheme, url.netloc)):
            return login
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if entry := netrc.netrc(os.environ.get("NETRC")).hosts.get(url.host):
                return entry[0], entry[2] or ""
        return None

    @contextlib.contextmanager
    def stream(
        self, url: str, headers: Mapping[str, str] | None = None, also: Collection[int] = ()
    ) -> Iterator[httpx.Response]:
        """Raises for an error status, unless it is in `also`."""
        login = None if "Authorization" in (headers or {}) else self._login(httpx.URL(url))
        with self.client.stream("GET", url, headers=headers, auth=login) as response:
            raise_if_transient(response)
            status = _status(response)
            if response.status_code in {401, 403} - set(also):
                raise MachineError(
                    f"{url} was refused", status, "check this index's credentials in your uv or pip settings"
                )
            if response.is_error and response.status_code not in also:
                raise (NotFoundError if response.status_code == 404 else MachineError)(f"can't get {url}", status)
            yield response

    def retrying(self, what: str, action: Callable[[], T], attempts: int = ATTEMPTS, verb: str = "download") -> T:
        for attempt in range(attempts):
            try:
                return action()
            except (httpx.RequestError, TransientError) as error:
                if attempt == attempts - 1 or self.stopped.is_set():
                    why = f"{str(error) or type(error).__name__} (tried {attempt + 1} times)"
                    raise MachineError(f"can't {verb} {what}", why, "check the network, then run again") from error
                time.sleep(min(LONGEST_PAUSE, max(getattr(error, "pause", 0), FIRST_PAUSE * 2**attempt)))
        raise AssertionError("attempts must be positive")

    def get(
        self, url: str, headers: Mapping[str, str] | None = None, also: Collection[int] = (), attempts: int = ATTEMPTS
    ) -> httpx.Response:
        def once() -> httpx.Response:
            with self.stream(url, headers, also) as response:
                response.read()
                return response

        return self.retrying(url, once, attempts)
