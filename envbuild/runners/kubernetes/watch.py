"""Keeps a copy of some Jobs and their pods current, with one watch on each of the two kinds."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from envbuild.errors import MachineError
from envbuild.runners.kubernetes.client import PATIENCE, Api
from envbuild.runners.kubernetes.objects import Object, uid_of

_KINDS = ("jobs", "pods")
_LIST = "LIST"  # stands beside Kubernetes' own types of event, for a whole listing
_RECONNECT_SECONDS = 1


@dataclass(frozen=True)
class _Event:
    """A change or a listing, on its way from a watch's thread to the copy."""

    kind: str
    type: str
    content: Object
    requested_at: float  # when the request that brought it was made


@dataclass(frozen=True)
class _Outage:
    """A watch that is broken, with its latest error."""

    since: float
    error: MachineError


class JobWatch:
    """The Jobs and pods that a label selector takes.

    Only the thread that made it reads and changes the copy. The watches' threads queue their events for `wait`.
    """

    def __init__(self, api: Api, selector: str) -> None:
        self.jobs: dict[str, Object] = {}  # by uid
        self._api = api
        self._selector = selector
        self._pods: dict[str, dict[str, Object]] = {}  # by their Job's uid, then by their own
        self._added_at: dict[str, float] = {}  # when each Job was given to `add`, by its uid
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._outages: dict[str, _Outage] = {}  # by kind
        self._closed = threading.Event()
        for kind in _KINDS:
            listing = api.list(kind, labelSelector=selector)
            self._apply_listing(kind, listing, time.monotonic())
            version = listing["metadata"]["resourceVersion"]
            threading.Thread(target=self._follow, args=(kind, version), daemon=True).start()

    def close(self) -> None:
        """Let the watches' threads end."""
        self._closed.set()

    @property
    def is_current(self) -> bool:
        """Whether both watches are working."""
        return not self._outages

    def add(self, job: Object) -> None:
        """Add a Job that was just created, of which the watch may not have told yet."""
        self.jobs.setdefault(uid_of(job), job)
        self._added_at[uid_of(job)] = time.monotonic()

    def pods_of(self, job_uid: str) -> list[Object]:
        """Return a Job's pods, oldest first. Those that have been deleted stay, with a `deletionTimestamp`."""
        pods = self._pods.get(job_uid, {}).values()
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def forget(self, job_uid: str) -> None:
        """Drop a Job and its pods from the copy."""
        self.jobs.pop(job_uid, None)
        self._pods.pop(job_uid, None)

    def refresh_pods(self, job_uid: str) -> None:
        """Read a Job's pods from the server now, without waiting for their watch."""
        for pod in self._api.list("pods", labelSelector=f"{self._selector},controller-uid={job_uid}")["items"]:
            self._apply_change("pods", pod, is_deleted=False)

    def wait(self, seconds: float) -> None:
        """Wait up to this long for an event, and apply all that have come. Raises if a watch is broken for too long."""
        with contextlib.suppress(queue.Empty):
            self._apply(self._events.get(timeout=seconds))
            while True:
                self._apply(self._events.get_nowait())
        for outage in list(self._outages.values()):
            if time.monotonic() - outage.since > PATIENCE:
                raise outage.error

    def _apply(self, event: _Event) -> None:
        if event.type == _LIST:
            self._apply_listing(event.kind, event.content, event.requested_at)
        else:
            self._apply_change(event.kind, event.content, is_deleted=event.type == "DELETED")

    def _apply_listing(self, kind: str, listing: Object, requested_at: float) -> None:
        """Bring the copy into line with a listing. What that lacks was deleted, unless it is newer than the request."""
        listed = {uid_of(resource) for resource in listing["items"]}
        for resource in self._known(kind):
            uid = uid_of(resource)
            if uid not in listed and self._added_at.get(uid, 0) < requested_at:
                self._apply_change(kind, resource, is_deleted=True)
        for resource in listing["items"]:
            self._apply_change(kind, resource, is_deleted=False)

    def _known(self, kind: str) -> list[Object]:
        if kind == "jobs":
            return list(self.jobs.values())
        return [pod for pods in self._pods.values() for pod in pods.values()]

    def _apply_change(self, kind: str, resource: Object, is_deleted: bool) -> None:
        uid = uid_of(resource)
        if kind == "pods":
            if is_deleted:
                resource["metadata"].setdefault("deletionTimestamp", "unknown")
            for owner in resource["metadata"].get("ownerReferences", ()):
                self._pods.setdefault(owner["uid"], {})[uid] = resource
        elif is_deleted:
            self.jobs.pop(uid, None)
        else:
            self.jobs[uid] = resource

    def _follow(self, kind: str, version: str | None) -> None:
        """Watch one kind until the copy is closed. A watch that ends is resumed, and one that breaks starts over."""
        while not self._closed.is_set():
            try:
                version = self._queue_events(kind, version)
            except MachineError as error:
                version = None
                self._note_outage(kind, error)
            except (ValueError, KeyError) as error:
                version = None
                self._note_outage(kind, MachineError(f"the watch on {kind} broke", str(error)))
            self._closed.wait(_RECONNECT_SECONDS)

    def _queue_events(self, kind: str, version: str | None) -> str | None:
        """Queue the events of one watch. Return the resource version to resume from, or None to start over."""
        requested_at = time.monotonic()
        for event_type, content in self._read_events(kind, version):
            if event_type == "ERROR":  # as when the server no longer has that version
                return None
            version = content["metadata"]["resourceVersion"]
            if version is None or self._closed.is_set():
                break
            if event_type != "BOOKMARK":
                self._events.put(_Event(kind, event_type, content, requested_at))
        return version

    def _read_events(self, kind: str, version: str | None) -> Iterator[tuple[str, Object]]:
        """Yield the type and the content of each event after a version. With no version, a listing comes first."""
        if version is None:
            listing = self._api.list(kind, labelSelector=self._selector)
            version = listing["metadata"]["resourceVersion"]
            yield _LIST, listing
        with self._api.watch(kind, self._selector, version) as events:
            self._outages.pop(kind, None)
            for event in events:
                yield event["type"], event["object"]

    def _note_outage(self, kind: str, error: MachineError) -> None:
        ongoing = self._outages.get(kind)
        since = ongoing.since if ongoing else time.monotonic()
        self._outages[kind] = _Outage(since, error)
