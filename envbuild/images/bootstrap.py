"""A Debian root file system made from Debian's packages, for sites that reach no container registry."""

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


def _path(suite: str, stamp: str | None) -> Path:
    return cache_dir() / "bootstrap" / f"{suite}{f'-{stamp}' if stamp else ''}.tar"


def is_cached(suite: str, stamp: str | None = None) -> bool:
    """Tell whether the cache has a sound copy of this root file system."""
    path = _path(suite, stamp)
    return path.exists() and read_record(path.with_suffix(".json")) == sha256_file(path)


def can_bootstrap(suite: str, stamp: str | None = None) -> bool:
    return shutil.which("mmdebstrap") is not None or is_cached(suite, stamp)


def no_mmdebstrap(suite: str) -> MachineError:
    hint = f'sudo apt-get install mmdebstrap debian-archive-keyring, or set base = "debian:{suite}-slim"'
    return MachineError(f"can't make bootstrap:{suite}", "mmdebstrap is not installed", hint)


def rootfs(suite: str, log: IO[bytes], stamp: str | None = None) -> Path:
    """The same bytes for as long as Debian's packages stay the same. Another `stamp` takes those of today."""
    path = _path(suite, stamp)
    if is_cached(suite, stamp):
        return path
    if not shutil.which("mmdebstrap"):
        raise no_mmdebstrap(suite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent) as raw:
        command = [
            "mmdebstrap",
            "--variant=minbase",
            f"--architectures={AMD64.oci}",
            "--include=ca-certificates",
            suite,
            "-",
        ]
        environment = {**os.environ, "LC_ALL": "C", "TZ": "UTC", "SOURCE_DATE_EPOCH": str(MTIME)}
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=raw, stderr=subprocess.PIPE, env=environment, umask=0o022
        )
        log.write(done.stderr)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            why = "\n".join([line for line in lines if line.startswith("E:")][:3] or lines[-3:])
            hint = "check the suite's name and the network; without root, mmdebstrap needs the uidmap package"
            raise MachineError(f"can't make bootstrap:{suite}", why, hint)
        raw.seek(0)
        with replacing(path) as out, tarfile.open(fileobj=raw) as old, tarfile.open(fileobj=out, mode="w") as new:
            for member in old:
                if member.name not in _HOST_FILES:
                    new.addfile(member, old.extractfile(member) if member.isreg() else None)
    write_record(path.with_suffix(".json"), sha256_file(path))
    return path
