"""Locks that make threads take turns by a key, and processes by a file."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from envbuild.util.progress import Progress


class KeyedLock:
    """A lock for each key. `with locks[key]` lets one thread make a thing while the others that want it wait."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def __getitem__(self, key: Hashable) -> threading.Lock:
        with self._guard:
            return self._locks[key]


@contextlib.contextmanager
def process_lock(path: Path, progress: Progress, doing: str) -> Iterator[bool]:
    """Hold a file lock, and yield whether another process had to be waited for.

    `doing` tells the user what that process is doing.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    guard = FileLock(path)
    waited = False
    try:
        guard.acquire(blocking=False)
    except Timeout:
        with progress.step(f"wait for another envbuild that is {doing}"):
            guard.acquire()
        waited = True
    try:
        yield waited
    finally:
        guard.release()
