"""Reads what a wheel requires and which files it has. A remote wheel is read by range requests, not downloaded."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from httpx import codes

from envbuild.net.http import Http, TransientError
from envbuild.util.files import MOST_IN_MEMORY, MOST_UNPACKED, human_size

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError)  # what reading a damaged wheel may raise
_READ_AHEAD = 64 * 1024  # in bytes; it spares a request for each of zipfile's small reads
_TAIL = 128 * 1024  # Most wheels have their list of files and their METADATA in this many last bytes.


class NoRangesError(Exception):
    """The server sends only whole files."""


@dataclass(frozen=True)
class WheelInfo:
    """What locking needs to know of a wheel. The download cache stores these fields as JSON."""

    size: int
    requires: list[str]  # its Requires-Dist lines
    files: dict[str, list[int]]  # the CRC-32 and the size of each file, by its path


def read_remote(http: Http, url: str, size: int | None) -> WheelInfo:
    """Read a wheel on a server, whose size may be unknown. Raises NoRangesError if it would have to be downloaded."""
    remote = _RemoteFile(http, url, size)
    with zipfile.ZipFile(io.BufferedReader(remote, _READ_AHEAD)) as archive:
        return _read_info(archive, remote.size)


def open_remote(http: Http, url: str, size: int | None) -> IO[bytes]:
    """Open a file on a server for seeking and reading. A read raises NoRangesError if the server sends no parts."""
    return io.BufferedReader(_RemoteFile(http, url, size), _READ_AHEAD)


def read_local(path: Path) -> WheelInfo:
    """Read a wheel on this machine."""
    with zipfile.ZipFile(path) as archive:
        return _read_info(archive, path.stat().st_size)


def check_sizes(members: Sequence[zipfile.ZipInfo]) -> None:
    """Raise BadZipFile if a wheel unpacks to too much, or has a metadata file that is too large to hold in memory.

    This goes by the sizes that the wheel declares, which is enough because no reader goes past those.
    """
    total = sum(member.file_size for member in members)
    if total > MOST_UNPACKED:
        raise zipfile.BadZipFile(f"it unpacks to {human_size(total)}, and the limit is {human_size(MOST_UNPACKED)}")
    for member in members:
        top_folder = member.filename.split("/")[0]
        if top_folder.endswith(".dist-info") and member.file_size > MOST_IN_MEMORY:
            raise zipfile.BadZipFile(f"{member.filename} is over the limit of {human_size(MOST_IN_MEMORY)}")


def _read_info(archive: zipfile.ZipFile, size: int) -> WheelInfo:
    from packaging.metadata import parse_email  # It loads slowly, and most builds read no new wheel.

    metadata_path = _find_metadata(archive)
    check_sizes(archive.infolist())
    # Given bytes, parse_email would set all the requirements aside if one of them were not UTF-8.
    metadata, _unparsed = parse_email(archive.read(metadata_path).decode(errors="replace"))
    # A long requirement may be folded over several lines.
    requires = [" ".join(requirement.split()) for requirement in metadata.get("requires_dist", [])]
    members = [member for member in archive.infolist() if not member.is_dir()]
    files = {member.filename: [member.CRC, member.file_size] for member in members}
    return WheelInfo(size=size, requires=requires, files=files)


def _find_metadata(archive: zipfile.ZipFile) -> str:
    """Return the path of the wheel's own METADATA. Those further down belong to packages that it has vendored."""
    for path in archive.namelist():
        if path.endswith(".dist-info/METADATA") and path.count("/") == 1:
            return path
    raise zipfile.BadZipFile("it has no METADATA")


class _Range(NamedTuple):
    """A server's answer to a range request."""

    content: bytes
    file_size: int


class _RemoteFile(io.RawIOBase):
    """A file on a server that zipfile can seek in. Its end is one range request, and so is each other read."""

    def __init__(self, http: Http, url: str, size: int | None) -> None:
        self._http = http
        self._url = url
        self._position = 0
        self._tail = b""
        self.size = size or self._get_range(start=0, length=1).file_size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        length = min(len(view), self.size - self._position)
        if length <= 0:
            return 0
        offset_in_tail = self._position - max(0, self.size - _TAIL)
        if offset_in_tail >= 0:
            view[:length] = self._read_tail()[offset_in_tail : offset_in_tail + length]
        else:
            view[:length] = self._get_range(self._position, length).content
        self._position += length
        return length

    def _read_tail(self) -> bytes:
        if not self._tail:
            length = min(_TAIL, self.size)
            self._tail = self._get_range(self.size - length, length).content
        return self._tail

    def _get_range(self, start: int, length: int) -> _Range:
        """Download a part of the file, with retries."""
        headers = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}

        def get_once() -> _Range:
            with self._http.stream(self._url, headers) as response:
                file_size = response.headers.get("Content-Range", "").split("/")[-1]  # as in "bytes 0-99/1234"
                if response.status_code != codes.PARTIAL_CONTENT or not file_size.isdigit():
                    raise NoRangesError(self._url)
                content = response.read()
                if len(content) != length:
                    raise TransientError("the server sent another range than was asked for")
                return _Range(content, int(file_size))

        return self._http.retrying(self._url, get_once)
