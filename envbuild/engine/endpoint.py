"""Chooses the engine to talk to, by the docker CLI's rules.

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

DEFAULT_ADDRESS = "unix:///var/run/docker.sock"
_PLAIN_PORT = 2375
_TLS_PORT = 2376
_ADDRESS_HINT = "give unix:///PATH, tcp://HOST[:PORT] or ssh://[USER@]HOST[:PORT][/SOCKET]"


@dataclass(frozen=True)
class Endpoint:
    """Where an engine listens, and how the connection to it is secured."""

    address: str
    origin: str = ""  # the variable or context that gave the address, for messages
    tls: TLSConfig | None = None

    @property
    def scheme(self) -> str:
        return self.address.partition("://")[0].removeprefix("http+")

    def __str__(self) -> str:
        return f"{self.address} (from {self.origin})" if self.origin else self.address

    def configured_proxies(self) -> dict[str, str]:
        """Return the proxy variables that Docker's config gives the containers of this very engine."""
        by_address = _docker_config().get("proxies") or {}
        settings: Any = by_address.get(self.address) or {}
        variables = ProxyConfig.from_dict(settings).get_environment()
        return {name: str(value) for name, value in variables.items()}


def choose_endpoint() -> Endpoint:
    """Return the endpoint that DOCKER_HOST gives, or else that of the chosen context, or else the default socket."""
    if host := os.environ.get("DOCKER_HOST"):
        return _with_tls_from_environment(host, origin="DOCKER_HOST")
    context = os.environ.get("DOCKER_CONTEXT")
    origin = "DOCKER_CONTEXT"
    if not context:
        context = _docker_config().get("currentContext")
        origin = f"currentContext in {_docker_folder() / 'config.json'}"
    if context and context != "default":
        return _context_endpoint(str(context), origin)
    return _with_tls_from_environment(DEFAULT_ADDRESS, origin="")


def is_loopback(address: str) -> bool:
    """Tell whether a URL, or a host with an optional port, names the loopback interface."""
    url = address if "://" in address else f"//{address}"
    with contextlib.suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def _docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def _docker_config() -> dict[str, Any]:
    return _read_json_object(_docker_folder() / "config.json")


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if the file is unreadable or holds anything else."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def _with_tls_from_environment(address: str, origin: str) -> Endpoint:
    """Return the endpoint at an address, secured as DOCKER_TLS, DOCKER_TLS_VERIFY and DOCKER_CERT_PATH ask."""
    verify = bool(os.environ.get("DOCKER_TLS_VERIFY"))
    uses_tls = verify or bool(os.environ.get("DOCKER_TLS"))
    tls_folder = Path(os.environ.get("DOCKER_CERT_PATH") or _docker_folder())
    endpoint = _make_endpoint(address, origin, tls_folder if uses_tls else None, verify)
    if endpoint.tls and verify and not endpoint.tls.ca_cert:
        hint = "set DOCKER_CERT_PATH to the folder with ca.pem, cert.pem and key.pem"
        raise MachineError(f"can't verify the engine at {endpoint}", f"{tls_folder / 'ca.pem'} is missing", hint)
    return endpoint


def _context_endpoint(name: str, origin: str) -> Endpoint:
    """Return the endpoint of a Docker context. `origin` is the setting that named the context."""
    store = _docker_folder() / "contexts"
    meta_file = store / "meta" / get_context_id(name) / "meta.json"
    tls_folder = store / "tls" / get_context_id(name) / "docker"
    hint = "pick one from `docker context ls`"
    if not os.path.exists(meta_file):
        known_names = [str(_read_json_object(path).get("Name")) for path in store.glob("meta/*/meta.json")]
        why = f"{origin} names it, and {store} lacks it{did_you_mean(name, known_names)}"
        raise MachineError(f"there is no Docker context {name!r}", why, hint)
    try:
        settings = _read_json_object(meta_file)["Endpoints"]["docker"]
        address = settings["Host"].strip()
        verify = not settings.get("SkipTLSVerify")
    except (KeyError, TypeError, AttributeError) as error:
        raise MachineError(f"can't use the Docker context {name!r}", f"{meta_file} gives no address", hint) from error
    uses_tls = not verify or any(tls_folder.glob("*.pem"))
    return _make_endpoint(address, f"the context {name}", tls_folder if uses_tls else None, verify)


def _make_endpoint(address: str, origin: str, tls_folder: Path | None, verify: bool) -> Endpoint:
    """Check an address, fill in its scheme and port, and return its endpoint. Without `tls_folder` it has no TLS."""
    address = address.strip()
    if "://" not in address:
        address = f"tcp://{address}"
    try:
        url = urlsplit(address)
        if url.scheme == "tcp" and url.port is None and url.netloc:
            port = _TLS_PORT if tls_folder else _PLAIN_PORT
            address = url._replace(netloc=f"{url.netloc}:{port}").geturl()
        if url.scheme != "ssh":
            parse_host(address)
        elif url.hostname:
            parse_host(url._replace(path="").geturl())  # The SDK refuses a socket's path here, which the CLI allows.
        else:
            raise ValueError("no host")
    except (ValueError, errors.DockerException) as error:
        raise MachineError("can't read the engine's address", str(Endpoint(address, origin)), _ADDRESS_HINT) from error
    if tls_folder and url.scheme in ("tcp", "https"):
        return Endpoint(address, origin, _tls_config(tls_folder, verify))
    return Endpoint(address, origin)


def _tls_config(folder: Path, verify: bool) -> TLSConfig:
    """Return TLS settings from whichever of ca.pem, cert.pem and key.pem are in a folder."""

    def path_if_present(name: str) -> str | None:
        return str(folder / name) if os.path.isfile(folder / name) else None

    certificate = path_if_present("cert.pem")
    key = path_if_present("key.pem")
    client_cert = (certificate, key) if certificate and key else None
    return TLSConfig(client_cert=client_cert, ca_cert=path_if_present("ca.pem"), verify=verify)
