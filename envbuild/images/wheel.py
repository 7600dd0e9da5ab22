"""A wheel as the files that installing it would make, read from the download itself and never unpacked on the host."""

from __future__ import annotations

import base64
import functools
import hashlib
import os
import posixpath
import struct
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal, cast

import installer
from installer.destinations import WheelDestination
from installer.exceptions import InstallerError
from installer.records import Hash, InvalidRecordEntry, RecordEntry, parse_record_file
from installer.scripts import InvalidScript, Script
from installer.sources import WheelFile
from installer.utils import Scheme, construct_record_file, fix_shebang
from isal import isal_zlib

from envbuild.errors import BuildError
from envbuild.images import INCLUDE, PREFIX, PYTHON, SITE_PACKAGES
from envbuild.net.wheelinfo import UNREADABLE, check_sizes
from envbuild.util.files import CHUNK, MOST_IN_MEMORY, human_size
from envbuild.util.tar import Deflated, Entry

_INVALID = (
    *UNREADABLE,
    *(InstallerError, InvalidRecordEntry, InvalidScript, KeyError, ValueError, AssertionError, NotImplementedError),
)


def wheel_entries(path: Path, filename: str) -> list[Entry]:
    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # about a wheel's own bytecode, which is left out
            archive.filename = filename
            check_sizes(archive)
            source = WheelFile(archive)
            destination = _Listing(path, archive, source)
            installer.install(source, destination, {"INSTALLER": b"envbuild\n"})
            return destination.entries
    except _INVALID as error:
        raise BuildError(f"{filename} is not a valid wheel", f"{type(error).__name__}: {error}") from error


class _Listing(WheelDestination):
    def __init__(self, path: Path, archive: zipfile.ZipFile, source: WheelFile) -> None:
        self.path, self.archive = path, archive
        self.entries: list[Entry] = []
        self.hashes = {row[0]: row[1] for row in parse_record_file(source.read_dist_info("RECORD").splitlines())}
        self.folders = {
            "purelib": SITE_PACKAGES,
            "platlib": SITE_PACKAGES,
            "scripts": f"{PREFIX}/bin",
            "headers": f"{INCLUDE}/{source.distribution.replace('_', '-')}",
            "data": PREFIX,
        }

    def _place(self, scheme: str, path: str) -> str:
        folder = self.folders[scheme]
        full = posixpath.normpath(posixpath.join(folder, path))
        # Docker would take a name that starts with ".wh." as an order to delete a file of a lower layer.
        if not full.startswith(f"{folder}/") or "/.wh." in full:
            raise ValueError(f"the path {path!r} leads outside its folder")
        return full[1:]

    def _add_bytes(self, scheme: str, path: str, data: bytes, mode: int) -> RecordEntry:
        self.entries.append(Entry.of_bytes(self._place(scheme, path), data, mode))
        return RecordEntry(path, _hash_of([data]), len(data))

    def write_script(self, name: str, module: str, attr: str, section: Literal["console", "gui"]) -> RecordEntry:
        return self._add_bytes("scripts", *Script(name, module, attr, section).generate(PYTHON, "posix"), 0o755)

    def write_file(
        self, scheme: Scheme, path: str | os.PathLike[str], stream: BinaryIO, is_executable: bool
    ) -> RecordEntry:
        path, mode = os.fspath(path), 0o755 if is_executable else 0o644
        if not isinstance(stream, zipfile.ZipExtFile):
            return self._add_bytes(scheme, path, stream.read(), mode)
        member = self.archive.getinfo(stream.name)
        if scheme == "scripts":
            mode = 0o755
            if stream.peek(8).startswith(b"#!python"):
                if member.file_size > MOST_IN_MEMORY:
                    raise ValueError(f"{member.filename} is over the limit of {human_size(MOST_IN_MEMORY)}")
                with fix_shebang(stream, PYTHON) as fixed:
                    return self._add_bytes(scheme, path, fixed.read(), mode)
        read = functools.partial(_member_blocks, self.path, cast(str, self.archive.filename), member)
        deflated = None
        if member.compress_type == zipfile.ZIP_DEFLATED and member.file_size:
            deflated = Deflated(member.CRC, functools.partial(_raw, self.path, member))
        self.entries.append(Entry(self._place(scheme, path), member.file_size, read, mode, None, deflated))
        listed = self.hashes.get(stream.name) if scheme != "scripts" else None
        return RecordEntry(path, Hash.parse(listed) if listed else _hash_of(read()), member.file_size)

    def finalize_installation(
        self, scheme: Scheme, record_file_path: str, records: Iterable[tuple[Scheme, RecordEntry]]
    ) -> None:
        def prefix(other: str) -> str | None:
            folder = self.folders[other]
            return None if folder == SITE_PACKAGES else posixpath.relpath(folder, SITE_PACKAGES) + "/"

        with construct_record_file(list(records), prefix) as record:
            self._add_bytes(scheme, record_file_path, record.read(), 0o644)


def _hash_of(blocks: Iterable[bytes]) -> Hash:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return Hash("sha256", base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode())


def _member_blocks(path: Path, filename: str, member: zipfile.ZipInfo) -> Iterator[bytes]:
    checksum = size = 0
    try:
        for block in _inflated(path, member):
            checksum, size = isal_zlib.crc32(block, checksum), size + len(block)
            if size > member.file_size:
                break
            yield block
    except (isal_zlib.error, zipfile.BadZipFile):  # type: ignore[misc]
        size = -1
    if (checksum, size) != (member.CRC, member.file_size):
        raise BuildError(f"{filename} is not a valid wheel", f"{member.filename} doesn't match its size and checksum")


def _inflated(path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    if member.compress_type != zipfile.ZIP_DEFLATED:
        if member.compress_type != zipfile.ZIP_STORED:
            with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
                yield from iter(lambda: stream.read(CHUNK), b"")
        else:
            yield from _raw(path, member)
        return
    inflater = isal_zlib.decompressobj(-15)
    for block in _raw(path, member):
        while data := inflater.decompress(block, 2 * CHUNK):
            yield data
            block = inflater.unconsumed_tail
    yield inflater.flush()
    if member.file_size and (not inflater.eof or inflater.unused_data):  # a registry gets these bytes as they are
        raise zipfile.BadZipFile


def _raw(path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as stream:
        stream.seek(member.header_offset + 26)
        stream.seek(sum(struct.unpack("<HH", stream.read(4))), os.SEEK_CUR)  # past the name and the extra field
        for start in range(0, member.compress_size, CHUNK):
            yield stream.read(min(CHUNK, member.compress_size - start))
