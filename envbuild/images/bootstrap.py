"""Makes a Debian root file system from Debian's packages, for sites that reach no container registry.

A `stamp` is the time at which the lock last told a base to refresh. Each stamp has its own copy in the cache.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from envbuild.catalog.platform import AMD64
from envbuild.errors import MachineError
from envbuild.util.cache import cache_dir
from envbuild.util.files import read_record, replacing, sha256_file, write_record
from envbuild.util.tar import MTIME

# mmdebstrap copies these from the host, and Docker supplies its own.
_HOST_FILES = ("./etc/hostname", "./etc/resolv.conf")
_QUOTED_LINES = 3  # of mmdebstrap's output, when it fails


def _cached_path(suite: str, stamp: str | None) -> Path:
    name = f"{suite}-{stamp}" if stamp else suite
    return cache_dir() / "bootstrap" / f"{name}.tar"


def is_cached(suite: str, stamp: str | None = None) -> bool:
    """Tell whether the cache has a sound copy of this root file system."""
    path = _cached_path(suite, stamp)
    return path.exists() and read_record(path.with_suffix(".json")) == sha256_file(path)


def can_bootstrap(suite: str, stamp: str | None = None) -> bool:
    """Tell whether this root file system is in the cache, or mmdebstrap is installed to make it."""
    return shutil.which("mmdebstrap") is not None or is_cached(suite, stamp)


def no_mmdebstrap(suite: str) -> MachineError:
    """Return the error for a machine that lacks mmdebstrap."""
    hint = f'sudo apt-get install mmdebstrap debian-archive-keyring, or set base = "debian:{suite}-slim"'
    return MachineError(f"can't make bootstrap:{suite}", "mmdebstrap is not installed", hint)


def rootfs(suite: str, log: IO[bytes], stamp: str | None = None) -> Path:
    """Return the path of a root file system's tar archive in the cache, making it first if need be.

    Making it again gives the same bytes for as long as Debian's packages stay the same.
    """
    path = _cached_path(suite, stamp)
    if is_cached(suite, stamp):
        return path
    if not shutil.which("mmdebstrap"):
        raise no_mmdebstrap(suite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent) as draft:
        _run_mmdebstrap(suite, draft, log)
        draft.seek(0)
        with replacing(path) as out:
            _copy_without_host_files(draft, out)
    write_record(path.with_suffix(".json"), sha256_file(path))
    return path


def _run_mmdebstrap(suite: str, out: IO[bytes], log: IO[bytes]) -> None:
    """Write a minimal Debian system to `out` as a tar archive."""
    command = [
        "mmdebstrap",
        "--variant=minbase",
        f"--architectures={AMD64.oci}",
        "--include=ca-certificates",
        suite,
        "-",
    ]
    environment = {**os.environ, "LC_ALL": "C", "TZ": "UTC", "SOURCE_DATE_EPOCH": str(MTIME)}
    process = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=out, stderr=subprocess.PIPE, env=environment, umask=0o022
    )
    log.write(process.stderr)
    if process.returncode:
        lines = process.stderr.decode(errors="replace").splitlines()
        error_lines = [line for line in lines if line.startswith("E:")]
        why = "\n".join(error_lines[:_QUOTED_LINES] or lines[-_QUOTED_LINES:])
        hint = "check the suite's name and the network; without root, mmdebstrap needs the uidmap package"
        raise MachineError(f"can't make bootstrap:{suite}", why, hint)


def _copy_without_host_files(source: IO[bytes], out: IO[bytes]) -> None:
    with tarfile.open(fileobj=source) as original, tarfile.open(fileobj=out, mode="w") as copy:
        for member in original:
            if member.name not in _HOST_FILES:
                copy.addfile(member, original.extractfile(member) if member.isreg() else None)
