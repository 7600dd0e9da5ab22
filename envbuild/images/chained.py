"""Writes a tar stream as gzip without compressing anything again.

A zip entry's deflate stream with its CRC and size is a gzip member, and members can be chained. What lies between the
files is stored as it is, so the bytes depend on no compressor.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator

from envbuild.util.files import CHUNK
from envbuild.util.tar import END, Entry, in_blocks
from envbuild.util.tar_header import BLOCK

# A member starts with the magic number, the method (deflate), no flags, no time and an unknown system (RFC 1952).
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
# It ends with the CRC-32 of its content, and the content's size modulo 2**32.
_GZIP_TRAILER = struct.Struct("<II")
# A deflate block that is stored uncompressed starts with its kind, its length and that length's complement (RFC 1951).
_STORED_HEADER = struct.Struct("<BHH")
_FINAL_STORED_BLOCK = 1
_LONGEST_STORED = 0xFFFF


def chained(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Return a gzip stream that inflates to `archive(entries)`."""
    return in_blocks(_gzip_members(entries))


def _gzip_members(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Yield the stream in pieces: a member for each file that is already deflated, and stored members in between."""
    pending = bytearray()  # the headers, padding and other files since the last member
    for entry in entries:
        pending += entry.header()
        if entry.deflated:
            yield from _flush_as_stored(pending)
            yield _GZIP_HEADER
            yield from entry.deflated.read()
            yield _GZIP_TRAILER.pack(entry.deflated.crc32, entry.size & 0xFFFFFFFF)
        elif entry.read:
            for block in entry.read():
                pending += block
                if len(pending) >= CHUNK:
                    yield from _flush_as_stored(pending)
        pending += bytes(-entry.size % BLOCK)
    pending += END
    yield from _flush_as_stored(pending)


def _flush_as_stored(pending: bytearray) -> Iterator[bytes]:
    """Yield the pending bytes as uncompressed gzip members, and then empty the buffer."""
    for start in range(0, len(pending), _LONGEST_STORED):
        content = pending[start : start + _LONGEST_STORED]
        block_header = _STORED_HEADER.pack(_FINAL_STORED_BLOCK, len(content), len(content) ^ 0xFFFF)
        trailer = _GZIP_TRAILER.pack(zlib.crc32(content), len(content))
        yield b"".join((_GZIP_HEADER, block_header, content, trailer))
    pending.clear()
