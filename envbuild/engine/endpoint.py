"""Which engine is meant, by the docker CLI's rules.

The SDK's own choice takes the local engine for a context that it can't find, finds none before there is a config.json,
and drops TLS from a context that has no client certificate.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from docker import errors
from docker.context.config import get_context_id
from docker.tls import TLSConfig
from docker.utils import parse_host
from docker.utils.proxy import ProxyConfig

from envbuild.errors import MachineError, did_you_mean

USUAL = "unix:///var/run/docker.sock"
_FORMS = "give unix:///PATH, tcp://HOST[:PORT] or ssh://[USER@]HOST[:PORT][/SOCKET]"


@dataclass(frozen=True)
class Endpoint:
    address: str
    origin: str = ""  # what chose it
    tls: TLSConfig | None = None

    @property
    def scheme(self) -> str:
        return self.address.partition("://")[0].removeprefix("http+")

    def __str__(self) -> str:
        return f"{self.address} (from {self.origin})" if self.origin else self.address

    def own_proxies(self) -> dict[str, str]:
        """The variables that Docker's config gives the containers of this very engine."""
        entry: Any = (_config().get("proxies") or {}).get(self.address) or {}
        return {name: str(value) for name, value in ProxyConfig.from_dict(entry).get_environment().items()}


def choose_endpoint() -> Endpoint:
    host, name, origin = os.environ.get("DOCKER_HOST"), os.environ.get("DOCKER_CONTEXT"), "DOCKER_CONTEXT"
    if not host and not name:
        name, origin = _config().get("currentContext"), f"currentContext in {_folder() / 'config.json'}"
    if not host and name and name != "default":
        return _of_context(str(name), origin)
    verify, files = bool(os.environ.get("DOCKER_TLS_VERIFY")), Path(os.environ.get("DOCKER_CERT_PATH") or _folder())
    secure = verify or bool(os.environ.get("DOCKER_TLS"))
    endpoint = _endpoint(host or USUAL, "DOCKER_HOST" if host else "", files if secure else None, verify)
    if endpoint.tls and verify and not endpoint.tls.ca_cert:
        hint = "set DOCKER_CERT_PATH to the folder with ca.pem, cert.pem and key.pem"
        raise MachineError(f"can't verify the engine at {endpoint}", f"{files / 'ca.pem'} is missing", hint)
    return endpoint


def is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        host = urlsplit(address if "://" in address else f"//{address}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def _folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def _read(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def _config() -> dict[str, Any]:
    return _read(_folder() / "config.json")


def _of_context(name: str, origin: str) -> Endpoint:
    store, hint = _folder() / "contexts", "pick one from `docker context ls`"
    meta, files = store / "meta" / get_context_id(name) / "meta.json", store / "tls" / get_context_id(name) / "docker"
    if not os.path.exists(meta):
        known = [str(_read(path).get("Name")) for path in store.glob("meta/*/meta.json")]
        why = f"{origin} names it, and {store} lacks it{did_you_mean(name, known)}"
        raise MachineError(f"there is no Docker context {name!r}", why, hint)
    try:
        entry = _read(meta)["Endpoints"]["docker"]
        address, verify = entry["Host"].strip(), not entry.get("SkipTLSVerify")
    except (KeyError, TypeError, AttributeError) as error:
        raise MachineError(f"can't use the Docker context {name!r}", f"{meta} gives no address", hint) from error
    secure = not verify or any(files.glob("*.pem"))
    return _endpoint(address, f"the context {name}", files if secure else None, verify)


def _endpoint(address: str, origin: str, files: Path | None, verify: bool) -> Endpoint:
    """`files` is the folder of TLS files, if TLS is wanted."""
    address = address.strip() if "://" in address else f"tcp://{address.strip()}"
    try:
        url = urlsplit(address)
        if url.scheme == "tcp" and url.port is None and url.netloc:
            address = url._replace(netloc=f"{url.netloc}:{2376 if files else 2375}").geturl()
        if url.scheme == "ssh" and not url.hostname:
            raise ValueError("no host")
        parse_host(url._replace(path="").geturl() if url.scheme == "ssh" else address)
    except (ValueError, errors.DockerException) as error:
        raise MachineError("can't read the engine's address", str(Endpoint(address, origin)), _FORMS) from error
    if not files or url.scheme not in ("tcp", "https"):
        return Endpoint(address, origin)
    ca, cert, key = (str(it) if os.path.isfile(it := files / f"{name}.pem") else None for name in ("ca", "cert", "key"))
    return Endpoint(address, origin, TLSConfig((cert, key) if cert and key else None, ca, verify))
