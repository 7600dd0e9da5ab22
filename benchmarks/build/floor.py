"""The floor under any builder: the time that it takes only to inflate and write each distinct wheel once."""

from __future__ import annotations

import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.build.rig import Figures, Rig, timing
from envbuild.images.wheel import wheel_entries
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.lock.file import LockedFile


def measure(rig: Rig) -> Figures:
    """Inflate the wheels on every core, the largest first, and return the time and the bytes written."""
    figures: Figures = {}
    wheels = sorted((file for file in rig.files if file.is_wheel), key=lambda wheel: wheel.size, reverse=True)
    with (
        tempfile.TemporaryDirectory(dir=rig.folder) as folder,
        timing(figures, "inflate and write"),
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        figures["bytes written"] = sum(pool.map(functools.partial(_inflate, Path(folder)), wheels))
    return figures


def _inflate(folder: Path, wheel: LockedFile) -> int:
    """Write all that a wheel holds into one plain file, and return that file's size."""
    with (folder / wheel.filename).open("wb") as out:
        for entry in wheel_entries(DownloadCache.path(wheel.sha256), wheel.filename):
            if entry.read:
                out.writelines(entry.read())
        return out.tell()
