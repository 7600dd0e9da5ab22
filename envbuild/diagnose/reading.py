"""A log of any size, compression and encoding, as overlapping windows of plain UTF-8."""

from __future__ import annotations

import codecs
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from envbuild.errors import InputError

BLOCK = 1 << 17
CONTEXT = 1 << 12

_GZIP = b"\x1f\x8b\x08"
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,64}[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)")
_UNFINISHED_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,64}|\][^\x07\x1b\n]{0,2000}\x1b?|\()?\Z")
_JSON_ESCAPE = b"\\u001b"
_WHITESPACE = bytes.maketrans(b"\r\t", b"\n ")
_CONTROLS = bytes(code for code in (*range(32), 127) if code not in b"\n\r\t")


_PLAIN = {
    **dict.fromkeys("\u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B))), " "),
    **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", ""),  # invisible
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u0085\u2028\u2029", "\n"),
    "\u2026": "...",
}
_TYPOGRAPHY = re.compile(f"[{''.join(_PLAIN)}]")


class Window(NamedTuple):
    """`text[start:end]` is new. Around it lie up to CONTEXT bytes that belong to the neighbouring windows."""

    text: bytes
    start: int
    end: int
    offset: int
    """Where `text` begins in the whole cleaned log."""


def windows(stream: BinaryIO) -> Iterator[Window]:
    """The first line is preceded by a newline and the last is followed by one, like any other."""
    text, start, offset = b"\n", 0, 0
    for block in _without_escapes(_as_utf8(_unzipped(_read(stream)))):
        text += block.translate(_WHITESPACE, _CONTROLS)
        if len(text) > 3 * CONTEXT:
            yield Window(text, start, len(text) - CONTEXT, offset)
            offset += len(text) - 2 * CONTEXT
            text, start = text[-2 * CONTEXT :], CONTEXT
    yield Window(text + b"\n", start, len(text), offset)


def _read(stream: BinaryIO) -> Iterator[bytes]:
    while block := stream.read(BLOCK):
        yield block


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    for block in blocks:
        head += block
        if len(head) >= CONTEXT:
            break
    return head[:CONTEXT], itertools.chain([head], blocks)


def _unzipped(blocks: Iterator[bytes]) -> Iterator[bytes]:
    head, blocks = _peek(blocks)
    if not head.startswith(_GZIP):
        yield from blocks
        return
    member, readable = zlib.decompressobj(wbits=31), False
    try:
        for data in blocks:
            while data:
                if member.eof:
                    member = zlib.decompressobj(wbits=31)
                yield member.decompress(data, BLOCK)
                readable = True
                data = member.unused_data if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error as error:
        # A killed job leaves a log with a damaged end, and what comes before that is still evidence.
        if not readable:
            raise InputError(
                "the log is a damaged gzip file", str(error), "unpack what can be read with zcat"
            ) from None


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    head, blocks = _peek(blocks)
    # Binary noise can begin like a byte order mark too. Real UTF-16 logs are full of zero bytes.
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and head.count(0) * 8 > len(head)
    decoder = codecs.getincrementaldecoder("utf-16" if wide else "utf-8")("ignore")
    for block in blocks:
        yield _as_typed(decoder.decode(block)).encode()


def _as_typed(text: str) -> str:
    """Undo what a web page, a chat or a word processor does to a pasted message."""
    return text if text.isascii() else _TYPOGRAPHY.sub(lambda found: _PLAIN[found[0]], text)


def _without_escapes(blocks: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for block in blocks:
        text = (held + block).replace(_JSON_ESCAPE, b"\x1b")
        unfinished = _UNFINISHED_ESCAPE.search(text, max(0, len(text) - CONTEXT))
        cut = unfinished.start() if unfinished else len(text)
        held = text[cut:]
        yield _ESCAPE.sub(b"", text[:cut])
    yield held
