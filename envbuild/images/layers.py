"""Reads and stores layers in their two forms: a plain tar stream for an engine, and gzip for a registry.

Equal files give equal bytes in both forms.
"""

from __future__ import annotations

import errno
import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import installer
from isal import igzip

from envbuild.images import PREFIX
from envbuild.images.chained import chained
from envbuild.images.wheel import wheel_entries
from envbuild.images.zip_members import zip_entries
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.util import liveness
from envbuild.util.cache import cache_dir
from envbuild.util.files import CHUNK, chunks, read_record, sha256_file, write_record
from envbuild.util.tar import Entry, archive, archive_size, with_folders

LAYOUT = 1  # Raise it with any change that gives other bytes for the same files.
_GZIP_WBITS = 16 + zlib.MAX_WBITS  # This asks zlib for a gzip header and trailer.


@dataclass(frozen=True)
class Digests:
    """The digest and size of a layer in each of its forms. The names of the fields are stored in the cache."""

    digest: str
    size: int
    gzip_digest: str
    gzip_size: int
    installer: str | None = None  # the version of `installer`, which writes the scripts in a layer of wheels


class _Hasher:
    """Takes the digest and size of a stream as it goes by."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.size = 0

    def pass_through(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the blocks unchanged, adding each to the digest and the size."""
        for block in blocks:
            self._hash.update(block)
            self.size += len(block)
            yield block

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"


def layers_folder() -> Path:
    return cache_dir() / "layers"


@dataclass(frozen=True)
class Bytecode:
    """A reference to the zip of one wheel's bytecode in the cache."""

    key: str  # a hash of the wheel, the Python and the script that compiles

    @property
    def path(self) -> Path:
        return cache_dir() / "bytecode" / f"{self.key}.zip"

    def note_checksum(self) -> None:
        """Record the zip as it is now, so that later damage shows."""
        write_record(self.path.with_suffix(".json"), sha256_file(self.path))

    def is_kept(self) -> bool:
        """Tell whether the cache has the zip undamaged. This reads the whole file."""
        return self.path.exists() and read_record(self.path.with_suffix(".json")) == sha256_file(self.path)


@dataclass(frozen=True)
class Layer:
    """A reference to one layer of an image. The names of the fields are stored in blueprints.

    A layer of wheels is never stored: it is read straight from the downloads, and from their bytecode, each time. Any
    other layer is *kept* in the cache as a gzip file.
    """

    key: str  # its name in the cache: a hash of its inputs or of its content
    estimate: int = 0  # about how many bytes it has, uncompressed
    wheels: tuple[tuple[str, str], ...] = ()  # the sha256 and file name of each wheel
    sources: tuple[str, ...] = ()  # the sha256 of each download that it is made from
    bytecode: tuple[str, ...] = ()  # the key of each wheel's bytecode, if the layer holds that too

    @property
    def path(self) -> Path:
        """Return the path of a kept layer's gzip file."""
        return layers_folder() / f"{self.key}.tar.gz"

    @property
    def record(self) -> Path:
        """Return the path of the file that holds the layer's digests."""
        return layers_folder() / f"{self.key}.json"

    @property
    def digests(self) -> Digests | None:
        """Return the layer's digests, or None until it has been written out once, in this session or an earlier one.

        Digests that were taken with another version of `installer` don't count.
        """
        record = read_record(self.record)
        if record and record["installer"] in (None, installer.__version__):
            return Digests(**record)
        return None

    def is_present(self) -> bool:
        """Tell, without reading them, whether the cache has the files that were made for the layer."""
        if self.wheels:
            return all(Bytecode(key).path.exists() for key in self.bytecode)
        return self.path.exists() and self.digests is not None

    def is_kept(self) -> bool:
        """Tell whether the cache has an undamaged gzip file of the layer. This reads the whole file."""
        digests = self.digests
        if digests is None or not self.path.exists():
            return False
        return digests.gzip_digest == f"sha256:{sha256_file(self.path)}"

    def is_untouched(self) -> bool:
        """Tell from its size and time, without reading it, whether the gzip file is as its digests found it."""
        digests = self.digests
        try:
            status = self.path.stat()
            recorded_at = self.record.stat().st_mtime_ns
        except FileNotFoundError:
            return False
        return digests is not None and status.st_size == digests.gzip_size and status.st_mtime_ns <= recorded_at

    def is_at_hand(self, store: DownloadCache) -> bool:
        """Tell whether the cache holds, undamaged, all that the layer is read from."""
        if self.wheels:
            has_wheels = all(store.has(sha256) for sha256, _filename in self.wheels)
            return has_wheels and all(Bytecode(key).is_kept() for key in self.bytecode)
        return self.is_kept()

    def plain(self) -> tuple[int, Iterable[bytes]]:
        """Return the size and the blocks of the tar stream. Reading a layer of wheels to its end notes its digests."""
        if self.wheels:
            entries = self._wheel_entries()
            return archive_size(entries), self._archive_and_note_digests(entries)
        digests = self.digests
        if digests is None:
            raise FileNotFoundError(errno.ENOENT, "it has gone from the cache", str(self.record))
        return digests.size, self._inflate_kept_file()

    def gzipped(self) -> Iterable[bytes]:
        """Return the blocks of the gzip stream."""
        return chained(self._wheel_entries()) if self.wheels else chunks(self.path)

    def _wheel_entries(self) -> list[Entry]:
        """Return the files and folders that installing the layer's wheels would make."""
        entries = []
        for sha256, filename in self.wheels:
            entries += wheel_entries(DownloadCache.path(sha256), filename)
        for key in self.bytecode:
            entries += zip_entries(Bytecode(key).path)
        return with_folders(entries, writable=PREFIX)

    def _inflate_kept_file(self) -> Iterator[bytes]:
        with igzip.open(self.path, "rb") as stream:  # type: ignore[no-untyped-call]
            yield from read_blocks(stream)

    def _archive_and_note_digests(self, entries: list[Entry]) -> Iterator[bytes]:
        """Yield the tar stream, and then store the digests of both forms unless the cache has them already.

        Both digests come from the same entries, so what a registry gets is what the engine tested.
        """
        plain = _Hasher()
        yield from plain.pass_through(archive(entries))
        stored = self.digests
        if stored and stored.digest == plain.digest:
            return
        gzipped = _Hasher()
        for _ in gzipped.pass_through(chained(entries)):
            pass
        digests = Digests(plain.digest, plain.size, gzipped.digest, gzipped.size, installer.__version__)
        write_record(self.record, asdict(digests))


def keep(key: str, entries: Iterable[Entry]) -> Layer:
    """Store files in the cache as the layer with this key, and return it."""
    return keep_blocks(archive(with_folders(entries, writable=PREFIX)), key)


def keep_blocks(blocks: Iterable[bytes], key: str | None = None) -> Layer:
    """Store a tar stream in the cache as a layer, and return it. By default its key is its digest."""
    plain = _Hasher()
    gzipped = _Hasher()
    draft = liveness.scratch() / f"{os.urandom(6).hex()}.tar.gz"
    try:
        with draft.open("wb") as out:
            compressed_blocks = _compress(plain.pass_through(blocks))
            out.writelines(gzipped.pass_through(compressed_blocks))
        if key is None:
            key = plain.digest.removeprefix("sha256:")
        layer = Layer(key, estimate=plain.size)
        layers_folder().mkdir(exist_ok=True)
        draft.replace(layer.path)
    finally:
        draft.unlink(missing_ok=True)
    write_record(layer.record, asdict(Digests(plain.digest, plain.size, gzipped.digest, gzipped.size)))
    return layer


def empty_layer() -> Layer:
    """Return a layer that has just enough for an engine to create a container."""
    layer = Layer("empty")
    if layer.is_kept():
        return layer
    return keep(layer.key, [Entry("etc", mode=0o755), Entry("proc", mode=0o755)])


def read_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Return the rest of an open file as an iterator of blocks."""
    return iter(lambda: stream.read(CHUNK), b"")


def _compress(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield a stream as gzip. This uses zlib: isal is faster, but its output may differ between processors."""
    compressor = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_GZIP_WBITS)
    yield from map(compressor.compress, blocks)
    yield compressor.flush()
