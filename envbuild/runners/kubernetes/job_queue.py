"""Keeps a number of Jobs in flight until each has a result. A Job is deleted only once its result has been taken."""

from __future__ import annotations

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from envbuild.config.kubernetes import ClusterSettings
from envbuild.engine import Ending
from envbuild.errors import MachineError
from envbuild.runners.kubernetes.client import Api, ApiRefusedError, AwayError, Object
from envbuild.runners.kubernetes.manifest import CELL_NOTE, HOST_LABEL, RUN_LABEL, job_of, what_runs
from envbuild.runners.kubernetes.pod_state import TESTED, Ended, State, Waiting, state_of
from envbuild.runners.kubernetes.watch import JobWatch, uid_of
from envbuild.suite.output import Broken
from envbuild.util.files import fingerprint
from envbuild.util.progress import Progress


@dataclass(frozen=True)
class PodOutput:
    log: bytes
    ending: Ending
    node: str


@dataclass(frozen=True)
class QueuedJob:
    cell_id: str
    title: str
    template: Object
    take: Callable[[PodOutput | Broken], object]  # has to store the result before it returns
    key: str  # of all that it tests; a Job that an earlier run left with this key is taken up


@dataclass
class _Flying:
    task: QueuedJob
    name: str
    since: float  # when it came to wait as it does now
    waiting: Waiting | None = None


class JobQueue:
    def __init__(self, api: Api, owner: str, settings: ClusterSettings, progress: Progress) -> None:
        self.api, self.settings, self.progress = api, settings, progress
        self.labels = {RUN_LABEL: owner, HOST_LABEL: fingerprint(socket.gethostname())[:16]}
        self.watch = JobWatch(api, f"{RUN_LABEL}={owner}")
        self._flying: dict[str, _Flying] = {}  # by uid

    def _name(self, task: QueuedJob) -> str:
        return f"envbuild-{fingerprint(self.labels[RUN_LABEL], task.key)[:20]}"

    def run(self, tasks: Sequence[QueuedJob], spared: Collection[str] = ()) -> None:
        """Jobs that this host left and no task wants are deleted, but for those of the cells in `spared`."""
        pending = {self._name(task): task for task in tasks}
        self.watch.wait(0)
        for uid, job in list(self.watch.jobs.items()):
            about = job["metadata"]
            if task := pending.pop(about["name"], None):
                self.progress.say(f"{task.title}: taking up the Job {about['name']}")
                self._flying[uid] = _Flying(task, about["name"], time.monotonic())
            elif self._is_stale(about, spared):
                self._delete(about["name"], uid)
        try:
            with self.progress.step(f"run {len(tasks)} Job{'s' * (len(tasks) != 1)}", len(tasks), not tasks) as advance:
                self._fly(deque(pending.items()), advance)
        except AwayError as error:
            raise MachineError(error.what, error.why, "run again, which takes up the Jobs that are left") from error
        except KeyboardInterrupt:
            self._abandon()
            raise

    def _is_stale(self, about: Object, spared: Collection[str]) -> bool:
        here = about["labels"].get(HOST_LABEL) == self.labels[HOST_LABEL]
        return here and about.get("annotations", {}).get(CELL_NOTE) not in spared

    def _fly(self, pending: deque[tuple[str, QueuedJob]], advance: Callable[[int], None]) -> None:
        while pending or self._flying:
            while pending and len(self._flying) < self.settings.in_flight:
                if not self._start(*pending.popleft()):
                    advance(1)
            self.watch.wait(0.5 if self._flying else 0)
            for uid, flying in list(self._flying.items()):
                if result := self._result(uid, flying):
                    self._land(uid, result)
                    advance(1)

    def _start(self, name: str, task: QueuedJob) -> bool:
        try:
            job = self.api.create_job(job_of(name, task.template, self.labels, task.cell_id, self.settings))
        except ApiRefusedError as error:
            task.take(Broken.by(error))
            return False
        self.watch.add(job)
        self._flying[uid_of(job)] = _Flying(task, name, time.monotonic())
        return True

    def _land(self, uid: str, result: PodOutput | Broken) -> None:
        flying = self._flying[uid]
        flying.task.take(result)
        self._delete(flying.name, uid)
        del self._flying[uid]

    def _delete(self, name: str, uid: str) -> None:
        self.api.delete_job(name, uid)
        self.watch.forget(uid)

    def _state(self, uid: str) -> State:
        return state_of(self.watch.jobs.get(uid), self.watch.pods_of(uid))

    def _result(self, uid: str, flying: _Flying) -> PodOutput | Broken | None:
        state = self._state(uid)
        if isinstance(state, Broken):
            self.watch.look_again(uid)
            state = self._state(uid)
        if isinstance(state, Ended):
            return self._output(flying.task, state)
        return self._overdue(uid, flying, state) if isinstance(state, Waiting) else state

    def _output(self, task: QueuedJob, ended: Ended) -> PodOutput | Broken:
        spec = ended.pod["spec"]
        if what_runs(spec) != what_runs(task.template["spec"]):
            return Broken("the cluster ran another image or command than was asked for, as an admission hook may")
        try:
            log = self._log(ended.pod["metadata"]["name"])
        except ApiRefusedError as error:
            return Broken(f"the pod's log can't be read: {error.why}")
        if log.startswith((b"unable to retrieve container logs", b"failed to try resolving symlinks")):
            return Broken(f"the pod's log can't be read: {log[:200].decode(errors='replace')}")
        return PodOutput(log, ended.ending, spec.get("nodeName", ""))

    def _log(self, pod: str) -> bytes:
        """It is the server that answers for a node which is away, and only the server is worth a long wait."""
        with contextlib.suppress(AwayError):
            return self.api.log(pod, TESTED)
        self.api.list("jobs", limit="1")
        try:
            return self.api.log(pod, TESTED)
        except AwayError as error:
            raise ApiRefusedError(500, error.what, error.why) from error

    def _overdue(self, uid: str, flying: _Flying, now: Waiting) -> Broken | None:
        """A running Job has deadlines of its own, which the cluster keeps."""
        if not self.watch.is_current or flying.waiting is None or now.kind != flying.waiting.kind:
            flying.since = time.monotonic()
        if now.why and (flying.waiting is None or now.why[:24] != flying.waiting.why[:24]) and self.watch.pods_of(uid):
            self.progress.say(f"{flying.task.title}: waiting, as {now.why}")
        flying.waiting = now
        limit = {"stuck": self.settings.schedule_timeout, "queued": self.settings.queue_timeout}.get(now.kind)
        if limit is None or time.monotonic() - flying.since < limit:
            return None
        warning = "" if now.why and self.watch.pods_of(uid) else self._last_warning(uid)
        return Broken(f"after {limit} s, {now.why or 'the pod has not started'}{warning}")

    def _last_warning(self, uid: str) -> str:
        about = [uid, *map(uid_of, self.watch.pods_of(uid))][-1]
        with contextlib.suppress(ApiRefusedError):
            for event in self.api.list("events", fieldSelector=f"involvedObject.uid={about},type=Warning")["items"][
                -1:
            ]:
                return f": {event.get('message', '')}"
        return ""

    def _abandon(self) -> None:
        """Those that have ended keep their results. Every other Job of this run goes, one just being made too."""
        with contextlib.suppress(MachineError):
            for uid, flying in list(self._flying.items()):
                self.api.give_up_soon()
                if isinstance(state := self._state(uid), Ended):
                    self._land(uid, self._output(flying.task, state))
            selector = ",".join(map("=".join, self.labels.items()))
            self.api.give_up_soon()
            for job in self.api.list("jobs", labelSelector=selector)["items"]:
                if uid_of(job) in self._flying or uid_of(job) not in self.watch.jobs:
                    self._delete(job["metadata"]["name"], uid_of(job))
