"""Copies a base's layers from the engine into the cache, without what would differ between two builds of it."""

from __future__ import annotations

import contextlib
import json
import re
import tarfile
import tempfile
from collections.abc import Iterator
from typing import IO

import zstandard
from isal import igzip

from envbuild.engine import Engine
from envbuild.errors import MachineError
from envbuild.images.layers import Layer, keep_blocks, read_blocks
from envbuild.util import liveness
from envbuild.util.tar import END, MTIME
from envbuild.util.tar_header import BLOCK

# These are logs and caches that hold the time, and the places where an engine mounts its own files.
_VOLATILE = re.compile(
    r"var/log/(apt/.+|dpkg\.log|alternatives\.log|dnf.*\.log|hawkey\.log|yum\.log)|var/cache/ldconfig/aux-cache"
    r"|etc/(hosts|hostname|resolv\.conf|mtab)|\.dockerenv|(dev|proc|sys)(/.*)?"
)
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_GZIP_MAGIC = b"\x1f\x8b"


def keep_image_layers(engine: Engine, name: str, untouched: int) -> list[Layer]:
    """Export an image, store each of its layers in the cache, and return them from the bottom up.

    The lowest `untouched` layers stay as they are. The rest lose what would differ in another build.
    """
    layers = []
    with exported(engine, name) as (export, paths):
        for index, path in enumerate(paths):
            with decompressed(open_member(export, path)) as stream:
                blocks = read_blocks(stream) if index < untouched else _reproducible(stream)
                layers.append(keep_blocks(blocks))
    return layers


def keep_top_layer(engine: Engine, name: str, key: str) -> Layer:
    """Export an image, and store its top layer in the cache under a key, less what would differ in another build."""
    with exported(engine, name) as (export, paths), decompressed(open_member(export, paths[-1])) as stream:
        return keep_blocks(_reproducible(stream), key)


@contextlib.contextmanager
def exported(engine: Engine, name: str) -> Iterator[tuple[tarfile.TarFile, list[str]]]:
    """Export an image, and yield the archive with the paths of its layers from the bottom up."""
    layer_count = len(engine.existing(name).layers)
    with tempfile.TemporaryFile(dir=liveness.scratch()) as export_file:
        engine.save(name, export_file)
        export_file.seek(0)
        with tarfile.open(fileobj=export_file) as export:
            paths = json.load(open_member(export, "manifest.json"))[0]["Layers"]
            if len(paths) != layer_count:
                raise MachineError(f"the engine did not export {name} whole")
            yield export, paths


def open_member(export: tarfile.TarFile, path: str) -> IO[bytes]:
    """Open a file in an exported image, and raise MachineError if it is missing."""
    with contextlib.suppress(KeyError):
        if stream := export.extractfile(path):
            return stream
    raise MachineError(f"the engine's export lacks {path}")


def decompressed(stream: IO[bytes]) -> IO[bytes]:
    """Return a layer as a plain tar stream. The containerd store exports a layer in whatever form it got it."""
    start = stream.read(len(_ZSTD_MAGIC))
    stream.seek(0)
    if start == _ZSTD_MAGIC:
        return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
    if start.startswith(_GZIP_MAGIC):
        inflated: IO[bytes] = igzip.open(stream, "rb")  # type: ignore[no-untyped-call]
        return inflated
    return stream


def _reproducible(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield a tar stream again with one fixed time, no names of owners and none of the volatile files."""
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            if _VOLATILE.fullmatch(member.name):
                continue
            member.mtime = MTIME
            member.uname = ""
            member.gname = ""
            member.mode &= 0o7777
            member.pax_headers = {key: value for key, value in member.pax_headers.items() if ".xattr." in key}
            yield member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
            content = tar.extractfile(member) if member.isreg() else None
            if content:
                yield from read_blocks(content)
                yield bytes(-member.size % BLOCK)  # the padding up to a whole block
    yield END
