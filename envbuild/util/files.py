"""Where envbuild keeps things, and the few ways in which it reads and writes them."""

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
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def shipped(name: str) -> Path:
    """`dockerfiles` or `smoke`: inside the package when installed from a wheel, beside it in a checkout."""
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
    with replacing(path) as stream:
        stream.write(text.encode())


def write_record(path: Path, value: object) -> None:
    """A note in the cache, with a checksum that shows any damage."""
    with replacing(path, durable=False) as stream:
        stream.write(canonical_json([value, fingerprint(value)]))


def read_record(path: Path) -> Any:
    """What the cache holds there, or None if it is missing or damaged and has to be made again."""
    try:
        value, checksum = json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError):
        return None
    return value if checksum == fingerprint(value) else None


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while block := stream.read(CHUNK):
            yield block


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    for block in chunks(path):
        digest.update(block)
    return digest.hexdigest()


def canonical_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(canonical_json(parts)).hexdigest()


def fingerprint_folder(folder: Path) -> str:
    return fingerprint([(str(path.relative_to(folder)), sha256_file(path)) for path in source_files(folder)])


def source_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)


def human_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
