"""Keeps a number of Jobs in flight until each has an outcome. A Job is deleted only once its outcome is stored."""

from __future__ import annotations

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from envbuild.config.kubernetes import ClusterSettings
from envbuild.engine import Ending
from envbuild.errors import MachineError
from envbuild.runners.kubernetes.client import Api, ApiRefusedError, AwayError
from envbuild.runners.kubernetes.manifest import CELL_ANNOTATION, HOST_LABEL, OWNER_LABEL, job_of, what_runs
from envbuild.runners.kubernetes.objects import Object, uid_of
from envbuild.runners.kubernetes.pod_state import TESTED, Ended, State, Waiting, state_of
from envbuild.runners.kubernetes.watch import JobWatch
from envbuild.suite.output import Broken
from envbuild.util.files import fingerprint
from envbuild.util.progress import Advance, Progress
from envbuild.util.text import plural

_POLL_SECONDS = 0.5
_REASON_PREFIX = 24  # reasons for waiting that start with this many equal characters are told only once
# A node that has lost a log may answer with success, and one of these in the log's place.
_LOST_LOG_MESSAGES = (b"unable to retrieve container logs", b"failed to try resolving symlinks")


@dataclass(frozen=True)
class PodOutput:
    """What the suite printed in a pod, how it ended, and the name of the node that it ran on."""

    log: bytes
    ending: Ending
    node: str


@dataclass(frozen=True)
class QueuedJob:
    """A Job that is to be run."""

    cell_id: str
    title: str
    template: Object  # of its pod
    on_outcome: Callable[[PodOutput | Broken], object]  # has to store the outcome before it returns
    key: str  # a hash of all that it tests; a Job that an earlier session left with this key is taken up


@dataclass
class _ActiveJob:
    """A Job that the cluster has, and whose outcome is not yet stored."""

    queued: QueuedJob
    name: str
    waiting_since: float  # when its present kind of waiting began
    waiting: Waiting | None = None


class JobQueue:
    """Runs the Jobs of one owner, which stands for one results file. All its methods are for one thread."""

    def __init__(self, api: Api, owner: str, settings: ClusterSettings, progress: Progress) -> None:
        self._api = api
        self._settings = settings
        self._progress = progress
        self._labels = {OWNER_LABEL: owner, HOST_LABEL: fingerprint(socket.gethostname())[:16]}
        self._watch = JobWatch(api, f"{OWNER_LABEL}={owner}")
        self._active: dict[str, _ActiveJob] = {}  # by uid

    def run(self, jobs: Sequence[QueuedJob], spared: Collection[str] = ()) -> None:
        """Run these Jobs, and return once each has been given its outcome.

        Any other Jobs that this host has left for the owner are deleted, unless `spared` has their cells' ids.
        """
        pending = {self._name_of(job): job for job in jobs}
        self._take_up_or_delete_leftovers(pending, spared)
        try:
            with self._progress.step(f"run {plural(len(jobs), 'Job')}", len(jobs), quiet=not jobs) as advance:
                self._run_until_done(deque(pending.items()), advance)
        except AwayError as error:
            raise MachineError(error.what, error.why, "run again, which takes up the Jobs that are left") from error
        except KeyboardInterrupt:
            self._abandon()
            raise

    def close(self) -> None:
        """Stop watching the cluster."""
        self._watch.close()

    def _name_of(self, job: QueuedJob) -> str:
        """Return a Job's name, which is the same in every session that asks for the same test."""
        return f"envbuild-{fingerprint(self._labels[OWNER_LABEL], job.key)[:20]}"

    def _take_up_or_delete_leftovers(self, pending: dict[str, QueuedJob], spared: Collection[str]) -> None:
        """Deal with the Jobs that the cluster has already. Those that are still wanted are taken out of `pending`."""
        self._watch.wait(0)
        for uid, job in list(self._watch.jobs.items()):
            name = job["metadata"]["name"]
            if queued := pending.pop(name, None):
                self._progress.say(f"{queued.title}: taking up the Job {name}")
                self._active[uid] = _ActiveJob(queued, name, time.monotonic())
            elif self._may_delete(job["metadata"], spared):
                self._delete(name, uid)

    def _may_delete(self, metadata: Object, spared: Collection[str]) -> bool:
        """Tell whether an unwanted Job was made by this host, for a cell that is not spared."""
        is_from_this_host = metadata["labels"].get(HOST_LABEL) == self._labels[HOST_LABEL]
        cell_id = metadata.get("annotations", {}).get(CELL_ANNOTATION)
        return is_from_this_host and cell_id not in spared

    def _run_until_done(self, pending: deque[tuple[str, QueuedJob]], advance: Advance) -> None:
        while pending or self._active:
            while pending and len(self._active) < self._settings.in_flight:
                name, queued = pending.popleft()
                if not self._start(name, queued):
                    advance(1)
            self._watch.wait(_POLL_SECONDS if self._active else 0)
            for uid, active in list(self._active.items()):
                if outcome := self._outcome(uid, active):
                    self._finish(uid, outcome)
                    advance(1)

    def _start(self, name: str, queued: QueuedJob) -> bool:
        """Create a Job, and tell whether that worked. If the server refuses, the refusal is the Job's outcome."""
        try:
            job = self._api.create_job(job_of(name, queued.template, self._labels, queued.cell_id, self._settings))
        except ApiRefusedError as error:
            queued.on_outcome(Broken.by(error))
            return False
        self._watch.add(job)
        self._active[uid_of(job)] = _ActiveJob(queued, name, time.monotonic())
        return True

    def _finish(self, uid: str, outcome: PodOutput | Broken) -> None:
        """Hand over a Job's outcome, and only then delete the Job."""
        active = self._active[uid]
        active.queued.on_outcome(outcome)
        self._delete(active.name, uid)
        del self._active[uid]

    def _delete(self, name: str, uid: str) -> None:
        self._api.delete_job(name, uid)
        self._watch.forget(uid)

    def _state(self, uid: str) -> State:
        return state_of(self._watch.jobs.get(uid), self._watch.pods_of(uid))

    def _outcome(self, uid: str, active: _ActiveJob) -> PodOutput | Broken | None:
        """Return a Job's outcome, or None while it is worth waiting for."""
        state = self._state(uid)
        if isinstance(state, Broken):  # the two watches don't keep step, so a Job's end can be told before its pod's
            self._watch.refresh_pods(uid)
            state = self._state(uid)
        if isinstance(state, Ended):
            return self._output(active.queued, state)
        if isinstance(state, Waiting):
            self._note_waiting(uid, active, state)
            return self._overdue(uid, state, active.waiting_since)
        return state

    def _output(self, queued: QueuedJob, ended: Ended) -> PodOutput | Broken:
        """Return the output of a pod that has ended, provided that it ran what was asked for and has a log."""
        spec = ended.pod["spec"]
        if what_runs(spec) != what_runs(queued.template["spec"]):
            return Broken("the cluster ran another image or command than was asked for, as an admission hook may")
        try:
            log = self._read_log(ended.pod["metadata"]["name"])
        except ApiRefusedError as error:
            return Broken(f"the pod's log can't be read: {error.why}")
        if log.startswith(_LOST_LOG_MESSAGES):
            return Broken(f"the pod's log can't be read: {log[:200].decode(errors='replace')}")
        return PodOutput(log, ended.ending, spec.get("nodeName", ""))

    def _read_log(self, pod: str) -> bytes:
        """Return the suite's log. Raises ApiRefusedError if the pod's node is away.

        The server answers for a node that is away as if it were away itself, and only the server is worth a long wait.
        """
        with contextlib.suppress(AwayError):
            return self._api.log(pod, TESTED)
        self._api.list("jobs", limit="1")  # this waits for the server
        try:
            return self._api.log(pod, TESTED)
        except AwayError as error:
            raise ApiRefusedError(HTTPStatus.INTERNAL_SERVER_ERROR, error.what, error.why) from error

    def _note_waiting(self, uid: str, active: _ActiveJob, waiting: Waiting) -> None:
        """Note how a Job waits, and say why if that is new. Its clock starts over while the watch is broken."""
        before = active.waiting
        if not self._watch.is_current or before is None or waiting.kind != before.kind:
            active.waiting_since = time.monotonic()
        is_new_reason = before is None or waiting.why[:_REASON_PREFIX] != before.why[:_REASON_PREFIX]
        if waiting.why and is_new_reason and self._watch.pods_of(uid):
            self._progress.say(f"{active.queued.title}: waiting, as {waiting.why}")
        active.waiting = waiting

    def _overdue(self, uid: str, waiting: Waiting, since: float) -> Broken | None:
        """Return the outcome of a Job that has waited too long. The cluster enforces a running Job's deadlines."""
        limits = {"stuck": self._settings.schedule_timeout, "queued": self._settings.queue_timeout}
        limit = limits.get(waiting.kind)
        if limit is None or time.monotonic() - since < limit:
            return None
        why = f"after {limit} s, {waiting.why or 'the pod has not started'}"
        pod_tells_why = bool(waiting.why and self._watch.pods_of(uid))
        warning = None if pod_tells_why else self._last_warning(uid)
        return Broken(why if warning is None else f"{why}: {warning}")

    def _last_warning(self, uid: str) -> str | None:
        """Return the cluster's last warning about a Job's newest pod, or about the Job if it has none."""
        pods = self._watch.pods_of(uid)
        subject_uid = uid_of(pods[-1]) if pods else uid
        try:
            events = self._api.list("events", fieldSelector=f"involvedObject.uid={subject_uid},type=Warning")["items"]
        except ApiRefusedError:
            return None
        return str(events[-1].get("message", "")) if events else None

    def _abandon(self) -> None:
        """Store the outcomes of the Jobs that have ended, and delete this session's other Jobs."""
        with contextlib.suppress(MachineError):
            for uid, active in list(self._active.items()):
                self._api.give_up_soon()
                state = self._state(uid)
                if isinstance(state, Ended):
                    self._finish(uid, self._output(active.queued, state))
            selector = ",".join(f"{label}={value}" for label, value in self._labels.items())
            self._api.give_up_soon()
            for job in self._api.list("jobs", labelSelector=selector)["items"]:
                uid = uid_of(job)
                was_being_created = uid not in self._watch.jobs
                if uid in self._active or was_being_created:
                    self._delete(job["metadata"]["name"], uid)
