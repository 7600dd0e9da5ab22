"""A tar stream as gzip, with nothing compressed again.

A zip entry's deflate stream with its CRC and size is a gzip member, and members can be chained. What lies between the
files is stored as it is, so the bytes depend on no compressor.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator

from envbuild.util.files import CHUNK
from envbuild.util.tar import BLOCK, END, Entry, in_blocks

_START = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_LONGEST_STORED = 0xFFFF


def chained(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Inflates to `archive(entries)`."""
    return in_blocks(_members(entries))


def _members(entries: Iterable[Entry]) -> Iterator[bytes]:
    plain = bytearray()
    for entry in entries:
        plain += entry.header()
        if entry.deflated:
            yield from _stored(plain)
            yield _START
            yield from entry.deflated.read()
            yield struct.pack("<II", entry.deflated.crc32, entry.size & 0xFFFFFFFF)
        elif entry.read:
            for block in entry.read():
                plain += block
                if len(plain) >= CHUNK:
                    yield from _stored(plain)
        plain += bytes(-entry.size % BLOCK)
    plain += END
    yield from _stored(plain)


def _stored(data: bytearray) -> Iterator[bytes]:
    """Empties `data`."""
    for start in range(0, len(data), _LONGEST_STORED):
        part = data[start : start + _LONGEST_STORED]
        lengths = struct.pack("<BHH", 1, len(part), len(part) ^ 0xFFFF)
        yield b"".join((_START, lengths, part, struct.pack("<II", zlib.crc32(part), len(part))))
    data.clear()
