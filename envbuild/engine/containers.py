"""Containers: creating, following and removing them."""

from __future__ import annotations

import contextlib
import io
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from envbuild.engine.client import OWNER_LABEL, Client, marks
from envbuild.engine.faults import FAULTS, asking
from envbuild.errors import MachineError
from envbuild.util import liveness
from envbuild.util.tar import Entry, archive

# Exit codes that are no program's own doing: SIGHUP, SIGINT, SIGKILL, SIGTERM, and an engine that lost its container.
STOPPED = {129, 130, 137, 143, 255}


@dataclass(frozen=True)
class Gpus:
    """What a container must be created with to get its GPUs, or to be sure of none."""

    environment: Mapping[str, str]
    runtime: str | None = None
    request: Mapping[str, Any] | None = None


NO_GPUS = Gpus({"NVIDIA_VISIBLE_DEVICES": "void"})


@dataclass(frozen=True)
class Launch:
    image: str
    command: Sequence[str]
    user: str = "0:0"
    gpus: Gpus = NO_GPUS
    memory: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    network: bool = False


@dataclass(frozen=True)
class Ending:
    code: int
    out_of_memory: bool
    timed_out: bool


class Container:
    def __init__(self, api: Any, container_id: str) -> None:
        self.api, self.id = api, container_id

    def put(self, files: Iterable[bytes], folder: str = "/") -> None:
        with asking("copy files into a container"):
            self.api.put_archive(self.id, folder, iter(files))

    def get(self, path: str, out: IO[bytes]) -> None:
        with asking("copy files out of a container"):
            out.writelines(self.api.get_archive(self.id, path)[0])

    def has_room(self) -> bool:
        """An engine whose disk is full loses what its containers print, so a failure there may show no cause."""
        try:
            self.put(archive([Entry.of_bytes("envbuild-room", bytes(4 << 20))]))
        except MachineError as error:
            return not re.search("no space left|quota exceeded", error.why, re.IGNORECASE)
        return True

    def require_room(self) -> None:
        if not self.has_room():
            raise MachineError("the engine's disk is full", "No space left on device", "envbuild prune")

    def start(self) -> None:
        with asking("start a container"):
            self.api.start(self.id)

    def _logs(self, **which: bool) -> Iterable[bytes]:
        """The SDK's wrapper takes a broken connection for the end of the output."""
        wrapped = self.api.logs(self.id, stream=True, **which)
        blocks: Iterable[bytes] = getattr(wrapped, "_stream", wrapped)
        return blocks

    def follow(self, seconds: float, stdout: Callable[[bytes], object], stderr: IO[bytes]) -> Ending:
        """Wait for a started container, and kill it after `seconds`."""
        late = threading.Event()

        def kill() -> None:
            late.set()
            with contextlib.suppress(*FAULTS):
                self.api.kill(self.id)

        timer = threading.Timer(seconds, kill)
        timer.daemon = True
        timer.start()
        try:
            with asking("follow a container"):
                for block in self._logs(stdout=True, stderr=False, follow=True):
                    stdout(block)
                code = self.api.wait(self.id)["StatusCode"]
                stderr.writelines(self._logs(stdout=False, stderr=True, follow=False))
                return Ending(code, self.api.inspect_container(self.id)["State"]["OOMKilled"], late.is_set())
        finally:
            timer.cancel()


class ContainerCalls(Client):
    def __init__(self) -> None:
        super().__init__()
        self._creating = threading.Lock()
        self._containers: set[str] = set()

    def stop(self) -> None:
        """Remove this object's containers, and make the threads that use it fail soon."""
        with self._creating:
            self._stopped = True
        for name in list(self._containers):
            self.remove_container(name)

    def remove_container(self, name: str) -> None:
        """If the engine doesn't answer, a later run finds the container by its label."""
        with contextlib.suppress(*FAULTS):
            self.api.remove_container(name, force=True, v=True)

    def has_others_containers(self, image: str) -> bool:
        """Whether anyone but envbuild has a container of it."""
        with asking("list its containers"):
            rows = self.api.containers(all=True)
        return any(row["ImageID"] == image and OWNER_LABEL not in (row.get("Labels") or ()) for row in rows)

    def marked_containers(self) -> dict[str, str]:
        """Each one's id, and the mark of the run that made it."""
        with asking("list its containers"):
            return marks(self.api.containers(all=True, filters={"label": OWNER_LABEL}))

    @contextlib.contextmanager
    def container(self, launch: Launch) -> Iterator[Container]:
        """Created but not started, with no network unless it asks, and removed whatever happens."""
        name = f"envbuild-{os.urandom(6).hex()}"
        try:
            with self._creating, asking("create a container"):
                self._containers.update(self._unless_stopped([name]))
                host = self.api.create_host_config(
                    network_mode=self._network() if launch.network else "none",
                    shm_size=1 << 30,
                    runtime=launch.gpus.runtime,
                    device_requests=[dict(launch.gpus.request)] if launch.gpus.request else None,
                    mem_limit=launch.memory,
                    memswap_limit=launch.memory,
                    log_config={"Type": "json-file", "Config": {"max-size": "100m", "mode": "blocking"}},
                )
                created = self.api.create_container(
                    launch.image,
                    entrypoint=list(launch.command[:1]),
                    command=list(launch.command[1:]),
                    user=launch.user,
                    environment={
                        **(self.proxies if launch.network else {}),
                        **launch.environment,
                        **launch.gpus.environment,
                    },
                    labels={OWNER_LABEL: liveness.mark()},
                    healthcheck={"Test": ["NONE"]},
                    name=name,
                    # With no network any other name doesn't resolve, and JAX's Gloo crashes.
                    hostname=None if launch.network else "localhost",
                    host_config=host,
                    use_config_proxy=False,
                )
            yield Container(self.api, created["Id"])
        finally:
            self.remove_container(name)
            self._containers.discard(name)

    def output(self, launch: Launch, seconds: float = 120, files: Iterable[bytes] | None = None) -> tuple[int, str]:
        """Run a short command. Returns its exit code, and its stdout followed by its stderr."""
        said = io.BytesIO()
        with self.container(launch) as container:
            if files:
                container.put(files)
            container.start()
            ending = container.follow(seconds, said.write, said)
            if not said.getvalue():
                container.require_room()
        return ending.code, said.getvalue().decode(errors="replace")
