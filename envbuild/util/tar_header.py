"""Writes the header of a tar member in GNU's format.

The bytes are those of `tarfile`, which takes five times as long to make them. A project has tens of thousands of files.
"""

from __future__ import annotations

import struct
import tarfile

BLOCK = 512
_LONGEST_NAME = 100  # bytes
_LONG_NAME_MEMBER = b"././@LongLink"
_CHECKSUM = slice(148, 155)
# The fields are the name, mode, uid, gid, size, time, checksum, kind, link's target and magic.
_FIELDS = struct.Struct("100s 8s 8s 8s 12s 12s 8s c 100s 8s 247x")
_BINARY_MARK = b"\x80"


def tar_header(path: str, kind: bytes, size: int, mode: int, owner: int, mtime: int, link: str = "") -> bytes:
    """Return a member's header. `kind` is one of tarfile's types, and `owner` is both the uid and the gid."""
    if kind == tarfile.DIRTYPE and not path.endswith("/"):
        path += "/"
    name = path.encode("utf-8", "surrogateescape")
    target = link.encode("utf-8", "surrogateescape")
    header = _block(name, kind, size, mode, owner, mtime, target)
    if len(name) > _LONGEST_NAME:
        header = _long_name(name, tarfile.GNUTYPE_LONGNAME) + header
    if len(target) > _LONGEST_NAME:
        header = _long_name(target, tarfile.GNUTYPE_LONGLINK) + header
    return header


def _long_name(name: bytes, kind: bytes) -> bytes:
    """Return the extra member that holds a name which is too long for its field."""
    size = len(name) + 1  # It ends with a zero byte.
    header = _block(_LONG_NAME_MEMBER, kind, size, mode=0, owner=0, mtime=0, target=b"")
    return header + name + bytes(1 + -size % BLOCK)


def _block(name: bytes, kind: bytes, size: int, mode: int, owner: int, mtime: int, target: bytes) -> bytes:
    """Return one block of fields. The checksum is the sum of its bytes, with spaces in the checksum's own place."""
    owner_field = _number(owner, 7)
    numbers = (_number(mode & 0o7777, 7), owner_field, owner_field, _number(size, 11), _number(mtime, 11))
    block = bytearray(_FIELDS.pack(name, *numbers, b" " * 8, kind, target, tarfile.GNU_MAGIC))
    block[_CHECKSUM] = b"%06o\0" % sum(block.replace(b"\0", b""))
    return bytes(block)


def _number(value: int, digits: int) -> bytes:
    """Return a number in octal or, if it has too many digits for that, in binary."""
    return b"%0*o" % (digits, value) if value < 1 << 3 * digits else _BINARY_MARK + value.to_bytes(digits, "big")
