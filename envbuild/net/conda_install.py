"""Installs downloaded conda packages into a folder, through py-rattler."""

from __future__ import annotations

import asyncio
import re
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

import rattler
from rattler import exceptions, package_streaming

from envbuild.catalog.platform import Platform
from envbuild.errors import BuildError, MachineError
from envbuild.net.conda_question import CondaPackage
from envbuild.util.files import MOST_IN_MEMORY, MOST_UNPACKED, human_size

_INDEX_JSON = "info/index.json"  # the file in which a package describes itself
_INSTALL_ERRORS = (
    exceptions.ExtractError,
    exceptions.InstallerError,
    exceptions.IoError,
    tarfile.TarError,
    EOFError,
    OSError,
)


def install(files: Mapping[CondaPackage, Path], folder: Path, prefix: str, platform: Platform) -> None:
    """Install downloaded packages into `folder`, patched to run from `prefix`. Their link scripts are not run."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        try:
            records = [_local_record(package, path, Path(scratch)) for package, path in files.items()]
            installing = rattler.install(
                records,
                folder,
                cache_dir=Path(scratch, "packages"),
                platform=rattler.Subdir(platform.conda_subdir),
                execute_link_scripts=False,
                show_progress=False,
                alternative_target_prefix=prefix,
            )
            asyncio.run(installing)
        except _INSTALL_ERRORS as error:
            is_fault_of_machine = getattr(error, "errno", None) or re.search("No space left|quota", str(error))
            error_class = MachineError if is_fault_of_machine else BuildError
            raise error_class("can't install the conda packages", str(error)) from error


def _local_record(package: CondaPackage, path: Path, scratch: Path) -> rattler.RepoDataRecord:
    """Return a record by which rattler installs a downloaded package, without asking the channel about it."""
    archive = scratch / package.filename  # the name tells the archive's format, and the cache has it under a hash
    archive.symlink_to(path)
    index_json = scratch / f"{package.name}.json"
    index_json.write_bytes(_read_index_json(archive))
    record = rattler.PackageRecord.from_index_json(index_json, package.size, package.sha256)
    return rattler.RepoDataRecord(record, package.filename, archive.as_uri(), scratch.as_uri())


def _read_index_json(archive: Path) -> bytes:
    """Return a package's index.json. Raises BuildError if the package unpacks to more than the limit."""
    if archive.name.endswith(".tar.bz2"):  # it is slow to inflate, and rattler would do that once for each section
        return _read_index_json_of_tar(archive)
    return asyncio.run(_read_index_json_of_conda(archive))


def _read_index_json_of_tar(archive: Path) -> bytes:
    index_json = b""
    unpacked = 0
    with tarfile.open(archive, "r:bz2") as tar:
        for member in tar:
            unpacked += member.size
            _check_unpacked_size(archive, unpacked)
            file = tar.extractfile(member) if member.name == _INDEX_JSON else None
            if file:
                index_json = file.read(MOST_IN_MEMORY)
    return index_json


async def _read_index_json_of_conda(archive: Path) -> bytes:
    index_json = b""
    unpacked = 0
    package = await package_streaming.PackageArchive.from_path(archive)
    for section in ("info", "pkg"):
        async for entry in package.stream(section):
            unpacked += entry.size
            _check_unpacked_size(archive, unpacked)
            if entry.name == _INDEX_JSON and entry.size < MOST_IN_MEMORY:
                index_json = await entry.read()
    return index_json


def _check_unpacked_size(archive: Path, unpacked: int) -> None:
    if unpacked > MOST_UNPACKED:
        raise BuildError(f"{archive.name} unpacks to more than the limit of {human_size(MOST_UNPACKED)}")
