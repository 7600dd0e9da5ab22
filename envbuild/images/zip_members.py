"""Reads the members of a zip as tar entries, each only once its content is asked for."""

from __future__ import annotations

import functools
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from isal import isal_zlib

from envbuild.errors import BuildError
from envbuild.util.files import CHUNK
from envbuild.util.tar import STREAM_BLOCK, Deflated, Entry

_RAW_DEFLATE_WBITS = -15  # This tells zlib that the stream has no header or trailer.
# A member's local header ends with the lengths of its name and its extra field, which lie before its data.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LOCAL_MAGIC = b"PK\x03\x04"


def zip_entries(path: Path) -> list[Entry]:
    """Return the files of a zip that envbuild has made, under the paths that they have there."""
    with zipfile.ZipFile(path) as archive:
        return [entry_of(path, path.name, member, member.filename) for member in archive.infolist()]


def entry_of(zip_path: Path, filename: str, member: zipfile.ZipInfo, path: str, mode: int = 0o644) -> Entry:
    """Return a file that is read from a zip once it is needed. `filename` names the zip in an error."""
    read = functools.partial(checked_blocks, zip_path, filename, member)
    deflated = None
    if member.compress_type == zipfile.ZIP_DEFLATED and member.file_size:
        deflated = Deflated(member.CRC, functools.partial(_raw_blocks, zip_path, member))
    return Entry(path, member.file_size, read, mode, deflated=deflated)


def checked_blocks(zip_path: Path, filename: str, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield a member's content, and raise BuildError if it doesn't match the size and CRC that the zip states."""
    checksum = 0
    size = 0
    is_damaged = False
    try:
        for block in _content_blocks(zip_path, member):
            checksum = isal_zlib.crc32(block, checksum)
            size += len(block)
            if size > member.file_size:
                break
            yield block
    except (isal_zlib.error, zipfile.BadZipFile):  # type: ignore[misc]
        is_damaged = True
    if is_damaged or checksum != member.CRC or size != member.file_size:
        raise BuildError(f"{filename} is not a valid wheel", f"{member.filename} doesn't match its size and checksum")


def _content_blocks(zip_path: Path, member: zipfile.ZipInfo) -> Iterable[bytes]:
    """Return a member's content, by the fastest way for its compression method."""
    if member.compress_type == zipfile.ZIP_DEFLATED:
        return _inflated_blocks(zip_path, member)
    if member.compress_type == zipfile.ZIP_STORED:
        return _raw_blocks(zip_path, member)
    return _blocks_through_zipfile(zip_path, member)


def _inflated_blocks(zip_path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield a deflated member's content. It is inflated with isal, which is faster than zipfile's zlib."""
    inflater = isal_zlib.decompressobj(_RAW_DEFLATE_WBITS)
    for block in _raw_blocks(zip_path, member, STREAM_BLOCK // 2):
        while content := inflater.decompress(block, STREAM_BLOCK):
            yield content
            block = inflater.unconsumed_tail
    yield inflater.flush()
    # A registry gets the deflated bytes as they are, so they must be one whole stream with nothing after it.
    if member.file_size and (not inflater.eof or inflater.unused_data):
        raise zipfile.BadZipFile


def _blocks_through_zipfile(zip_path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    with zipfile.ZipFile(zip_path) as archive, archive.open(member) as stream:
        while block := stream.read(CHUNK):
            yield block


def _raw_blocks(zip_path: Path, member: zipfile.ZipInfo, block_size: int = CHUNK) -> Iterator[bytes]:
    """Yield a member's bytes just as they lie in the zip, compressed or not.

    The size of a stored member's blocks shows in a layer's gzip form, so the default can't change without `LAYOUT`.
    """
    descriptor = os.open(zip_path, os.O_RDONLY)
    try:
        header = os.pread(descriptor, _LOCAL_HEADER.size, member.header_offset)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))
        if magic != _LOCAL_MAGIC:
            raise zipfile.BadZipFile
        start = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        end = start + member.compress_size
        for offset in range(start, end, block_size):
            yield os.pread(descriptor, min(block_size, end - offset), offset)
    finally:
        os.close(descriptor)
