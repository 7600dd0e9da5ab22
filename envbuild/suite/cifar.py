"""CIFAR-10: finding it, knowing it for the official data by its hash, and cutting it to the size of one run."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import tarfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from envbuild.errors import InputError, MachineError
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.results.run import DataKind
from envbuild.util.cache import cache_dir
from envbuild.util.files import CHUNK, MOST_IN_MEMORY, fingerprint, sha256_file, write_text
from envbuild.util.progress import Progress

VARIABLE = "ENVBUILD_CIFAR10"
URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
SIZE = 170_052_171
RECORD = 1 + 3 * 32 * 32
HELD_OUT = 1000
LEAST = (1000, 200)  # training and test images; with fewer, the suite can't tell learning from luck
_BATCH = re.compile(r"(data_batch_\d|test_batch)\.bin")
_RETRY_AFTER = 24 * 3600


class Dataset:
    def __init__(self, source: Path | None = None, why: str = "") -> None:
        """With no source, the suite generates images, for the reason given."""
        self.source, self.why = source, why
        self.id = "generated"
        if source and source.is_dir():
            self.id = fingerprint([(path.name, sha256_file(path)) for path in _batch_files(source)])
        elif source:
            self.id = sha256_file(source)
        self.records = functools.cache(self._records)

    @property
    def kind(self) -> DataKind:
        return "generated" if self.source is None else "official" if self.id == SHA256 else "unofficial"

    @property
    def shortfall(self) -> str | None:
        """Why this data can't certify."""
        if self.kind == "generated":
            return f"training used generated images, because {self.why}"
        return f"{self.source} is not the official CIFAR-10 archive" if self.kind == "unofficial" else None

    def _records(self, images: int) -> tuple[bytes, bytes]:
        """Training and test records, drawn evenly in case a file is sorted by class."""
        assert self.source
        train: dict[str, bytes] = {}
        try:
            for name, content in self._batches(self.source):
                if len(content) % RECORD or max(content[::RECORD], default=0) > 9:
                    raise ValueError(f"{name} does not hold CIFAR-10 records")
                train[name] = _evenly(content, HELD_OUT if name.startswith("test") else images)
        except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
            raise _unusable(self.source, str(error).partition("\n")[0].rstrip(":")) from None
        test = train.pop("test_batch.bin", b"")
        records = _evenly(b"".join(train[name] for name in sorted(train)), images), test
        if any(len(part) < least * RECORD for part, least in zip(records, LEAST, strict=True)):
            why = "it needs {} images in data_batch_N.bin and {} in test_batch.bin".format(*LEAST)
            raise _unusable(self.source, why)
        return records

    def _batches(self, source: Path) -> Iterator[tuple[str, bytes]]:
        if source.is_dir():
            yield from ((path.name, path.read_bytes()) for path in _batch_files(source))
            return
        with source.open("rb") as stream:
            if _sha256(stream) != self.id:
                raise ValueError("it changed while envbuild was running")
            stream.seek(0)
            with tarfile.open(fileobj=stream) as archive:
                for member in archive:
                    name = member.name.rpartition("/")[2]
                    if member.isfile() and _BATCH.fullmatch(name) and (file := archive.extractfile(member)):
                        if member.size > MOST_IN_MEMORY:
                            raise ValueError(f"{name} is far larger than a batch")
                        yield name, file.read()


def _sha256(stream: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := stream.read(CHUNK):
        digest.update(block)
    return digest.hexdigest()


def _batch_files(folder: Path) -> list[Path]:
    paths = [*folder.glob("*.bin"), *folder.glob("cifar-10-batches-bin/*.bin")]
    return sorted(path for path in paths if _BATCH.fullmatch(path.name))


def _evenly(content: bytes, count: int) -> bytes:
    total = len(content) // RECORD
    if total <= count:
        return content
    starts = (place * total // count * RECORD for place in range(count))
    return b"".join(content[start : start + RECORD] for start in starts)


def _unusable(source: Path, why: str) -> InputError:
    hint = f"set {VARIABLE} to cifar-10-binary.tar.gz or the folder that it unpacks to, or unset it"
    return InputError(f"can't use {source} as CIFAR-10", why, hint)


def find_dataset(
    store: DownloadCache, progress: Progress, images: int, certifying: bool, download: bool = True
) -> Dataset:
    named = os.environ.get(VARIABLE, "").strip()
    if named == "generated":
        return Dataset(why=f"{VARIABLE} says so")
    if named:
        source = Path(named).expanduser()
        try:
            dataset = Dataset(source)
        except OSError as error:
            raise _unusable(source, error.strerror or str(error)) from None
        if dataset.kind != "official":
            dataset.records(images)  # bad data should stop the run now, not fail each cell later
        return dataset
    if store.path(SHA256).exists() and (dataset := Dataset(store.path(SHA256))).kind == "official":
        return dataset
    if store.offline or not download:
        return Dataset(why=f"CIFAR-10 is not in the cache ({VARIABLE} can name a copy)")
    return _download(store, progress, certifying)


def _download(store: DownloadCache, progress: Progress, certifying: bool) -> Dataset:
    """A run that can't certify anyway doesn't wait for the site more than once a day."""
    failure = cache_dir() / "cifar10-unreachable"
    if certifying or not failure.exists() or time.time() - failure.stat().st_mtime > _RETRY_AFTER:
        try:
            with progress.step("download CIFAR-10 (170 MB)", SIZE) as advance:
                return Dataset(store.fetch(URL, SHA256, advance, attempts=5 if certifying else 2))
        except MachineError as error:
            progress.say(f"{error.what}: {error.why}")
            write_text(failure, error.why)
    return Dataset(why=f"CIFAR-10 couldn't be downloaded ({VARIABLE} can name a copy)")
