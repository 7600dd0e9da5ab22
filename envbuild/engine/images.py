"""Images: looking them up, moving them in and out, and building them."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from docker import errors

from envbuild.catalog.platform import AMD64
from envbuild.engine.client import OWNER_LABEL, Client, marks
from envbuild.engine.faults import FAULTS, asking, build_failure
from envbuild.errors import MachineError
from envbuild.util import liveness
from envbuild.util.tar import Entry, archive, with_folders

_DOCKERFILE = ".envbuild.Dockerfile"
_IGNORE = Entry.of_bytes(".dockerignore", f"{_DOCKERFILE}\n.dockerignore\n".encode())  # keeps them from `COPY .`


@dataclass(frozen=True)
class ImageInfo:
    id: str
    layers: tuple[str, ...]
    config: Mapping[str, Any]
    architecture: str
    pulled: bool  # a registry has had it
    tags: tuple[str, ...]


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


class ImageCalls(Client):
    def image(self, name: str) -> ImageInfo | None:
        with asking(f"look up {name}"):
            try:
                found = self.api.inspect_image(name)
            except errors.NotFound:
                return None
        layers = tuple(found["RootFS"].get("Layers") or ())
        config, digests = found.get("Config") or {}, found.get("RepoDigests") or ()
        # Podman writes names in full, and gives a digest under localhost/ to what `podman build` made.
        pulled = any(not (self.is_podman and it.startswith("localhost/")) for it in digests)
        tags = tuple(re.sub(r"^docker\.io/(library/)?", "", it) for it in found.get("RepoTags") or ())
        return ImageInfo(found["Id"], layers, config, found.get("Architecture", ""), pulled, tags)

    def existing(self, name: str) -> ImageInfo:
        if image := self.image(name):
            return image
        raise MachineError(f"the image {name} has gone from the engine", hint="run again")

    def image_ids(self) -> set[str]:
        with asking("list its images"):
            return set(self.api.images(quiet=True))

    def load(self, blocks: Iterable[bytes]) -> None:
        with asking("load an image"):
            for event in self.api.load_image(self._unless_stopped(blocks), quiet=True):
                if "error" in event or "Error unpacking" in event.get("stream", ""):
                    raise MachineError("the engine couldn't load an image", event.get("error") or event["stream"])

    def save(self, name: str, out: IO[bytes]) -> None:
        with asking(f"export {name}"):
            out.writelines(self.api.get_image(name))

    def _metadata(self, name: str) -> dict[str, bytes]:
        """The small files of `docker save`, by path. Nothing else gives an image's manifest and config as stored."""
        with asking(f"export {name}"):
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
        with asking(f"pull {reference}"):
            for event in self.api.pull(reference, stream=True, decode=True, platform=AMD64.docker):
                if "error" in event:
                    raise MachineError(f"the engine couldn't pull {reference}", event["error"])

    def push(self, image: str, repository: str, tag: str) -> None:
        """The image must have another tag, as this one is only borrowed."""
        name = f"{repository}:{tag}"
        borrowed = self.image(name) is None
        self.tag(image, name)
        try:
            with asking(f"push {name}"):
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
        dockerfile = re.sub(r"(?m)^FROM .*", rf"\g<0>\nLABEL {OWNER_LABEL}={liveness.mark()}", dockerfile)
        context = with_folders([*files, Entry.of_bytes(_DOCKERFILE, dockerfile.encode()), _IGNORE])
        proxies = self.proxies  # as build arguments, which Docker leaves out of the image and its history
        cut_off = "NetworkDisabled" if self.is_podman else "none"  # Podman takes a word it doesn't know for its default
        said: list[str] = []
        with asking("build an image"):
            events = self.api.build(
                fileobj=archive(context),
                custom_context=True,
                dockerfile=_DOCKERFILE,
                buildargs={**arguments, **(proxies if network else {})},
                network_mode=self._network() if network else cut_off,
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

    def tag(self, image: str, name: str) -> None:
        with asking(f"tag {name}"):
            self.api.tag(image, *name.rsplit(":", 1), force=True)

    def discard(self, name: str) -> None:
        """Remove a tag that was only scaffolding. Failing to is not worth a cell."""
        with contextlib.suppress(*FAULTS):
            self.api.remove_image(name)

    def remove(self, name: str) -> None:
        with asking(f"remove {name}"), contextlib.suppress(errors.NotFound):
            self.api.remove_image(name)

    def marked_images(self) -> dict[str, str]:
        """The scaffolding's ids, newest first, each with the mark of the run that made it."""
        with asking("list its images"):
            return marks(self.api.images(filters={"label": OWNER_LABEL}))
