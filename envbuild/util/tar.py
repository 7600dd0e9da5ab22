"""Writes tar streams that depend on nothing but their entries: no clock, owner, umask or order of discovery."""

from __future__ import annotations

import functools
import hashlib
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from envbuild.util.files import chunks
from envbuild.util.tar_header import BLOCK, tar_header

END = bytes(2 * BLOCK)
# A socket's buffer takes most of a block of this size, so the engine reads one while the next is made.
STREAM_BLOCK = 256 * 1024
# 1980-01-02. Zip files, and so wheels built in the image, can't hold an earlier time in every zone.
MTIME = 315619200


@dataclass(frozen=True, slots=True)
class Deflated:
    """A file's content in the compressed form in which a zip archive holds it."""

    crc32: int
    read: Callable[[], Iterable[bytes]]


@dataclass(frozen=True, slots=True)
class Entry:
    """A member of an archive. It is a file if it has `read`, a link if it has `link`, and otherwise a folder."""

    path: str  # without a leading slash
    size: int = 0
    read: Callable[[], Iterable[bytes]] | None = None
    mode: int = 0o644
    link: str | None = None
    deflated: Deflated | None = None
    owner: int = 0  # its uid, and its gid too
    _header: bytes = field(default=b"", init=False, compare=False, repr=False)

    @classmethod
    def of_bytes(cls, path: str, data: bytes, mode: int = 0o644) -> Entry:
        """Return a file with this content."""
        return cls(path, len(data), lambda: [data], mode)

    @classmethod
    def of_file(cls, path: str, file: Path) -> Entry:
        """Return a file whose content is read from disk once it is needed."""
        status = file.stat()
        return cls(path, status.st_size, functools.partial(chunks, file), file_mode(status.st_mode))

    def sha256(self) -> str:
        """Return the hash of the entry's content."""
        digest = hashlib.sha256()
        for block in self.read() if self.read else ():
            digest.update(block)
        return digest.hexdigest()

    def header(self) -> bytes:
        """Return the entry's tar header. It is made once: a layer needs it three times."""
        if not self._header:
            object.__setattr__(self, "_header", self._new_header())
        return self._header

    def _new_header(self) -> bytes:
        if self.link is not None:
            return tar_header(self.path, tarfile.SYMTYPE, self.size, 0o777, self.owner, MTIME, self.link)
        kind = tarfile.REGTYPE if self.read else tarfile.DIRTYPE
        return tar_header(self.path, kind, self.size, self.mode, self.owner, MTIME)


def file_mode(mode: int) -> int:
    """Reduce a file's mode to whether it is executable, so that no umask shows in an archive."""
    return 0o755 if mode & 0o111 else 0o644


def with_folders(entries: Iterable[Entry], writable: str | None = None) -> list[Entry]:
    """Sort entries, and add their parent folders.

    Folders under `writable` are open to all, so that any uid can `pip install`.
    """
    by_path = {entry.path: entry for entry in entries}
    for path in list(by_path):
        parent = path.rpartition("/")[0]
        while parent and parent not in by_path:
            is_writable = writable is not None and f"/{parent}/".startswith(f"{writable}/")
            by_path[parent] = Entry(parent, mode=0o777 if is_writable else 0o755)
            parent = parent.rpartition("/")[0]
    return sorted(by_path.values(), key=lambda entry: entry.path.split("/"))


def folder_entries(folder: Path, at: str, follow_links: bool = False) -> Iterator[Entry]:
    """Yield a folder's files and links under the path `at`, without Python's bytecode."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for file in (Path(parent, name) for name in (*files, *folders)):
            path = f"{at}/{file.relative_to(folder).as_posix()}"
            if file.is_symlink() and not (follow_links and file.is_file()):
                yield Entry(path, link=os.readlink(file))
            elif file.is_file():
                yield Entry.of_file(path, file)


def archive_size(entries: Iterable[Entry]) -> int:
    """Return the number of bytes that `archive` will yield."""
    return sum(len(entry.header()) + entry.size + _padding(entry) for entry in entries) + len(END)


def _padding(entry: Entry) -> int:
    """Return the number of zero bytes that fill up an entry's last block."""
    return -entry.size % BLOCK


def archive(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Yield a tar archive. An entry is looked at only once those before it have been read."""
    return in_blocks(_pieces(entries))


def _pieces(entries: Iterable[Entry]) -> Iterator[bytes]:
    for entry in entries:
        yield entry.header()
        written = 0
        for block in entry.read() if entry.read else ():
            written += len(block)
            yield block
        if written != entry.size:
            raise OSError(f"{entry.path} has {written} bytes, not {entry.size}")
        yield bytes(_padding(entry))
    yield END


def in_blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join small pieces into blocks of about STREAM_BLOCK. No block is empty, which would end a chunked upload."""
    pending = bytearray()
    for piece in pieces:
        if len(piece) >= STREAM_BLOCK // 4:
            yield from filter(None, (bytes(pending), piece))
            pending.clear()
        else:
            pending += piece
            if len(pending) >= STREAM_BLOCK:
                yield bytes(pending)
                pending.clear()
    if pending:
        yield bytes(pending)


def write_entries(entries: Iterable[Entry], folder: Path) -> None:
    """Write files, folders and links under a folder, as unpacking their archive there would."""
    for entry in entries:
        path = folder / entry.path.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.link is not None:
            path.symlink_to(entry.link)
        elif entry.read is None:
            path.mkdir(exist_ok=True)
        else:
            with path.open("wb") as file:
                file.writelines(entry.read())
            path.chmod(entry.mode)
