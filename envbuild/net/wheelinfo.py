"""A wheel's metadata and file list, read through range requests instead of a download."""

from __future__ import annotations

import email.parser
import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from envbuild.net.http import Http, TransientError
from envbuild.util.files import MOST_IN_MEMORY, MOST_UNPACKED, human_size

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError)


class NoRangesError(Exception):
    """The server sends only whole files."""


@dataclass(frozen=True)
class WheelInfo:
    size: int
    requires: list[str]
    files: dict[str, list[int]]  # path -> [CRC-32, size]


class _RemoteFile(io.RawIOBase):
    def __init__(self, http: Http, url: str, size: int | None) -> None:
        self.http, self.url, self.position = http, url, 0
        self.size = size or self._request(0, 0)[1]

    def _request(self, first: int, last: int) -> tuple[bytes, int]:
        def once() -> tuple[bytes, int]:
            headers = {"Range": f"bytes={first}-{last}", "Accept-Encoding": "identity"}
            with self.http.stream(self.url, headers) as response:
                total = response.headers.get("Content-Range", "").rpartition("/")[2]
                if response.status_code != 206 or not total.isdigit():
                    raise NoRangesError(self.url)
                if len(response.read()) != last - first + 1:
                    raise TransientError("the server sent another range than was asked for")
                return response.content, int(total)

        return self.http.retrying(self.url, once)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, (0, self.position, self.size)[whence] + offset)
        return self.position

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        count = max(0, min(len(view), self.size - self.position))
        if count:
            view[:count] = self._request(self.position, self.position + count - 1)[0]
        self.position += count
        return count


def read_remote(http: Http, url: str, size: int | None) -> WheelInfo:
    remote = _RemoteFile(http, url, size)
    with zipfile.ZipFile(io.BufferedReader(remote, 1 << 16)) as archive:
        return _read(archive, remote.size)


def read_local(path: Path) -> WheelInfo:
    with zipfile.ZipFile(path) as archive:
        return _read(archive, path.stat().st_size)


def check_sizes(archive: zipfile.ZipFile) -> None:
    """By the sizes that it declares. No reader goes past those."""
    members = archive.infolist()
    if (total := sum(member.file_size for member in members)) > MOST_UNPACKED:
        raise zipfile.BadZipFile(f"it unpacks to {human_size(total)}, and the limit is {human_size(MOST_UNPACKED)}")
    for member in members:
        if member.filename.partition("/")[0].endswith(".dist-info") and member.file_size > MOST_IN_MEMORY:
            raise zipfile.BadZipFile(f"{member.filename} is over the limit of {human_size(MOST_IN_MEMORY)}")


def _read(archive: zipfile.ZipFile, size: int) -> WheelInfo:
    names = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA") and name.count("/") == 1]
    if not names:
        raise zipfile.BadZipFile("it has no METADATA")
    check_sizes(archive)
    headers = email.parser.Parser().parsestr(archive.read(names[0]).decode(errors="replace"), headersonly=True)
    files = {item.filename: [item.CRC, item.file_size] for item in archive.infolist() if not item.is_dir()}
    return WheelInfo(size, [" ".join(line.split()) for line in headers.get_all("Requires-Dist", [])], files)
