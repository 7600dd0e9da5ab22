"""Finds envbuild's own folders, writes files safely, and hashes files and values."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = ["tomllib"]

CHUNK = 1 << 20
MOST_UNPACKED = 16_000_000_000  # of one wheel or conda package
MOST_IN_MEMORY = 64_000_000  # of a file in one that has to be read whole, such as METADATA


def config_home() -> Path:
    """Return the folder of the user's settings, as XDG defines it."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def shipped(name: str) -> Path:
    """Return the folder `dockerfiles` or `smoke`. It is inside an installed package, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "share" / name
    return installed if installed.is_dir() else package.parent / name


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all. One that is checked before each use need not be `durable`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text so that the file appears whole or not at all."""
    with replacing(path) as stream:
        stream.write(text.encode())


def write_record(path: Path, value: object) -> None:
    """Store a JSON value in the cache, with a checksum that shows any damage."""
    with replacing(path, durable=False) as stream:
        stream.write(canonical_json([value, fingerprint(value)]))


def read_record(path: Path) -> Any:
    """Return what `write_record` stored, or None if it is missing or damaged and has to be made again."""
    try:
        value, checksum = json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError):
        return None
    return value if checksum == fingerprint(value) else None


def chunks(path: Path) -> Iterator[bytes]:
    """Yield a file's bytes, a megabyte at a time."""
    with path.open("rb") as stream:
        while block := stream.read(CHUNK):
            yield block


def sha256_file(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    digest = hashlib.sha256()
    for block in chunks(path):
        digest.update(block)
    return digest.hexdigest()


def canonical_json(value: object) -> bytes:
    """Return JSON that has the same bytes for equal values."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def fingerprint(*parts: object) -> str:
    """Return a hash of some JSON values. Their order counts."""
    return hashlib.sha256(canonical_json(parts)).hexdigest()


def fingerprint_folder(folder: Path) -> str:
    """Return a hash of the names and the contents of a folder's files."""
    return fingerprint([(str(path.relative_to(folder)), sha256_file(path)) for path in source_files(folder)])


def source_files(folder: Path) -> list[Path]:
    """List the files under a folder in order, without Python's bytecode."""
    return sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)


def human_size(size: float) -> str:
    """Return a number of bytes in the unit that suits it, as in "3.8 GB"."""
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    if size >= 1e6:
        return f"{size / 1e6:.0f} MB"
    return f"{size / 1e3:.0f} kB"
