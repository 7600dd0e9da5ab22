"""Marks a session as alive, so that another can tell what a killed one left behind from what is still in use.

Each session holds a file lock under `running/` in the cache. Its containers and scaffolds carry that lock's name.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import threading
from pathlib import Path

from filelock import FileLock, Timeout

from envbuild.util.cache import SignOfLife, active_cache, cache_dir
from envbuild.util.files import fingerprint

_arriving = threading.Lock()


class _Presence:
    """A session's sign of life in one cache."""

    def __init__(self) -> None:
        self.name = _family() + os.urandom(4).hex()
        self.scratch = _folder() / self.name
        self._lock = FileLock(_folder() / f"{self.name}.lock", thread_local=False)
        self._lock.acquire()

    def end(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock.release()
        with contextlib.suppress(OSError):
            Path(self._lock.lock_file).unlink()


def _folder() -> Path:
    folder = cache_dir() / "running"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _family() -> str:
    """Starts the name of each run that uses this cache. Of other runs on the same engine, nothing can be told."""
    folder = _folder()
    return fingerprint(socket.gethostname(), str(folder), folder.stat().st_ino)[:8]


def _presence() -> SignOfLife:
    cache = active_cache()
    with _arriving:
        if cache.presence is None:
            cache.presence = _Presence()
        return cache.presence


def name() -> str:
    """Return this session's name. The first call marks the session as alive."""
    return _presence().name


def mark() -> str:
    """For one container or image of this run."""
    return f"{name()}-{os.urandom(4).hex()}"


def scratch() -> Path:
    """A folder that goes when this run ends, or else when the next one starts."""
    folder = _presence().scratch
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _is_alive(run: str) -> bool:
    path = _folder() / f"{run}.lock"
    try:
        if path.exists():
            with FileLock(path, blocking=False):
                pass
    except Timeout:
        return True
    return False


def has_ended(marked: str) -> bool:
    run = marked.partition("-")[0]
    return run.isalnum() and run.startswith(_family()) and not _is_alive(run)


def others() -> list[str]:
    """The other runs that are using this cache now."""
    own = name()
    return [path.stem for path in _folder().glob("*.lock") if path.stem != own and _is_alive(path.stem)]


def abandoned() -> list[Path]:
    """Scratch folders and marks, less any mark so new that its run may be about to take it."""
    own = (_folder() / f"{name()}.lock").stat().st_mtime
    found = []
    for path in _folder().iterdir():
        with contextlib.suppress(FileNotFoundError):
            ours = re.fullmatch(r"[0-9a-f]{16}(\.lock)?", path.name)
            if ours and (path.is_dir() or path.stat().st_mtime < own - 10) and not _is_alive(path.stem):
                found.append(path)
    return found
