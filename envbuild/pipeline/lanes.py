"""Work of several kinds at once, each kind on threads of its own, with every result handed to the calling thread."""

from __future__ import annotations

import ctypes
import platform
import queue
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")


def share_one_heap() -> None:
    """glibc gives each thread a heap and seldom takes one back, which doubles the memory of a run."""
    if platform.libc_ver()[0] == "glibc":
        arenas, mapped_from, trimmed_from = -8, -3, -1  # malloc.h's M_ARENA_MAX, M_MMAP_THRESHOLD and M_TRIM_THRESHOLD
        for setting, value in ((arenas, 1), (mapped_from, 4 << 20), (trimmed_from, 16 << 20)):
            ctypes.CDLL(None).mallopt(setting, value)


class Lanes:
    """Only the calling thread sees results, so nothing is recorded from work that an interrupt cut short."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        self._pools = {name: futures.ThreadPoolExecutor(width, name) for name, width in widths.items()}
        self._pending: dict[futures.Future[Any], tuple[str, Callable[[Any], None]]] = {}
        self._ended: queue.SimpleQueue[futures.Future[Any]] = queue.SimpleQueue()
        self._counts: Counter[str] = Counter()

    def start(self, lane: str, work: Callable[[], T], then: Callable[[T], None]) -> None:
        future = self._pools[lane].submit(work)
        self._pending[future] = lane, then
        self._counts[lane] += 1
        future.add_done_callback(self._ended.put)

    def finish(self, lane: str | None = None) -> None:
        """Hand over results until that lane, or every lane, is idle."""
        while self._counts[lane] if lane else self._pending:
            try:
                future = self._ended.get(timeout=0.2)  # a signal that another thread got is seen only on waking
            except queue.Empty:
                continue
            name, then = self._pending.pop(future)
            self._counts[name] -= 1
            then(future.result())

    def cancel(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def await_threads(self, seconds: float) -> None:
        futures.wait([future for future in self._pending if not future.cancelled()], seconds)
