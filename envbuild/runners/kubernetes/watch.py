"""A copy of this run's Jobs and pods, kept current by one watch on each kind."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Iterator

from envbuild.errors import MachineError
from envbuild.runners.kubernetes import client
from envbuild.runners.kubernetes.client import Api, Object

_KINDS = ("jobs", "pods")


def uid_of(item: Object) -> str:
    return str(item["metadata"]["uid"])


class JobWatch:
    """Only the thread that made it reads and changes the copy."""

    def __init__(self, api: Api, selector: str) -> None:
        self.api, self.selector = api, selector
        self.jobs: dict[str, Object] = {}  # by uid
        self._pods: dict[str, dict[str, Object]] = {}  # by their Job's uid, then their own
        self._added: dict[str, float] = {}
        self._news: queue.SimpleQueue[tuple[str, str, Object, float]] = queue.SimpleQueue()
        self._faults: dict[str, tuple[float, MachineError]] = {}
        self._closed = threading.Event()
        for kind in _KINDS:
            listing = api.list(kind, labelSelector=selector)
            self._take(kind, "LIST", listing, time.monotonic())
            version = listing["metadata"]["resourceVersion"]
            threading.Thread(target=self._follow, args=(kind, version), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @property
    def is_current(self) -> bool:
        return not self._faults

    def add(self, job: Object) -> None:
        """One that was just made, of which the watch may not have told yet."""
        self.jobs.setdefault(uid_of(job), job)
        self._added[uid_of(job)] = time.monotonic()

    def pods_of(self, job: str) -> list[Object]:
        """Oldest first. Those that have been deleted stay, marked as such."""
        return sorted(self._pods.get(job, {}).values(), key=lambda pod: pod["metadata"]["creationTimestamp"])

    def forget(self, job: str) -> None:
        self.jobs.pop(job, None)
        self._pods.pop(job, None)

    def look_again(self, job: str) -> None:
        """The two watches don't keep step, so a Job's end can be told before its pod's."""
        for pod in self.api.list("pods", labelSelector=f"{self.selector},controller-uid={job}")["items"]:
            self._take("pods", "MODIFIED", pod, 0)

    def wait(self, seconds: float) -> None:
        """Take in what has happened. Raises once the server has been away for too long."""
        with contextlib.suppress(queue.Empty):
            self._take(*self._news.get(timeout=seconds))
            while True:
                self._take(*self._news.get_nowait())
        for since, fault in list(self._faults.values()):
            if time.monotonic() - since > client.PATIENCE:
                raise fault

    def _take(self, kind: str, what: str, item: Object, asked: float) -> None:
        if what == "LIST":
            listed = set(map(uid_of, item["items"]))
            known = (
                self.jobs.values() if kind == "jobs" else [it for pods in self._pods.values() for it in pods.values()]
            )
            for gone in [it for it in known if uid_of(it) not in listed and self._added.get(uid_of(it), 0) < asked]:
                self._take(kind, "DELETED", gone, asked)
            for each in item["items"]:
                self._take(kind, "MODIFIED", each, asked)
        elif kind == "pods":
            if what == "DELETED":
                item["metadata"].setdefault("deletionTimestamp", "unknown")
            for owner in item["metadata"].get("ownerReferences", ()):
                self._pods.setdefault(owner["uid"], {})[uid_of(item)] = item
        elif what == "DELETED":
            self.jobs.pop(uid_of(item), None)
        else:
            self.jobs[uid_of(item)] = item

    def _follow(self, kind: str, version: str | None) -> None:
        while not self._closed.is_set():
            asked = time.monotonic()
            try:
                for what, item in self._events(kind, version):
                    version = None if what == "ERROR" else item["metadata"]["resourceVersion"]
                    if version is None or self._closed.is_set():
                        break
                    if what != "BOOKMARK":
                        self._news.put((kind, what, item, asked))
            except (MachineError, ValueError, KeyError) as error:
                fault = (
                    error if isinstance(error, MachineError) else MachineError(f"the watch on {kind} broke", str(error))
                )
                version, self._faults[kind] = None, (self._faults.get(kind, (time.monotonic(),))[0], fault)
            self._closed.wait(1)

    def _events(self, kind: str, version: str | None) -> Iterator[tuple[str, Object]]:
        if version is None:
            listing = self.api.list(kind, labelSelector=self.selector)
            version = listing["metadata"]["resourceVersion"]
            yield "LIST", listing
        with self.api.watch(kind, self.selector, version) as events:
            self._faults.pop(kind, None)
            for event in events:
                yield event["type"], event["object"]
