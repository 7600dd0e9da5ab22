"""Remembers for a day which build of each Python was the newest.

A new project then gets the Python of its neighbours, whose layer and bytecode are made already, and needs no solve.
"""

from __future__ import annotations

import time
from dataclasses import asdict

from envbuild.catalog.platform import Platform
from envbuild.net.conda_question import CondaPackage
from envbuild.util.cache import cache_dir
from envbuild.util.files import fingerprint, read_record, write_record
from envbuild.util.versions import Ver

_REMEMBERED_FOR = 24 * 3600  # seconds


def recent_python(python: Ver, glibc: Ver, platform: Platform) -> list[CondaPackage]:
    """Return a Python with its dependencies. Raises UnsolvableError if conda-forge has none."""
    from envbuild.net import conda  # It loads slowly.

    path = cache_dir() / "pythons" / f"{fingerprint(conda.channel_url(), python, glibc, platform.conda_subdir)}.json"
    record = read_record(path)
    if record and 0 <= time.time() - record["time"] < _REMEMBERED_FOR:
        return [CondaPackage(**fields) for fields in record["packages"]]
    packages = conda.solve_python(python, glibc, platform)
    write_record(path, {"time": time.time(), "packages": [asdict(package) for package in packages]})
    return packages


def forget_pythons() -> None:
    """Make the next lock ask conda-forge, since the user wants what is newest."""
    for path in cache_dir().glob("pythons/*.json"):
        path.unlink(missing_ok=True)
