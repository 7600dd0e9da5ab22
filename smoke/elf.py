"""Reads 64-bit little-endian ELF libraries: their dependencies, symbols and embedded GPU code."""

from __future__ import annotations

import glob
import mmap
import os
import struct
from typing import Iterator, NamedTuple, Sequence

_FATBIN_MAGIC = 0xBA55ED50
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29


class GpuCode(NamedTuple):
    ptx: bool  # otherwise a cubin
    architecture: int  # 89 for compute capability 8.9
    suffix: str = ""  # "a": for this architecture alone; "f": for its family

    def runs_on(self, architecture: int) -> bool:
        if self.suffix == "a":
            return architecture == self.architecture
        same_major = architecture // 10 == self.architecture // 10
        return architecture >= self.architecture and (same_major or (self.ptx and not self.suffix))

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.architecture}{self.suffix}"


def matching(patterns: Sequence[str]) -> list[str]:
    """Return the files that some globs name. Raise OSError for one that names none."""
    found = []
    for pattern in patterns:
        paths = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        if not paths:
            raise OSError(f"the image has no file at {pattern}")
        found += paths
    return found


class Library:
    """Raises OSError for a file that is not a whole ELF library, as the loader would."""

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "rb") as file:
            if file.read(6) != b"\x7fELF\x02\x01":
                raise OSError(f"{path}: invalid ELF header")
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            table, size, count, names = struct.unpack_from("<40xQ10xHHH", self._data)
            headers = [struct.unpack_from("<I20xQQ", self._data, table + index * size) for index in range(count)]
            self._sections = {self._text(headers[names][1] + name): (at, length) for name, at, length in headers}
        except (struct.error, IndexError) as error:
            raise OSError(f"{path}: file too short") from error

    def __enter__(self) -> Library:
        return self

    def __exit__(self, *exception: object) -> None:
        self._data.close()

    def _text(self, at: int) -> str:
        return self._data[at : self._data.find(b"\0", at)].decode(errors="replace")

    def _table(self, section: str, layout: str) -> Iterator[tuple[int, ...]]:
        at, length = self._sections.get(section, (0, 0))
        return struct.iter_unpack(layout, self._data[at : at + length])

    def _dynamic(self, tag: int) -> list[str]:
        entries = self._table(".dynamic", "<qQ")
        return [self._text(self._sections[".dynstr"][0] + value) for found, value in entries if found == tag]

    def needed(self) -> list[str]:
        return self._dynamic(_NEEDED)

    def search_path(self) -> list[str]:
        """Return the folders in which the loader looks for this library's dependencies, before its cache."""
        runpath = self._dynamic(_RUNPATH)
        variable = [os.environ.get("LD_LIBRARY_PATH", "")]
        joined = ":".join(variable + runpath if runpath else self._dynamic(_RPATH) + variable)
        origin = os.path.dirname(self.path)
        return [part.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for part in joined.split(":") if part]

    def symbols(self) -> tuple[set[str], set[str]]:
        """Return the symbols that it defines, and those that it can't do without."""
        defined, required = set(), set()
        for name, info, section in self._table(".dynsym", "<IBxH16x"):
            if section:
                defined.add(self._text(self._sections[".dynstr"][0] + name))
            elif info >> 4 == 1:  # global, not weak
                required.add(self._text(self._sections[".dynstr"][0] + name))
        return defined, required

    def fatbins(self) -> list[set[GpuCode]]:
        """Return, for each unit of GPU code, the forms in which it is present."""
        at, length = self._sections.get(".nv_fatbin", (0, 0))
        end, units = at + length, []
        while 0 <= at <= end - 16:
            magic, header, size = struct.unpack_from("<I2xHQ", self._data, at)
            if magic != _FATBIN_MAGIC or header < 16 or at + header + size > end:  # padding between units
                at = self._data.find(struct.pack("<I", _FATBIN_MAGIC), at + 1, end)
                continue
            units.append(set(self._entries(at + header, at + header + size)))
            at += header + size
        return [unit for unit in units if unit]

    def _entries(self, at: int, end: int) -> Iterator[GpuCode]:
        while at + 48 <= end:
            kind, header, size, architecture, flags = struct.unpack_from("<H2xIQ12xI8xQ", self._data, at)
            if header < 48:
                return
            if kind in (1, 2):
                yield GpuCode(kind == 1, architecture, "a" if flags & 1 << 20 else "f" if flags & 1 << 21 else "")
            at += header + size
