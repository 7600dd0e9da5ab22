"""Turns CIFAR-10's binary archive or folder into one file of training records and one of test records."""

from __future__ import annotations

import hashlib
import os
import re
import tarfile
import zlib
from pathlib import Path

from smoke.plan import BadPlan

OFFICIAL_SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_BATCH = re.compile(r"(data_batch_\d|test_batch)\.bin")


def _batches(source: Path) -> dict[str, bytes]:
    """Return the content of each batch file in a folder or a tar archive, by its name."""
    if source.is_dir():
        paths = [*source.glob("cifar-10-batches-bin/*.bin"), *source.glob("*.bin")]
        return {path.name: path.read_bytes() for path in paths if _BATCH.fullmatch(path.name)}
    batches = {}
    with tarfile.open(source) as archive:
        for member in archive:
            name = os.path.basename(member.name)
            file = archive.extractfile(member) if member.isfile() and _BATCH.fullmatch(name) else None
            if file:
                batches[name] = file.read()
    return batches


def unpack(source: str, folder: str) -> tuple[str, str, str]:
    """Write the training file and the test file into a folder. Return their paths and the kind of data."""
    path = Path(source)
    try:
        official = path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == OFFICIAL_SHA256
        batches = _batches(path)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise BadPlan(f"can't read CIFAR-10 from {source}: {error}") from error
    held_out = batches.pop("test_batch.bin", None)
    if not held_out or not batches:
        raise BadPlan(f"{source} lacks data_batch_1.bin or test_batch.bin; use the binary version of CIFAR-10")
    train = Path(folder, "train.bin")
    test = Path(folder, "test.bin")
    train.write_bytes(b"".join(batches[name] for name in sorted(batches)))
    test.write_bytes(held_out)
    return str(train), str(test), "official" if official else "unofficial"
