"""The Docker engine. No other module imports the docker SDK, and none sees its exceptions."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import os
import re
import tarfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import docker
import requests
import urllib3
from docker import auth, errors

from envbuild import running
from envbuild.errors import BuildError, EnvbuildError, MachineError
from envbuild.images.tar import Entry, archive, with_folders

T = TypeVar("T")
PLATFORM = "linux/amd64"
TOKEN_USER = "<token>"  # what Docker calls the user of a login that is an OAuth refresh token
OWNER_LABEL = "org.envbuild.container"  # on containers and scaffolding; its value names the run
# Exit codes that are no program's own doing: SIGHUP, SIGINT, SIGKILL, SIGTERM, and an engine that lost its container.
STOPPED = {129, 130, 137, 143, 255}
_FAULTS = (errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError, ConnectionError)
_DOCKERFILE = ".envbuild.Dockerfile"
_IGNORE = Entry.of_bytes(".dockerignore", f"{_DOCKERFILE}\n.dockerignore\n".encode())  # keeps them from `COPY .`
_PATIENCE = 3600  # seconds of silence; one large layer on a slow disk takes minutes
_MACHINE_FAULT = re.compile(
    r"no space left|quota exceeded|Temporary failure resolving|Could not resolve|Failed to fetch|Could not connect"
    r"|Failed to download metadata|OCI runtime|unexpected EOF|non-zero code: (137|143|255)|context canceled"
    r"|enough free space",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ImageInfo:
    id: str
    layers: tuple[str, ...]
    config: Mapping[str, Any]
    architecture: str
    pulled: bool  # a registry has had it
    tags: tuple[str, ...]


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


@contextlib.contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise MachineError(f"the engine couldn't {what}", str(getattr(error, "explanation", None) or error)) from error


def registry_login(host: str) -> tuple[str, str] | None:
    """What `docker login` stored for a registry."""
    with contextlib.suppress(errors.DockerException, OSError):
        found = {key.lower(): value for key, value in (auth.load_config().resolve_authconfig(host) or {}).items()}
        if found.get("identitytoken"):
            return TOKEN_USER, found["identitytoken"]
        if found.get("username"):
            return found["username"], found.get("password", "")
    return None


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


class Container:
    def __init__(self, api: Any, container_id: str) -> None:
        self.api, self.id = api, container_id

    def put(self, files: Iterable[bytes], folder: str = "/") -> None:
        with _asking("copy files into a container"):
            self.api.put_archive(self.id, folder, iter(files))

    def get(self, path: str, out: IO[bytes]) -> None:
        with _asking("copy files out of a container"):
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
        with _asking("start a container"):
            self.api.start(self.id)

    def follow(self, seconds: float, stdout: Callable[[bytes], object], stderr: IO[bytes]) -> Ending:
        """Wait for a started container, and kill it after `seconds`."""
        late = threading.Event()

        def kill() -> None:
            late.set()
            with contextlib.suppress(*_FAULTS):
                self.api.kill(self.id)

        timer = threading.Timer(seconds, kill)
        timer.daemon = True
        timer.start()
        try:
            with _asking("follow a container"):
                for block in self.api.logs(self.id, stdout=True, stderr=False, stream=True, follow=True):
                    stdout(block)
                code = self.api.wait(self.id)["StatusCode"]
                stderr.writelines(self.api.logs(self.id, stdout=False, stderr=True, stream=True, follow=False))
                return Ending(code, self.api.inspect_container(self.id)["State"]["OOMKilled"], late.is_set())
        finally:
            timer.cancel()


class Engine:
    def __init__(self) -> None:
        self._threads = threading.local()
        self._creating, self._stopped = threading.Lock(), False
        self._containers: set[str] = set()
        try:
            with contextlib.closing(docker.from_env(timeout=20)) as hasty:  # one that hangs isn't waited on for an hour
                self._version = hasty.api.api_version
            self.info: Mapping[str, Any] = self.api.info()
        except _FAULTS as error:
            raise _unreachable(error) from error

    @property
    def api(self) -> Any:
        """The SDK's client closes connections that another thread is about to use, so each has its own."""
        if not hasattr(self._threads, "api"):
            self._threads.api = docker.from_env(timeout=_PATIENCE, version=self._version).api
        return self._threads.api

    def stop(self) -> None:
        """Remove this object's containers, and make the threads that use it fail soon."""
        with self._creating:
            self._stopped = True
        for name in list(self._containers):
            self.remove_container(name)

    def _unless_stopped(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self._stopped:
                raise MachineError("the run was stopped")
            yield item

    @property
    def is_local(self) -> bool:
        return bool(self.api.base_url == "http+docker://localhost") and "Docker Desktop" not in str(self.info)

    @functools.cached_property
    def uses_containerd(self) -> bool:
        return "io.containerd.snapshotter" in str(self.info.get("DriverStatus"))

    @property
    def data_folder(self) -> Path | None:
        """Where images take up room, if that is on this machine."""
        return Path(self.info["DockerRootDir"]) if self.is_local and self.info.get("DockerRootDir") else None

    def image(self, name: str) -> ImageInfo | None:
        with _asking(f"look up {name}"):
            try:
                found = self.api.inspect_image(name)
            except errors.NotFound:
                return None
        layers = tuple(found["RootFS"].get("Layers") or ())
        config, pulled = found.get("Config") or {}, bool(found.get("RepoDigests"))
        tags = tuple(found.get("RepoTags") or ())
        return ImageInfo(found["Id"], layers, config, found.get("Architecture", ""), pulled, tags)

    def existing(self, name: str) -> ImageInfo:
        if image := self.image(name):
            return image
        raise MachineError(f"the image {name} has gone from the engine", hint="run again")

    def image_ids(self) -> set[str]:
        with _asking("list its images"):
            return set(self.api.images(quiet=True))

    def load(self, blocks: Iterable[bytes]) -> None:
        with _asking("load an image"):
            for event in self.api.load_image(self._unless_stopped(blocks), quiet=True):
                if "error" in event or "Error unpacking" in event.get("stream", ""):
                    raise MachineError("the engine couldn't load an image", event.get("error") or event["stream"])

    def save(self, name: str, out: IO[bytes]) -> None:
        with _asking(f"export {name}"):
            out.writelines(self.api.get_image(name))

    def _metadata(self, name: str) -> dict[str, bytes]:
        """The small files of `docker save`, by path. Nothing else gives an image's manifest and config as stored."""
        with _asking(f"export {name}"):
            stream = io.BufferedReader(_Blocks(self.api.get_image(name)))
            with tarfile.open(fileobj=stream, mode="r|") as tar:
                small = (member for member in tar if member.isfile() and member.size < 4 << 20)
                return {member.name: file.read() for member in small if (file := tar.extractfile(member))}

    def config_digest(self, image: ImageInfo) -> str:
        """The containerd store names an image by its manifest instead."""
        if not self.uses_containerd:
            return image.id
        files = self._metadata(image.id)
        return "sha256:" + hashlib.sha256(files[json.loads(files["manifest.json"])[0]["Config"]]).hexdigest()

    def pull(self, reference: str) -> None:
        with _asking(f"pull {reference}"):
            for event in self.api.pull(reference, stream=True, decode=True, platform=PLATFORM):
                if "error" in event:
                    raise MachineError(f"the engine couldn't pull {reference}", event["error"])

    def push(self, image: str, repository: str, tag: str) -> None:
        """The image must have another tag, as this one is only borrowed."""
        name = f"{repository}:{tag}"
        borrowed = self.image(name) is None
        self.tag(image, name)
        try:
            with _asking(f"push {name}"):
                for event in self.api.push(repository, tag, stream=True, decode=True):
                    if "error" in event:
                        hint = "docker login" if re.search("auth|denied", event["error"]) else "run again"
                        raise MachineError(f"the engine couldn't push {name}", event["error"], hint)
        finally:
            if borrowed:
                self.discard(name)

    def build(
        self,
        dockerfile: str,
        arguments: Mapping[str, str],
        tag: str,
        log: IO[bytes],
        network: bool,
        files: Sequence[Entry] = (),
    ) -> Mapping[str, Any]:
        """Returns the image's settings. It and each step on the way are marked as this run's scaffolding."""
        dockerfile = re.sub(r"(?m)^FROM .*", rf"\g<0>\nLABEL {OWNER_LABEL}={running.mark()}", dockerfile)
        context = with_folders([*files, Entry.of_bytes(_DOCKERFILE, dockerfile.encode()), _IGNORE], writable="-")
        proxies = _proxies()  # as build arguments, which Docker leaves out of the image and its history
        said: list[str] = []
        with _asking("build an image"):
            events = self.api.build(
                fileobj=archive(context),
                custom_context=True,
                dockerfile=_DOCKERFILE,
                buildargs={**arguments, **(proxies if network else {})},
                network_mode=self._network() if network else "none",
                tag=tag,
                nocache=True,
                rm=True,
                forcerm=True,
                decode=True,
            )
            for event in self._unless_stopped(events):
                said.append(event.get("stream") or event.get("error", ""))
                log.write(said[-1].encode())
                if "error" in event:
                    raise build_failure("".join(said[-200:]), "the Dockerfile did not build")
        config = self.existing(tag).config
        return {**config, "Labels": {key: it for key, it in config["Labels"].items() if key != OWNER_LABEL}}

    def _network(self) -> str | None:
        return None if not _proxies() and self.api.networks(names=["bridge"]) else "host"

    def tag(self, image: str, name: str) -> None:
        with _asking(f"tag {name}"):
            self.api.tag(image, *name.rsplit(":", 1), force=True)

    def discard(self, name: str) -> None:
        """Remove a tag that was only scaffolding. Failing to is not worth a cell."""
        with contextlib.suppress(*_FAULTS):
            self.api.remove_image(name)

    def remove(self, name: str) -> None:
        with _asking(f"remove {name}"), contextlib.suppress(errors.NotFound):
            self.api.remove_image(name)

    def remove_container(self, name: str) -> None:
        """If the engine doesn't answer, a later run finds the container by its label."""
        with contextlib.suppress(*_FAULTS):
            self.api.remove_container(name, force=True, v=True)

    def has_others_containers(self, image: str) -> bool:
        """Whether anyone but envbuild has a container of it."""
        with _asking("list its containers"):
            rows = self.api.containers(all=True)
        return any(row["ImageID"] == image and OWNER_LABEL not in (row.get("Labels") or ()) for row in rows)

    def marked_containers(self) -> dict[str, str]:
        """Each one's id, and the mark of the run that made it."""
        with _asking("list its containers"):
            return _marks(self.api.containers(all=True, filters={"label": OWNER_LABEL}))

    def marked_images(self) -> dict[str, str]:
        """The same for scaffolding, newest first."""
        with _asking("list its images"):
            return _marks(self.api.images(filters={"label": OWNER_LABEL}))

    @contextlib.contextmanager
    def container(self, launch: Launch) -> Iterator[Container]:
        """Created but not started, with no network unless it asks, and removed whatever happens."""
        name = f"envbuild-{os.urandom(6).hex()}"
        try:
            with self._creating, _asking("create a container"):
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
                        **(_proxies() if launch.network else {}),
                        **launch.environment,
                        **launch.gpus.environment,
                    },
                    labels={OWNER_LABEL: running.mark()},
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


def _marks(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    return {row["Id"]: (row.get("Labels") or {}).get(OWNER_LABEL, "") for row in rows}


def _proxies() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k.lower() in ("http_proxy", "https_proxy", "no_proxy")}


def build_failure(output: str, what: str) -> EnvbuildError:
    lines = [line for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines() if line.strip()]
    telling = [line for line in lines if re.match(r"E: |error: |Error: |\S+ (fatal )?error: ", line)] or lines[-3:]
    kind = MachineError if _MACHINE_FAULT.search(output) else BuildError
    return kind(what, "\n".join(line[:300] for line in telling[-4:]))


def _unreachable(error: Exception) -> MachineError:
    where = os.environ.get("DOCKER_HOST", "its usual socket")
    if "Permission denied" in str(error):
        hint = "sudo usermod -aG docker $USER, then log in again"
        return MachineError("this user may not use the Docker engine", f"permission was denied at {where}", hint)
    hint = "start Docker, or set DOCKER_HOST. On Debian or Ubuntu: sudo apt-get install docker.io"
    cause = re.findall(r"No such file or directory|Connection refused|timed out", str(error))
    return MachineError("no Docker engine answers", f"{where}: {cause[0] if cause else error}", hint)
