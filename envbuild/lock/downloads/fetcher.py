"""Finds each locked file again under the user's own index settings, and downloads several at a time."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from envbuild.errors import MachineError, redact_file_address
from envbuild.lock.downloads.cache import Store
from envbuild.lock.file import LockedFile, python_of
from envbuild.net import conda
from envbuild.net.simple import list_files, sha256_of
from envbuild.net.uv import UnsatisfiableError, Uv, WheelQuestion
from envbuild.solver.demands import PackageIndex, indexes_by_package
from envbuild.solver.model import Stack
from envbuild.util.files import human_size
from envbuild.util.pools import thread_pool
from envbuild.util.progress import Progress
from envbuild.util.versions import Ver

AT_ONCE = 4
_HINT = "check your uv and pip index settings, or move the lock with `envbuild lock --update`"


def _question_for(stack: Stack, python: Ver, glibc: Ver) -> WheelQuestion:
    """Return a question with no requirements yet, that looks in this cell's indexes."""
    chosen = indexes_by_package(stack.image.origins, python)
    return WheelQuestion(
        requirements=(),
        python=python,
        glibc=glibc,
        platform=stack.image.platform,
        index=stack.build.index,
        dependencies=False,
        project_indexes=stack.image.indexes,
        origins={name: index for name, index in chosen.items() if index},
    )


class Fetcher:
    """Files come in the order in which they were asked for, so the first layers can be loaded while the rest arrive."""

    def __init__(self, store: Store, uv: Uv, progress: Progress) -> None:
        self.store, self.uv, self.progress = store, uv, progress
        self._pool = thread_pool(AT_ONCE)
        self._futures: dict[str, Future[None]] = {}
        self._jobs: dict[str, Callable[[], None]] = {}
        self._locating = threading.Lock()

    def request(self, files: Sequence[LockedFile], stack: Stack, python: Ver, glibc: Ver) -> None:
        question = _question_for(stack, python, glibc)
        for file in files:
            if file.sha256 not in self._futures:
                self._jobs[file.sha256] = functools.partial(self._fetch, file, files, question)
                self._futures[file.sha256] = self._pool.submit(self._jobs[file.sha256])

    def address(self, file: LockedFile, neighbours: Sequence[LockedFile], stack: Stack, glibc: Ver) -> str:
        """Return the address of a wheel without any login or token, so that it can be written to a file."""
        question = _question_for(stack, python_of(neighbours), glibc)
        url = self._locate(file, neighbours, question)
        return redact_file_address(url, [index.url for index in self._indexes_for(file, question)])

    def _indexes_for(self, file: LockedFile, question: WheelQuestion) -> list[PackageIndex]:
        """List the indexes that a file may be on, the likeliest first."""
        origins = [self.uv.origins_of(asked).get(file.name) for asked in (question, replace(question, origins={}))]
        named = [index for index in dict.fromkeys(origins) if index and index.name == file.index]
        return [*named, *self.uv.search_path(question.project_indexes).indexes]

    def wait(self, files: Sequence[LockedFile]) -> None:
        for file in files:
            self._futures[file.sha256].result()
            if not self.store.path(file.sha256).exists():  # another run has dropped it since
                self._jobs[file.sha256]()

    def drop(self, sha256: str) -> None:
        """Take a file out of the cache, once any download of it has ended."""
        if (future := self._futures.pop(sha256, None)) and not future.cancel():
            future.exception()
        self.store.drop(sha256)

    def close(self) -> None:
        self.store.http.stopped.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _fetch(self, file: LockedFile, neighbours: Sequence[LockedFile], question: WheelQuestion) -> None:
        if self.store.has(file.sha256):
            return
        if self.store.offline:
            raise MachineError(f"the cache has no sound copy of {file.filename}", hint="run once without --offline")
        url = self._locate(file, neighbours, question) if file.is_wheel else conda.file_url(file.subdir, file.filename)
        title = f"download {file.name} {file.version} ({human_size(file.size)})"
        with self.progress.step(title, file.size, quiet=file.size < 20_000_000) as advance:
            self.store.fetch(self.store.http.remember_login(url), file.sha256, advance)

    def _locate(self, file: LockedFile, neighbours: Sequence[LockedFile], question: WheelQuestion) -> str:
        with self._locating:
            if file.sha256 not in self.store.urls:
                missing = [it for it in neighbours if it.is_wheel and not self.store.path(it.sha256).exists()]
                with contextlib.suppress(MachineError):  # that may be about another file
                    self._look_up([*dict.fromkeys([file, *missing])], question)
            if file.sha256 not in self.store.urls:
                self._search_listings(file, question)
            if file.sha256 not in self.store.urls:
                self._look_up([file], question)
        if file.sha256 not in self.store.urls:
            why = f"no file of {file.name} {file.version} there has the locked sha256"
            raise MachineError(f"{file.filename} is not on the index {file.index!r}", why, _HINT)
        return self.store.urls[file.sha256]

    def _search_listings(self, file: LockedFile, question: WheelQuestion) -> None:
        """Look for a file that uv doesn't offer, because an earlier index has another file of that release."""
        for index in self._indexes_for(file, question):
            with contextlib.suppress(MachineError):
                for listed in list_files(self.store.http, index, file.name):
                    if listed.filename == file.filename and sha256_of(listed) in (None, file.sha256):
                        self.store.urls[file.sha256] = listed.url
                        return

    def _look_up(self, files: Sequence[LockedFile], question: WheelQuestion) -> None:
        pins = [f"{file.name}=={file.version}" for file in files]
        # A framework may have come from elsewhere than its chosen index, if that had no build for the cell.
        used = {(file.name, file.index) for file in files}
        origins = {name: index for name, index in question.origins.items() if (name, index.name) in used}
        try:
            found = self.uv.resolve(replace(question, requirements=pins, origins=origins))
        except UnsatisfiableError as error:
            raise MachineError("a locked file is gone from its index", str(error), _HINT) from None
        for file in files:
            for wheel in found.get(file.name, ()):
                if wheel.sha256 == file.sha256 or (wheel.sha256 is None and wheel.filename == file.filename):
                    self.store.urls[file.sha256] = wheel.url
