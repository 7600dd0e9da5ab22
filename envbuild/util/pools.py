"""Runs several kinds of work at once, each on its own threads, and hands every result to the calling thread."""

from __future__ import annotations

import queue
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from envbuild.util.cache import active_cache, use_on_this_thread

T = TypeVar("T")


def thread_pool(width: int, name: str = "") -> futures.ThreadPoolExecutor:
    """Return a pool whose threads use the caller's cache."""
    return futures.ThreadPoolExecutor(width, name, use_on_this_thread, (active_cache(),))


class WorkerPools:
    """A thread pool for each kind of work.

    Only the calling thread sees results, so nothing is recorded from work that an interrupt cut short.
    """

    def __init__(self) -> None:
        self._pools: dict[str, futures.ThreadPoolExecutor] = {}
        self._pending: dict[futures.Future[Any], tuple[str, Callable[[Any], None]]] = {}
        self._ended: queue.SimpleQueue[futures.Future[Any]] = queue.SimpleQueue()
        self._counts: Counter[str] = Counter()

    def add(self, kind: str, width: int) -> None:
        """Allow this many pieces of one kind of work at once."""
        self._pools[kind] = thread_pool(width, kind)

    def start(self, kind: str, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """Queue a piece of work. `finish` passes its result to `then`."""
        future = self._pools[kind].submit(work)
        self._pending[future] = kind, then
        self._counts[kind] += 1
        future.add_done_callback(self._ended.put)

    def finish(self, kind: str | None = None) -> None:
        """Hand over results until that kind, or every kind, is idle."""
        while self._counts[kind] if kind else self._pending:
            try:
                future = self._ended.get(timeout=0.2)  # a signal that another thread got is seen only on waking
            except queue.Empty:
                continue
            name, then = self._pending.pop(future)
            self._counts[name] -= 1
            then(future.result())

    def cancel(self) -> None:
        """Drop the work that has not started."""
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def await_threads(self, seconds: float) -> None:
        """Wait, for at most so long, until the work that has started has ended."""
        futures.wait([future for future in self._pending if not future.cancelled()], seconds)
