"""Creates, follows and removes containers."""

from __future__ import annotations

import contextlib
import io
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from envbuild.engine.client import OWNER_LABEL, Client, marks_by_id, stopped_error
from envbuild.engine.faults import SDK_ERRORS, engine_call
from envbuild.errors import MachineError
from envbuild.util import liveness
from envbuild.util.tar import Entry, archive

# Exit codes that are no program's own doing: SIGHUP, SIGINT, SIGKILL, SIGTERM, and an engine that lost its container.
STOPPED = {129, 130, 137, 143, 255}
_DISK_PROBE_SIZE = 4 << 20  # bytes
_SHARED_MEMORY_SIZE = 1 << 30  # bytes


@dataclass(frozen=True)
class Gpus:
    """What a container must be created with to get its GPUs, or to be sure of none."""

    environment: Mapping[str, str]
    runtime: str | None = None
    request: Mapping[str, Any] | None = None  # a device request, in the form of the engine's API


NO_GPUS = Gpus({"NVIDIA_VISIBLE_DEVICES": "void"})


@dataclass(frozen=True)
class Launch:
    """The settings of a container. By default it runs as root, with no GPU, network or memory limit."""

    image: str
    command: Sequence[str]  # It takes the place of the image's entrypoint too.
    user: str = "0:0"
    gpus: Gpus = NO_GPUS
    memory: int | None = None  # bytes, swap included
    environment: Mapping[str, str] = field(default_factory=dict)
    network: bool = False
    uses_localhost: bool = True  # If not, the engine sets up no network at all, and the container starts twice as fast.


@dataclass(frozen=True)
class Ending:
    """How a container's command ended."""

    code: int
    out_of_memory: bool
    timed_out: bool


class Container:
    """A container that has been created. `Engine.container` makes one, and removes it afterwards."""

    def __init__(self, api: Any, container_id: str) -> None:
        self.api = api
        self.id = container_id

    def put(self, files: Iterable[bytes], folder: str = "/") -> None:
        """Unpack a tar stream into a folder of the container."""
        with engine_call("copy files into a container"):
            self.api.put_archive(self.id, folder, iter(files))

    def get(self, path: str, out: IO[bytes]) -> None:
        """Write a file or folder of the container to `out`, as a tar archive."""
        with engine_call("copy files out of a container"):
            blocks, _status = self.api.get_archive(self.id, path)
            out.writelines(blocks)

    def has_room(self) -> bool:
        """Tell whether the engine's disk has room left, by writing a file into the container.

        An engine whose disk is full loses what its containers print, so a failure there may show no cause.
        """
        try:
            self.put(archive([Entry.of_bytes("envbuild-room", bytes(_DISK_PROBE_SIZE))]))
        except MachineError as error:
            return not re.search("no space left|quota exceeded", error.why, re.IGNORECASE)
        return True

    def require_room(self) -> None:
        """Raise MachineError if the engine's disk is full."""
        if not self.has_room():
            raise MachineError("the engine's disk is full", "No space left on device", "envbuild prune")

    def start(self) -> None:
        with engine_call("start a container"):
            self.api.start(self.id)

    def _logs(self, *, stdout: bool, stderr: bool, follow: bool) -> Iterable[bytes]:
        """Return the container's output as a stream that raises if the connection breaks."""
        wrapper = self.api.logs(self.id, stream=True, stdout=stdout, stderr=stderr, follow=follow)
        # The SDK's wrapper takes a broken connection for the end of the output, so the stream inside it is used.
        blocks: Iterable[bytes] = getattr(wrapper, "_stream", wrapper)
        return blocks

    def _stdout_from(self, offset: int) -> Iterator[bytes]:
        """Yield what an ended container has printed to stdout, less so many bytes at the start."""
        for block in self._logs(stdout=True, stderr=False, follow=False):
            if len(block) > offset:
                yield block[offset:]
            offset = max(0, offset - len(block))

    def follow(self, seconds: float, stdout: Callable[[bytes], object], stderr: IO[bytes]) -> Ending:
        """Wait for a started container to end, and kill it after `seconds`.

        `stdout` is called with each block as it is printed. `stderr` is written once the container has ended.
        """
        timed_out = threading.Event()

        def kill() -> None:
            timed_out.set()
            with contextlib.suppress(*SDK_ERRORS):
                self.api.kill(self.id)

        timer = threading.Timer(seconds, kill)
        timer.daemon = True
        timer.start()
        try:
            with engine_call("follow a container"):
                followed_size = 0
                for block in self._logs(stdout=True, stderr=False, follow=True):
                    stdout(block)
                    followed_size += len(block)
                code = self.api.wait(self.id)["StatusCode"]
                # Docker 20.10 may end that stream before a last line that has no line break.
                for block in self._stdout_from(followed_size):
                    stdout(block)
                stderr.writelines(self._logs(stdout=False, stderr=True, follow=False))
                state = self.api.inspect_container(self.id)["State"]
                return Ending(code, out_of_memory=state["OOMKilled"], timed_out=timed_out.is_set())
        finally:
            timer.cancel()


class ContainerCalls(Client):
    """The part of `Engine` that deals with containers."""

    def __init__(self) -> None:
        super().__init__()
        self._creation_lock = threading.Lock()  # With it, `stop` can't miss a container that is being created.
        self._container_names: set[str] = set()

    def stop(self) -> None:
        """Remove this object's containers, and make the threads that use it fail soon."""
        with self._creation_lock:
            self._stopped = True
        for name in list(self._container_names):
            self.remove_container(name)

    def remove_container(self, name: str) -> None:
        """Remove a container, running or not. If that fails, a later session finds the container by its label."""
        with contextlib.suppress(*SDK_ERRORS):
            self.api.remove_container(name, force=True, v=True)

    def has_others_containers(self, image: str) -> bool:
        """Tell whether anyone but envbuild has a container of the image with this id."""
        with engine_call("list its containers"):
            containers = self.api.containers(all=True)
        of_image = [container for container in containers if container["ImageID"] == image]
        return any(OWNER_LABEL not in (container.get("Labels") or ()) for container in of_image)

    def marked_containers(self) -> dict[str, str]:
        """Return the ids of envbuild's containers, each with the mark of the session that made it."""
        with engine_call("list its containers"):
            return marks_by_id(self.api.containers(all=True, filters={"label": OWNER_LABEL}))

    @contextlib.contextmanager
    def container(self, launch: Launch) -> Iterator[Container]:
        """Create a container without starting it, and remove it when the block ends, whatever happens."""
        name = f"envbuild-{os.urandom(6).hex()}"
        try:
            with self._creation_lock, engine_call("create a container"):
                if self._stopped:
                    raise stopped_error()
                self._container_names.add(name)
                container_id = self._create(name, launch)
            yield Container(self.api, container_id)
        finally:
            self.remove_container(name)
            self._container_names.discard(name)

    def _create(self, name: str, launch: Launch) -> str:
        """Create a container that is marked as this session's, and return its id."""
        host_config = self.api.create_host_config(
            network_mode=self._network_mode() if launch.network else "none",
            shm_size=_SHARED_MEMORY_SIZE,
            runtime=launch.gpus.runtime,
            device_requests=[dict(launch.gpus.request)] if launch.gpus.request else None,
            mem_limit=launch.memory,
            memswap_limit=launch.memory,
            log_config={"Type": "json-file", "Config": {"max-size": "100m", "mode": "blocking"}},
        )
        proxies = self.proxies if launch.network else {}
        created = self.api.create_container(
            launch.image,
            entrypoint=list(launch.command[:1]),
            command=list(launch.command[1:]),
            user=launch.user,
            environment={**proxies, **launch.environment, **launch.gpus.environment},
            labels={OWNER_LABEL: liveness.mark()},
            healthcheck={"Test": ["NONE"]},
            name=name,
            # With no network any other name doesn't resolve, and JAX's Gloo crashes.
            hostname=None if launch.network else "localhost",
            network_disabled=not (launch.network or launch.uses_localhost),
            host_config=host_config,
            use_config_proxy=False,
        )
        container_id: str = created["Id"]
        return container_id

    def output(self, launch: Launch, seconds: float = 120, files: Iterable[bytes] | None = None) -> tuple[int, str]:
        """Run a short command, and return its exit code and its stdout followed by its stderr.

        `files` is a tar stream that is unpacked in the container first.
        """
        output = io.BytesIO()
        with self.container(launch) as container:
            if files:
                container.put(files)
            container.start()
            ending = container.follow(seconds, output.write, output)
            if not output.getvalue():
                container.require_room()
        return ending.code, output.getvalue().decode(errors="replace")
