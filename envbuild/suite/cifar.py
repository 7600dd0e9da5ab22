"""Finds CIFAR-10, recognises the official archive by its hash, and cuts the data to the size of one run."""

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
RECORD = 1 + 3 * 32 * 32  # the bytes of a label and three colour planes
HELD_OUT = 1000

# With fewer images, the suite can't tell learning from luck.
LEAST_TRAINING_IMAGES = 1000
LEAST_TEST_IMAGES = 200

_HIGHEST_LABEL = 9
_BATCH = re.compile(r"(data_batch_\d|test_batch)\.bin")
_RETRY_AFTER_SECONDS = 24 * 3600


class Dataset:
    """The images that the cifar10 check trains on.

    `source` is an archive or a folder of batches. Without one the suite generates images, and `why` gives the reason.
    """

    def __init__(self, source: Path | None = None, why: str = "") -> None:
        self.source = source
        self.why = why
        self.id = "generated"
        if source and source.is_dir():
            self.id = fingerprint([(path.name, sha256_file(path)) for path in _batch_files(source)])
        elif source:
            self.id = sha256_file(source)
        self.records = functools.cache(self._records)

    @property
    def kind(self) -> DataKind:
        """Whether the data is the official archive, other files, or generated."""
        if self.source is None:
            return "generated"
        return "official" if self.id == SHA256 else "unofficial"

    @property
    def shortfall(self) -> str | None:
        """The reason why a run on this data can't certify, or None if it can."""
        if self.kind == "generated":
            return f"training used generated images, because {self.why}"
        if self.kind == "unofficial":
            return f"{self.source} is not the official CIFAR-10 archive"
        return None

    def _records(self, images: int) -> tuple[bytes, bytes]:
        """Return up to `images` training records, and the test records. Raise InputError if the data is unusable."""
        assert self.source
        samples: dict[str, bytes] = {}
        try:
            for name, content in self._batches(self.source):
                labels = content[::RECORD]
                if len(content) % RECORD or max(labels, default=0) > _HIGHEST_LABEL:
                    raise ValueError(f"{name} does not hold CIFAR-10 records")
                samples[name] = _sample_evenly(content, HELD_OUT if name.startswith("test") else images)
        except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
            first_line = str(error).partition("\n")[0]
            raise _unusable(self.source, first_line.rstrip(":")) from None
        test = samples.pop("test_batch.bin", b"")
        train = _sample_evenly(b"".join(samples[name] for name in sorted(samples)), images)
        if len(train) < LEAST_TRAINING_IMAGES * RECORD or len(test) < LEAST_TEST_IMAGES * RECORD:
            needed = f"{LEAST_TRAINING_IMAGES} images in data_batch_N.bin and {LEAST_TEST_IMAGES} in test_batch.bin"
            raise _unusable(self.source, f"it needs {needed}")
        return train, test

    def _batches(self, source: Path) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the content of each batch file. An archive has to be the one that `id` names."""
        if source.is_dir():
            yield from ((path.name, path.read_bytes()) for path in _batch_files(source))
            return
        with source.open("rb") as stream:
            if _sha256(stream) != self.id:
                raise ValueError("it changed while envbuild was running")
            stream.seek(0)
            yield from _batches_in_archive(stream)


def _batches_in_archive(stream: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each batch file in a tar archive."""
    with tarfile.open(fileobj=stream) as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if not (member.isfile() and _BATCH.fullmatch(name)):
                continue
            if file := archive.extractfile(member):
                if member.size > MOST_IN_MEMORY:
                    raise ValueError(f"{name} is far larger than a batch")
                yield name, file.read()


def _sha256(stream: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := stream.read(CHUNK):
        digest.update(block)
    return digest.hexdigest()


def _batch_files(folder: Path) -> list[Path]:
    """Return the batch files in a folder, or in the subfolder that the official archive unpacks to."""
    paths = [*folder.glob("*.bin"), *folder.glob("cifar-10-batches-bin/*.bin")]
    return sorted(path for path in paths if _BATCH.fullmatch(path.name))


def _sample_evenly(content: bytes, count: int) -> bytes:
    """Return up to `count` records at even intervals, in case the content is sorted by class."""
    total = len(content) // RECORD
    if total <= count:
        return content
    starts = (place * total // count * RECORD for place in range(count))
    return b"".join(content[start : start + RECORD] for start in starts)


def _unusable(source: Path, why: str) -> InputError:
    """Return the error for data that can't serve as CIFAR-10."""
    hint = f"set {VARIABLE} to cifar-10-binary.tar.gz or the folder that it unpacks to, or unset it"
    return InputError(f"can't use {source} as CIFAR-10", why, hint)


def find_dataset(
    store: DownloadCache, progress: Progress, images: int, certifying: bool, download: bool = True
) -> Dataset:
    """Return the data that ENVBUILD_CIFAR10 names, or else the official archive, or else generated images."""
    setting = os.environ.get(VARIABLE, "").strip()
    if setting == "generated":
        return Dataset(why=f"{VARIABLE} says so")
    if setting:
        return _users_dataset(Path(setting).expanduser(), images)
    if store.path(SHA256).exists():
        cached = Dataset(store.path(SHA256))
        if cached.kind == "official":
            return cached
    if store.offline or not download:
        return Dataset(why=f"CIFAR-10 is not in the cache ({VARIABLE} can name a copy)")
    return _download(store, progress, certifying)


def _users_dataset(source: Path, images: int) -> Dataset:
    """Return the data at a path that the user named. Raise InputError if it is unusable."""
    try:
        dataset = Dataset(source)
    except OSError as error:
        raise _unusable(source, error.strerror or str(error)) from None
    if dataset.kind != "official":
        dataset.records(images)  # bad data should stop envbuild now, not fail each cell later
    return dataset


def _download(store: DownloadCache, progress: Progress, certifying: bool) -> Dataset:
    """Download the official archive, and fall back to generated images if that fails.

    After a failure, a session that can't certify anyway doesn't wait for the site again for a day.
    """
    last_failure = cache_dir() / "cifar10-unreachable"
    if certifying or not last_failure.exists() or time.time() - last_failure.stat().st_mtime > _RETRY_AFTER_SECONDS:
        try:
            with progress.step("download CIFAR-10 (170 MB)", SIZE) as advance:
                return Dataset(store.fetch(URL, SHA256, advance, attempts=5 if certifying else 2))
        except MachineError as error:
            progress.say(f"{error.what}: {error.why}")
            write_text(last_failure, error.why)
    return Dataset(why=f"CIFAR-10 couldn't be downloaded ({VARIABLE} can name a copy)")
