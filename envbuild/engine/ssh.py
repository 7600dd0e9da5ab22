"""An engine behind the user's own ssh client, reached as the docker CLI reaches it.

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

_IDLE = 32  # connections kept for the next request
# Ctrl-C reaches the whole process group, and the connections are needed to remove containers after it.
_DEAF = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh"]


def ssh_command(address: str) -> list[str]:
    url = urlsplit(address)
    user, port = ["-l", unquote(url.username)] if url.username else [], ["-p", str(url.port)] if url.port else []
    there = ["docker", *(["--host", f"unix://{url.path}"] if url.path.strip("/") else []), "system", "dial-stdio"]
    host = url.netloc.rpartition("@")[2].removesuffix(f":{url.port}").strip("[]")  # `hostname` would lose its case
    return ["ssh", "-T", *user, *port, "--", host, shlex.join(there)]


class _Connection(urllib3.connection.HTTPConnection):
    def __init__(self, *arguments: Any, command: list[str], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._command = command

    def connect(self) -> None:
        if not shutil.which("ssh"):
            raise ConnectionError("ssh is not installed")
        ours, theirs = socket.socketpair()
        said = self._said = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._ssh = subprocess.Popen(
                [*_DEAF, *self._command], stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=said
            )
        weakref.finalize(ours, _end, self._ssh, said)  # not in `close`, after which a response may still be read
        ours.settimeout(self.timeout if isinstance(self.timeout, int | float) else None)
        self.sock = ours

    def getresponse(self) -> Any:
        held = self.sock  # noqa: F841  # a failure closes the connection, and ssh has yet to say why
        try:
            return super().getresponse()
        except ConnectionError as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._ssh.wait(2)
            self._said.seek(0)
            lines = self._said.read().decode(errors="replace").strip().splitlines()
            raise ConnectionError("\n".join(lines[-3:]) or f"ssh hung up ({error})") from None


def _end(ssh: subprocess.Popen[bytes], said: IO[bytes]) -> None:
    ssh.kill()
    ssh.wait()
    said.close()


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class SshAdapter(requests.adapters.HTTPAdapter):
    """One serves every thread, as each new connection is a login."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._pool = _Pool("localhost", maxsize=_IDLE, command=ssh_command(address))

    def get_connection_with_tls_context(self, *_: Any, **__: Any) -> urllib3.HTTPConnectionPool:
        return self._pool
