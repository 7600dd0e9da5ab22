"""The base: built by Docker once, then kept in the cache as layers, so that every engine gets the same one."""

from __future__ import annotations

import contextlib
import json
import re
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import zstandard
from isal import igzip

from envbuild.config.values import BOOTSTRAP
from envbuild.engine import Engine
from envbuild.errors import BuildError, EnvbuildError, MachineError
from envbuild.images import bootstrap, render
from envbuild.images.blueprint import Blueprint, find_blueprint
from envbuild.images.layers import Layer, keep_blocks
from envbuild.images.loader import Built, Loader, scaffold_name
from envbuild.lock.file import Lock
from envbuild.solver.image import ImageSettings
from envbuild.solver.model import Cell
from envbuild.util import liveness
from envbuild.util.files import CHUNK, chunks, fingerprint
from envbuild.util.progress import Progress
from envbuild.util.tar import BLOCK, END, MTIME
from envbuild.util.versions import dotted, ver

BASES = "envbuild-base"
# Logs and caches that hold the time, and the places where an engine mounts its own files.
_VOLATILE = re.compile(
    r"var/log/(apt/.+|dpkg\.log|alternatives\.log|dnf.*\.log|hawkey\.log|yum\.log)|var/cache/ldconfig/aux-cache"
    r"|etc/(hosts|hostname|resolv\.conf|mtab)|\.dockerenv|(dev|proc|sys)(/.*)?"
)


def base_key(image: ImageSettings, lock: Lock) -> str:
    return "base-" + fingerprint(render.base_dockerfile(image, lock), lock.refreshed.get(image.base))


def check_base_stack(cell: Cell, config: Mapping[str, Any]) -> None:
    """An image made from nvidia/cuda, under whatever name, states its CUDA and cuDNN in its variables."""
    stack, variables = cell.chosen, dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
    wanted = [("CUDA", variables.get("CUDA_VERSION"), stack.cuda.version)]
    if stack.cudnn:
        wanted.append(
            ("cuDNN", variables.get("NV_CUDNN_VERSION") or variables.get("CUDNN_VERSION"), stack.cudnn.version)
        )
    for title, has, own in wanted:
        if own and (found := re.match(r"\d+\.\d+", has or "")) and ver(found[0]) != own[:2]:
            why = f"the cell has {dotted(own[:3])}, and programs could load either"
            hint = f'set {title.lower()} = "{found[0]}", or take a base without it'
            raise BuildError(f"{stack.image.base} brings {title} {has}", why, hint)


class Bases:
    def __init__(self, engine: Engine, loader: Loader, lock: Lock, progress: Progress, offline: bool) -> None:
        self.engine, self.loader, self.lock, self.progress, self.offline = engine, loader, lock, progress, offline
        self._made: dict[str, tuple[Blueprint, Built] | EnvbuildError] = {}

    def blueprint(self, image: ImageSettings) -> Blueprint | None:
        return find_blueprint(base_key(image, self.lock))

    def check_prerequisites(self, image: ImageSettings) -> None:
        """Raises if it is plain that this base can't be made here."""
        suite, stamp = image.base.removeprefix(BOOTSTRAP), self.lock.refreshed.get(image.base)
        if self.blueprint(image):
            return
        if suite != image.base and not bootstrap.can_bootstrap(suite, stamp):
            raise bootstrap.no_mmdebstrap(suite)
        self._check_offline(image)

    def _check_offline(self, image: ImageSettings) -> None:
        if not self.offline:
            return
        if image.base.startswith(BOOTSTRAP):
            at_hand = bootstrap.is_cached(image.base.removeprefix(BOOTSTRAP), self.lock.refreshed.get(image.base))
        else:
            at_hand = self.engine.image(render.parent_of(image, self.lock)) is not None
        if image.compilers or image.apt or not at_hand:
            why = "it is not in the cache, and making it needs the network"
            raise MachineError(f"can't make the base from {image.base}", why, "run once without --offline")

    def get(self, image: ImageSettings, log: IO[bytes]) -> tuple[Blueprint, Built]:
        """Tried once in a run."""
        key = base_key(image, self.lock)
        if key not in self._made:
            try:
                self._made[key] = self._get(key, image, log)
            except EnvbuildError as error:
                self._made[key] = error
        if isinstance(made := self._made[key], EnvbuildError):
            raise made
        return made

    def _get(self, key: str, image: ImageSettings, log: IO[bytes]) -> tuple[Blueprint, Built]:
        blueprint = find_blueprint(key)
        built = self.loader.find(blueprint)
        if not (blueprint and all(layer.is_kept() for layer in blueprint.layers)):
            if blueprint and built:  # the engine's copy mends the cache
                self._keep_layers(built.id, len(built.layers))
            else:
                with self.progress.step(f"build the base from {image.base}"):
                    blueprint = self._build(image, log)
                blueprint.save(key)
        return blueprint, built or self.loader.load(f"{BASES}:{key[5:17]}", blueprint.layers, blueprint.config)

    def _build(self, image: ImageSettings, log: IO[bytes]) -> Blueprint:
        parent, tag = self.engine.existing(self._parent(image, log)), scaffold_name()
        if parent.architecture != image.platform.oci:
            raise BuildError(f"{image.base} is for {parent.architecture}", f"the cell is for {image.platform.docker}")
        try:
            config = self.engine.build(render.base_dockerfile(image, self.lock), {}, tag, log, not self.offline)
            return Blueprint.of(self._keep_layers(tag, len(parent.layers)), config)
        finally:
            self.engine.discard(tag)

    def _parent(self, image: ImageSettings, log: IO[bytes]) -> str:
        parent, suite = render.parent_of(image, self.lock), image.base.removeprefix(BOOTSTRAP)
        self._check_offline(image)
        if suite != image.base:
            rootfs = bootstrap.rootfs(suite, log, self.lock.refreshed.get(image.base))
            self.loader.load(parent, [keep_blocks(chunks(rootfs))], {"Cmd": ["bash"]})
        elif self.engine.image(parent):
            pass
        elif self.lock.bases[image.base].local:
            hint = "put it in a registry, or take the present one with `envbuild lock --update base`"
            raise MachineError(f"this engine lacks the local image that {image.base} was locked to", hint=hint)
        else:
            self.engine.pull(parent)
        return parent

    def _keep_layers(self, name: str, untouched: int) -> list[Layer]:
        """The lowest `untouched` layers stay as they are. The rest lose what would differ in another build."""
        count = len(self.engine.existing(name).layers)
        with tempfile.TemporaryFile(dir=liveness.scratch()) as saved:
            self.engine.save(name, saved)
            saved.seek(0)
            with tarfile.open(fileobj=saved) as tar:
                paths = json.load(_member(tar, "manifest.json"))[0]["Layers"]
                if len(paths) != count:
                    raise MachineError(f"the engine did not export {name} whole")
                layers = []
                for place, path in enumerate(paths):
                    with _plain(_member(tar, path)) as stream:
                        blocks = _blocks(stream) if place < untouched else _timeless(stream)
                        layers.append(keep_blocks(blocks))
                return layers


def _member(tar: tarfile.TarFile, path: str) -> IO[bytes]:
    with contextlib.suppress(KeyError):
        if stream := tar.extractfile(path):
            return stream
    raise MachineError(f"the engine's export lacks {path}")


def _plain(stream: IO[bytes]) -> IO[bytes]:
    """The containerd store exports a layer in whatever form it got it."""
    start = stream.read(4)
    stream.seek(0)
    if start == b"\x28\xb5\x2f\xfd":
        return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
    return igzip.open(stream, "rb") if start[:2] == b"\x1f\x8b" else stream  # type: ignore[no-untyped-call]


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK), b"")


def _timeless(stream: IO[bytes]) -> Iterator[bytes]:
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            if _VOLATILE.fullmatch(member.name):
                continue
            member.mtime, member.uname, member.gname, member.mode = MTIME, "", "", member.mode & 0o7777
            member.pax_headers = {key: it for key, it in member.pax_headers.items() if ".xattr." in key}
            yield member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
            if member.isreg() and (content := tar.extractfile(member)):
                yield from _blocks(content)
                yield bytes(-member.size % BLOCK)
    yield END
