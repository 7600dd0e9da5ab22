"""Reads 64-bit little-endian ELF libraries: their dependencies, symbols and embedded GPU code."""

from __future__ import annotations

import glob
import mmap
import os
import struct
from typing import Iterator, NamedTuple, Sequence

# These have the names and values that elf.h gives them.
_DT_NEEDED = 1
_DT_RPATH = 15
_DT_RUNPATH = 29
_STB_GLOBAL = 1

# The section .nv_fatbin is a series of units. A unit has an entry for each form in which its code was built.
_FATBIN_MAGIC = 0xBA55ED50
_UNIT_HEADER_BYTES = 16
_ENTRY_HEADER_BYTES = 48
_KIND_PTX = 1
_KIND_CUBIN = 2
_FLAG_ONE_ARCHITECTURE = 1 << 20
_FLAG_ONE_FAMILY = 1 << 21


class GpuCode(NamedTuple):
    """One form of some GPU code: a cubin or PTX, built for one architecture."""

    ptx: bool  # otherwise a cubin
    architecture: int  # 89 for compute capability 8.9
    suffix: str = ""  # "a": for this architecture alone; "f": for its family

    def runs_on(self, architecture: int) -> bool:
        """Tell whether a GPU can run this code. Only PTX without a suffix reaches beyond its own major version."""
        if self.suffix == "a":
            return architecture == self.architecture
        same_major = architecture // 10 == self.architecture // 10
        is_portable = self.ptx and not self.suffix
        return architecture >= self.architecture and (same_major or is_portable)

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.architecture}{self.suffix}"


def matching(patterns: Sequence[str]) -> list[str]:
    """Return the files that match some globs. Raise OSError for a glob that matches none."""
    found = []
    for pattern in patterns:
        paths = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        if not paths:
            raise OSError(f"the image has no file at {pattern}")
        found += paths
    return found


def _suffix(flags: int) -> str:
    """Return the suffix of an architecture's name, as in sm_90a, from the flags of a fatbin's entry."""
    if flags & _FLAG_ONE_ARCHITECTURE:
        return "a"
    if flags & _FLAG_ONE_FAMILY:
        return "f"
    return ""


class Library:
    """An ELF file, open for reading. Opening one that is damaged or cut short raises OSError, as the loader would."""

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "rb") as file:
            if file.read(6) != b"\x7fELF\x02\x01":
                raise OSError(f"{path}: invalid ELF header")
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            self._sections = self._read_sections()
        except (struct.error, IndexError) as error:
            raise OSError(f"{path}: file too short") from error

    def __enter__(self) -> Library:
        return self

    def __exit__(self, *exception: object) -> None:
        self._data.close()

    def _read_sections(self) -> dict[str, tuple[int, int]]:
        """Return the offset and the length of each section, by its name."""
        table, header_size, count, names_index = struct.unpack_from("<40xQ10xHHH", self._data)
        headers = [struct.unpack_from("<I20xQQ", self._data, table + index * header_size) for index in range(count)]
        sections = {}
        for name_offset, offset, length in headers:
            _, names_start, _ = headers[names_index]
            sections[self._string_at(names_start + name_offset)] = (offset, length)
        return sections

    def _string_at(self, offset: int) -> str:
        """Return the zero-terminated string at an offset in the file."""
        return self._data[offset : self._data.find(b"\0", offset)].decode(errors="replace")

    def _dynamic_string(self, offset: int) -> str:
        """Return the string at an offset in the dynamic string table."""
        start, _ = self._sections[".dynstr"]
        return self._string_at(start + offset)

    def _table(self, section: str, layout: str) -> Iterator[tuple[int, ...]]:
        """Unpack a section as a series of structs. A missing section has none."""
        offset, length = self._sections.get(section, (0, 0))
        return struct.iter_unpack(layout, self._data[offset : offset + length])

    def _dynamic(self, wanted_tag: int) -> list[str]:
        """Return the strings that the dynamic section has under a tag."""
        return [self._dynamic_string(value) for tag, value in self._table(".dynamic", "<qQ") if tag == wanted_tag]

    def needed(self) -> list[str]:
        """Return the names of the libraries that this one links to."""
        return self._dynamic(_DT_NEEDED)

    def search_path(self) -> list[str]:
        """Return the folders in which the loader looks for this library's dependencies, before its cache."""
        runpath = self._dynamic(_DT_RUNPATH)
        from_environment = os.environ.get("LD_LIBRARY_PATH", "")
        # RUNPATH comes after the environment. RPATH comes before it, and counts only where there is no RUNPATH.
        paths = [from_environment, *runpath] if runpath else [*self._dynamic(_DT_RPATH), from_environment]
        folders = ":".join(paths).split(":")
        origin = os.path.dirname(self.path)
        return [folder.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for folder in folders if folder]

    def symbols(self) -> tuple[set[str], set[str]]:
        """Return the symbols that the library defines, and those that it can't do without."""
        defined = set()
        required = set()
        for name_offset, info, section in self._table(".dynsym", "<IBxH16x"):
            binding = info >> 4
            if section:
                defined.add(self._dynamic_string(name_offset))
            elif binding == _STB_GLOBAL:  # a weak symbol may stay undefined
                required.add(self._dynamic_string(name_offset))
        return defined, required

    def fatbins(self) -> list[set[GpuCode]]:
        """Return, for each unit of GPU code, the forms in which it is present."""
        offset, length = self._sections.get(".nv_fatbin", (0, 0))
        section_end = offset + length
        units = []
        while 0 <= offset <= section_end - _UNIT_HEADER_BYTES:
            magic, header_size, size = struct.unpack_from("<I2xHQ", self._data, offset)
            unit_end = offset + header_size + size
            if magic != _FATBIN_MAGIC or header_size < _UNIT_HEADER_BYTES or unit_end > section_end:
                # This is padding between units, so skip to the next one.
                offset = self._data.find(struct.pack("<I", _FATBIN_MAGIC), offset + 1, section_end)
                continue
            units.append(set(self._entries(offset + header_size, unit_end)))
            offset = unit_end
        return [unit for unit in units if unit]

    def _entries(self, offset: int, end: int) -> Iterator[GpuCode]:
        """Yield the cubins and the PTX of the unit whose entries lie between two offsets."""
        while offset + _ENTRY_HEADER_BYTES <= end:
            kind, header_size, size, architecture, flags = struct.unpack_from("<H2xIQ12xI8xQ", self._data, offset)
            if header_size < _ENTRY_HEADER_BYTES:
                return
            if kind in (_KIND_PTX, _KIND_CUBIN):
                yield GpuCode(ptx=kind == _KIND_PTX, architecture=architecture, suffix=_suffix(flags))
            offset += header_size + size
