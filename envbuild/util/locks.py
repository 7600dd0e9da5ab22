"""Taking turns: between threads by a key, and between processes by a file."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from envbuild.util.progress import Progress


class KeyedLock:
    """`with turns[key]` lets one thread make a thing while the others that want it wait."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def __getitem__(self, key: Hashable) -> threading.Lock:
        with self._guard:
            return self._locks[key]


@contextlib.contextmanager
def process_lock(path: Path, progress: Progress, doing: str) -> Iterator[bool]:
    """Yields whether another process had to be waited for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    guard, waited = FileLock(path), False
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
