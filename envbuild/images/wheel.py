"""Lists the files that installing a wheel would make. They are read from the download, and never unpacked on the host.

The `installer` library decides where each file goes. It is given a destination that notes files and writes none.
It isn't shown the files that simply go to site-packages, as it would take most of a small build's time over them.
"""

from __future__ import annotations

import base64
import hashlib
import os
import posixpath
import stat
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal, cast

import installer
from installer.destinations import WheelDestination
from installer.exceptions import InstallerError
from installer.records import Hash, InvalidRecordEntry, RecordEntry, parse_record_file
from installer.scripts import InvalidScript, Script
from installer.sources import WheelFile
from installer.utils import Scheme, construct_record_file, fix_shebang

from envbuild.errors import BuildError
from envbuild.images import INCLUDE, PREFIX, PYTHON, SITE_PACKAGES
from envbuild.images.zip_members import checked_blocks, entry_of
from envbuild.net.wheelinfo import UNREADABLE, check_sizes
from envbuild.util.files import MOST_IN_MEMORY, human_size
from envbuild.util.tar import Entry

# Reading a malformed wheel can raise any of these.
_INVALID_WHEEL_ERRORS = (
    *UNREADABLE,
    InstallerError,
    InvalidRecordEntry,
    InvalidScript,
    KeyError,
    ValueError,
    AssertionError,
    RuntimeError,  # A member is encrypted, or compressed in an unknown way.
)
_LIBRARIES = Scheme("purelib")  # An image has one folder for this scheme and for "platlib".
_FILE_MODE = 0o644
_EXECUTABLE_MODE = 0o755
_PLACEHOLDER_SHEBANG = b"#!python"  # An installer replaces this with the path of its Python.
_ENCRYPTED = 1  # a flag of a zip's member


def wheel_entries(path: Path, filename: str) -> list[Entry]:
    """Return the files that installing the wheel at `path` would make, or raise BuildError if it is not valid.

    `filename` is the wheel's real name, which its file in the cache doesn't have. Most entries are read from the wheel
    only when their content is asked for, and a damaged one raises BuildError then.
    """
    try:
        with _Wheel(path, filename) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # It is about a wheel's own bytecode, which is left out.
            check_sizes([*archive.plain_members, *archive.infolist()])
            source = WheelFile(archive)
            destination = _ListingDestination(path, archive, source)
            destination.add_plain_members(archive.plain_members)
            installer.install(source, destination, {"INSTALLER": b"envbuild\n"})
            return destination.entries
    except _INVALID_WHEEL_ERRORS as error:
        raise BuildError(f"{filename} is not a valid wheel", f"{type(error).__name__}: {error}") from error


class _Wheel(zipfile.ZipFile):
    """A wheel that lists only the members about which `installer` has something to decide."""

    def __init__(self, path: Path, filename: str) -> None:
        super().__init__(path)
        self.filename = filename
        self.plain_members: list[zipfile.ZipInfo] = []
        self._other_members: list[zipfile.ZipInfo] = []
        for member in super().infolist():
            (self.plain_members if _is_plain(member) else self._other_members).append(member)

    def infolist(self) -> list[zipfile.ZipInfo]:
        return self._other_members

    def namelist(self) -> list[str]:
        return [member.filename for member in self._other_members]


def _is_plain(member: zipfile.ZipInfo) -> bool:
    """Tell whether a member is a file that goes to site-packages as it is, and that is stored in a usual way."""
    name = member.filename
    has_own_rules = name.partition("/")[0].endswith((".dist-info", ".data")) or "__pycache__/" in name
    is_usual = member.compress_type in (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED) and not member.flag_bits & _ENCRYPTED
    return is_usual and not has_own_rules and not name.endswith("/")


class _ListingDestination(WheelDestination):
    """A destination for `installer` that collects a tar entry for each file instead of writing it."""

    def __init__(self, wheel_path: Path, archive: zipfile.ZipFile, source: WheelFile) -> None:
        self.entries: list[Entry] = []
        self._wheel_path = wheel_path
        self._archive = archive
        self._plain_records: list[tuple[Scheme, RecordEntry]] = []
        record_lines = source.read_dist_info("RECORD").splitlines()
        self._recorded_hashes = {path: file_hash for path, file_hash, _size in parse_record_file(record_lines)}
        self._scheme_folders = {
            "purelib": SITE_PACKAGES,
            "platlib": SITE_PACKAGES,
            "scripts": f"{PREFIX}/bin",
            "headers": f"{INCLUDE}/{source.distribution.replace('_', '-')}",
            "data": PREFIX,
        }

    def add_plain_members(self, members: Iterable[zipfile.ZipInfo]) -> None:
        """Add the files that `installer` isn't shown."""
        for member in members:
            name = member.filename
            mode = member.external_attr >> 16
            is_executable = stat.S_ISREG(mode) and mode & 0o111
            mode = _EXECUTABLE_MODE if is_executable else _FILE_MODE
            record = self._add_member(_LIBRARIES, name, member, mode, self._recorded_hashes.get(name))
            self._plain_records.append((_LIBRARIES, record))

    def write_script(self, name: str, module: str, attr: str, section: Literal["console", "gui"]) -> RecordEntry:
        """Add the launcher of an entry point."""
        filename, content = Script(name, module, attr, section).generate(PYTHON, "posix")
        return self._add_bytes("scripts", filename, content, _EXECUTABLE_MODE)

    def write_file(
        self, scheme: Scheme, path: str | os.PathLike[str], stream: BinaryIO, is_executable: bool
    ) -> RecordEntry:
        """Add a file of the wheel, or one that `installer` has made up, such as INSTALLER."""
        path = os.fspath(path)
        mode = _EXECUTABLE_MODE if is_executable else _FILE_MODE
        if not isinstance(stream, zipfile.ZipExtFile):
            return self._add_bytes(scheme, path, stream.read(), mode)
        member = self._archive.getinfo(stream.name)
        if scheme != "scripts":
            return self._add_member(scheme, path, member, mode, self._recorded_hashes.get(stream.name))
        if not stream.peek(len(_PLACEHOLDER_SHEBANG)).startswith(_PLACEHOLDER_SHEBANG):
            return self._add_member(scheme, path, member, _EXECUTABLE_MODE, recorded_hash=None)
        if member.file_size > MOST_IN_MEMORY:
            raise ValueError(f"{member.filename} is over the limit of {human_size(MOST_IN_MEMORY)}")
        with fix_shebang(stream, PYTHON) as script:
            return self._add_bytes(scheme, path, script.read(), _EXECUTABLE_MODE)

    def finalize_installation(
        self, scheme: Scheme, record_file_path: str, records: Iterable[tuple[Scheme, RecordEntry]]
    ) -> None:
        """Add the RECORD file, whose paths are relative to site-packages."""

        def relative_prefix(file_scheme: str) -> str | None:
            folder = self._scheme_folders[file_scheme]
            return None if folder == SITE_PACKAGES else posixpath.relpath(folder, SITE_PACKAGES) + "/"

        with construct_record_file([*self._plain_records, *records], relative_prefix) as record:
            self._add_bytes(scheme, record_file_path, record.read(), _FILE_MODE)

    def _add_bytes(self, scheme: str, path: str, content: bytes, mode: int) -> RecordEntry:
        """Add a file whose content is held in memory, and return its line for RECORD."""
        self.entries.append(Entry.of_bytes(self._path_in_layer(scheme, path), content, mode))
        return RecordEntry(path, _hash_for_record([content]), len(content))

    def _add_member(
        self, scheme: str, path: str, member: zipfile.ZipInfo, mode: int, recorded_hash: str | None
    ) -> RecordEntry:
        """Add a file that will be read from the wheel later, and return its line for RECORD.

        Without a hash from the wheel's own RECORD, the file is also read now to take one.
        """
        filename = cast(str, self._archive.filename)
        self.entries.append(entry_of(self._wheel_path, filename, member, self._path_in_layer(scheme, path), mode))
        if recorded_hash:
            file_hash = Hash.parse(recorded_hash)
        else:
            file_hash = _hash_for_record(checked_blocks(self._wheel_path, filename, member))
        return RecordEntry(path, file_hash, member.file_size)

    def _path_in_layer(self, scheme: str, path: str) -> str:
        """Return where a file goes, without the leading slash. Raise ValueError if that is not in its own folder."""
        folder = self._scheme_folders[scheme]
        full_path = posixpath.normpath(posixpath.join(folder, path))
        # Docker would take a name that starts with ".wh." as an order to delete a file of a lower layer.
        if not full_path.startswith(f"{folder}/") or "/.wh." in full_path:
            raise ValueError(f"the path {path!r} leads outside its folder")
        return full_path.removeprefix("/")


def _hash_for_record(blocks: Iterable[bytes]) -> Hash:
    """Return the sha256 of a file's content, in the form that RECORD uses."""
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return Hash("sha256", base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode())
