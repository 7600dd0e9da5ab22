"""Reaches an engine through the user's own ssh client, as the docker CLI does.

The SDK's transport needs paramiko even to run ssh, puts port 22 over the one in ~/.ssh/config, logs in again for every
request and has no timeouts.
"""

from __future__ import annotations

import contextlib
import shlex
import shutil
import socket
import subprocess
import tempfile
import weakref
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import requests.adapters
import urllib3

_IDLE_CONNECTIONS = 32  # This many are kept open for later requests.
_EXIT_TIMEOUT = 2  # seconds for an ssh that has hung up to say why
_ERROR_LINES = 3
# Ctrl-C reaches the whole process group, and the connections are needed to remove containers after it.
_IGNORING_SIGINT = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh"]


def ssh_command(address: str) -> list[str]:
    """Return the command that connects its stdin and stdout to the engine at an ssh:// address."""
    url = urlsplit(address)
    options = ["-T"]
    if url.username:
        options += ["-l", unquote(url.username)]
    if url.port:
        options += ["-p", str(url.port)]
    socket_option = ["--host", f"unix://{url.path}"] if url.path.strip("/") else []
    remote_command = ["docker", *socket_option, "system", "dial-stdio"]
    # The host is cut out by hand, since `url.hostname` would lose its case.
    host_and_port = url.netloc.rpartition("@")[2]
    host = host_and_port.removesuffix(f":{url.port}").strip("[]")
    return ["ssh", *options, "--", host, shlex.join(remote_command)]


class _SshConnection(urllib3.connection.HTTPConnection):
    """An HTTP connection whose socket leads to the stdin and stdout of an ssh process."""

    def __init__(self, *arguments: Any, command: list[str], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._command = command

    def connect(self) -> None:
        """Start ssh. It is ended when the socket is garbage-collected."""
        if not shutil.which("ssh"):
            raise ConnectionError("ssh is not installed")
        our_socket, ssh_socket = socket.socketpair()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        with ssh_socket:
            self._process = subprocess.Popen(
                [*_IGNORING_SIGINT, *self._command],
                stdin=ssh_socket.fileno(),
                stdout=ssh_socket.fileno(),
                stderr=self._stderr,
            )
        # `close` can't be the one to end ssh, since a response may still be read after it.
        weakref.finalize(our_socket, _end_ssh, self._process, self._stderr)
        our_socket.settimeout(self.timeout if isinstance(self.timeout, int | float) else None)
        self.sock = our_socket

    def getresponse(self) -> Any:
        """Return the response. If ssh hangs up instead, raise ConnectionError with the last lines that it printed."""
        # A failure closes the connection. Without this reference, that would end ssh before it has said why.
        held_socket = self.sock  # noqa: F841
        try:
            return super().getresponse()
        except ConnectionError as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_TIMEOUT)
            self._stderr.seek(0)
            lines = self._stderr.read().decode(errors="replace").strip().splitlines()
            raise ConnectionError("\n".join(lines[-_ERROR_LINES:]) or f"ssh hung up ({error})") from None


def _end_ssh(process: subprocess.Popen[bytes], stderr: IO[bytes]) -> None:
    process.kill()
    process.wait()
    stderr.close()


class _SshPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _SshConnection


class SshAdapter(requests.adapters.HTTPAdapter):
    """A transport for requests that goes through ssh. One serves every thread, as each new connection is a login."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._pool = _SshPool("localhost", maxsize=_IDLE_CONNECTIONS, command=ssh_command(address))

    def get_connection_with_tls_context(self, *_: Any, **__: Any) -> urllib3.HTTPConnectionPool:
        """Return the one pool, whatever the request."""
        return self._pool
