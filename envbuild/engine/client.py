"""The connection to an engine, and what kind of engine it is."""

from __future__ import annotations

import functools
import os
import platform
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import docker
import requests.utils
from docker.constants import MINIMUM_DOCKER_API_VERSION

from envbuild.engine.endpoint import Endpoint, choose_endpoint, is_loopback
from envbuild.engine.faults import FAULTS, cause_of, check_refusal
from envbuild.engine.ssh import SshAdapter
from envbuild.errors import MachineError

T = TypeVar("T")
OWNER_LABEL = "org.envbuild.container"  # on containers and scaffolding; its value names the run
_GREETING = 20  # seconds; an engine that hangs isn't waited on for an hour
_PATIENCE = 3600  # seconds of silence; one large layer on a slow disk takes minutes


class Client:
    def __init__(self) -> None:
        self.endpoint = choose_endpoint()
        self._threads, self._stopped = threading.local(), False
        self._ssh = SshAdapter(self.endpoint.address) if self.endpoint.scheme == "ssh" else None
        try:
            version = self._connect(MINIMUM_DOCKER_API_VERSION, _GREETING).version(api_version=False)
            self._version: str = version["ApiVersion"]
            self.is_podman = "Podman" in str(version.get("Components"))
            self.info: Mapping[str, Any] = self.api.info()
        except (*FAULTS, OSError) as error:
            raise _unreachable(self.endpoint, cause_of(error)) from error
        except (KeyError, TypeError) as error:
            raise _unreachable(self.endpoint, "what answers there is not an engine") from error

    def _connect(self, version: str, timeout: int) -> Any:
        address = "unix:///ssh" if self._ssh else self.endpoint.address
        api = docker.APIClient(address, version, timeout, self.endpoint.tls or False)
        api.trust_env = False  # or REQUESTS_CA_BUNDLE would take the place of the engine's own authority
        api.hooks["response"].append(check_refusal)
        if self._ssh:
            api.mount("http+docker://", self._ssh)
        elif self.endpoint.scheme != "unix" and not is_loopback(address):
            api.proxies = requests.utils.get_environ_proxies(api.base_url)
        return api

    @property
    def api(self) -> Any:
        """The SDK's client closes connections that another thread is about to use, so each has its own."""
        if not hasattr(self._threads, "api"):
            self._threads.api = self._connect(self._version, _PATIENCE)
        return self._threads.api

    def _unless_stopped(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self._stopped:
                raise MachineError("the run was stopped")
            yield item

    @property
    def is_stopped(self) -> bool:
        """Whether an interrupt has made this client refuse all further work."""
        return self._stopped

    @property
    def is_local(self) -> bool:
        """A socket here may lead to a virtual machine, or be forwarded from another host."""
        same_kernel = self.info.get("KernelVersion") == platform.release()
        return self.endpoint.scheme == "unix" and same_kernel and "Docker Desktop" not in str(self.info)

    @functools.cached_property
    def uses_containerd(self) -> bool:
        return "io.containerd.snapshotter" in str(self.info.get("DriverStatus"))

    @property
    def identity(self) -> object:
        """What tells its store from another's. Podman makes up a new ID whenever it is asked."""
        return [self.info.get("Name"), self.info.get("DockerRootDir")] if self.is_podman else self.info.get("ID")

    @property
    def data_folder(self) -> Path | None:
        """Where images take up room, if that is on this machine."""
        return Path(self.info["DockerRootDir"]) if self.is_local and self.info.get("DockerRootDir") else None

    @property
    def proxies(self) -> dict[str, str]:
        """For builds and steps that use the network. Another machine can't reach one on this one's loopback."""
        here = self.is_local or self.info.get("Name") == platform.node()
        return self.endpoint.own_proxies() or {
            name: value
            for name, value in os.environ.items()
            if name.lower() == "no_proxy"
            or (name.lower() in ("http_proxy", "https_proxy") and (here or not is_loopback(value)))
        }

    def _network(self) -> str | None:
        return None if not self.proxies and self.api.networks(names=["bridge"]) else "host"


def marks(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    return {row["Id"]: (row.get("Labels") or {}).get(OWNER_LABEL, "") for row in rows}


def _unreachable(endpoint: Endpoint, cause: str) -> MachineError:
    if endpoint.scheme == "unix" and "Permission denied" in cause:
        hint = "sudo usermod -aG docker $USER, then log in again"
        return MachineError("this user may not use the Docker engine", f"permission was denied at {endpoint}", hint)
    if endpoint.scheme == "unix":
        hint = "start Docker, or set DOCKER_HOST. On Debian or Ubuntu: sudo apt-get install docker.io"
    elif endpoint.scheme == "ssh":
        hint = "see that ssh logs in there without asking anything, and that `docker version` works for that user"
    elif re.search("SSL|TLS|HTTPS|certificate", cause):
        hint = "check the context's ca, cert and key, or DOCKER_TLS_VERIFY and DOCKER_CERT_PATH with DOCKER_HOST"
    else:
        hint = "see that the engine listens there, and whether it wants TLS; `docker version` should fail alike"
    return MachineError("no Docker engine answers", f"{endpoint}: {cause}", hint)
