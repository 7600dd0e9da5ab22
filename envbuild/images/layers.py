"""A layer in its two forms: plain for an engine, gzip for a registry. Equal files give equal bytes in both."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import installer
from isal import igzip

from envbuild.images import PREFIX
from envbuild.images.chained import chained
from envbuild.images.wheel import wheel_entries
from envbuild.lock.downloads.cache import Store
from envbuild.util import liveness
from envbuild.util.cache import cache_dir
from envbuild.util.files import CHUNK, chunks, read_record, sha256_file, write_record
from envbuild.util.tar import Entry, archive, archive_size, with_folders

LAYOUT = 1  # raise it with any change that gives other bytes for the same files
Content = tuple[int, Iterable[bytes]]


@dataclass(frozen=True)
class Digests:
    digest: str
    size: int
    gzip_digest: str
    gzip_size: int
    installer: str | None = None  # its release, which writes the scripts in a layer of wheels


class _Tally:
    def __init__(self) -> None:
        self._hash, self.size = hashlib.sha256(), 0

    def passing(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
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
class Layer:
    """Read straight from downloaded wheels or, if it has none, from a file that the cache keeps."""

    key: str
    estimate: int = 0
    wheels: tuple[tuple[str, str], ...] = ()  # sha256 and file name
    sources: tuple[str, ...] = ()  # the sha256 of each download that it is made from

    @property
    def path(self) -> Path:
        return layers_folder() / f"{self.key}.tar.gz"

    @property
    def record(self) -> Path:
        return layers_folder() / f"{self.key}.json"

    @property
    def digests(self) -> Digests | None:
        """Known once the layer has been written out, in this run or an earlier one."""
        noted = read_record(self.record)
        return Digests(**noted) if noted and noted["installer"] in (None, installer.__version__) else None

    def is_kept(self) -> bool:
        known = self.digests
        return bool(known and self.path.exists() and known.gzip_digest == f"sha256:{sha256_file(self.path)}")

    def is_at_hand(self, store: Store) -> bool:
        """Whether the cache holds, undamaged, all that it is read from."""
        return all(store.has(sha256) for sha256, _ in self.wheels) if self.wheels else self.is_kept()

    def plain(self) -> Content:
        if self.wheels:
            entries = self._entries()
            return archive_size(entries), self._noting(entries)
        known = self.digests
        if known is None:
            raise FileNotFoundError(2, "it has gone from the cache", str(self.record))
        return known.size, self._inflated()

    def gzipped(self) -> Iterable[bytes]:
        return chained(self._entries()) if self.wheels else chunks(self.path)

    def _entries(self) -> list[Entry]:
        entries = (entry for sha256, name in self.wheels for entry in wheel_entries(Store.path(sha256), name))
        return with_folders(entries, writable=PREFIX)

    def _inflated(self) -> Iterator[bytes]:
        with igzip.open(self.path, "rb") as stream:  # type: ignore[no-untyped-call]
            yield from iter(lambda: stream.read(CHUNK), b"")

    def _noting(self, entries: list[Entry]) -> Iterator[bytes]:
        """Both digests come from the same entries, so what a registry gets is what the engine tested."""
        plain, packed = _Tally(), _Tally()
        yield from plain.passing(archive(entries))
        if not (known := self.digests) or known.digest != plain.digest:
            for _ in packed.passing(chained(entries)):
                pass
            noted = Digests(plain.digest, plain.size, packed.digest, packed.size, installer.__version__)
            write_record(self.record, asdict(noted))


def keep(key: str, entries: Iterable[Entry]) -> Layer:
    return keep_blocks(archive(with_folders(entries, writable=PREFIX)), lambda digest: key)


def empty_layer() -> Layer:
    """Just enough for an engine to create a container."""
    layer = Layer("empty")
    return layer if layer.is_kept() else keep(layer.key, [Entry("etc", mode=0o755), Entry("proc", mode=0o755)])


def keep_blocks(blocks: Iterable[bytes], key_of: Callable[[str], str] = lambda digest: digest[7:]) -> Layer:
    """Store a tar stream that can't be read straight from a download. By default its key is its digest."""
    plain, packed, draft = _Tally(), _Tally(), liveness.scratch() / f"{os.urandom(6).hex()}.tar.gz"
    try:
        with draft.open("wb") as out:
            out.writelines(packed.passing(_compressed(plain.passing(blocks))))
        layer = Layer(key_of(plain.digest), plain.size)
        layers_folder().mkdir(exist_ok=True)
        draft.replace(layer.path)
    finally:
        draft.unlink(missing_ok=True)
    write_record(layer.record, asdict(Digests(plain.digest, plain.size, packed.digest, packed.size)))
    return layer


def _compressed(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """With zlib: isal is faster, but its output may differ between processors."""
    deflater = zlib.compressobj(1, wbits=31)
    yield from map(deflater.compress, blocks)
    yield deflater.flush()
