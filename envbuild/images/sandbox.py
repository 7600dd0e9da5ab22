"""Runs one package's build code in a container that has no network, no GPU, no login and nothing of the host.

All that it gets is copied in: the source, its locked tools and a plan. All that leaves is copied out afterwards.
"""

from __future__ import annotations

import contextlib
import io
import re
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

from envbuild.engine import STOPPED, Ending, Engine, Launch
from envbuild.errors import BuildError, EnvbuildError, MachineError, printable
from envbuild.images import PREFIX, PYTHON, SITE_PACKAGES
from envbuild.images.build_plan import Wanted, build_scripts, build_variables, memory_per_job, plan_files
from envbuild.images.scripts import BUILD_FOLDER, BUILD_FOLDER_IN_TAR, fetch_as_tar, put_scripts
from envbuild.images.wheel import wheel_entries
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.lock.file import Lock, LockedBuild
from envbuild.solver.model import Cell
from envbuild.util.files import human_size
from envbuild.util.tar import Entry

_TOOLS = f"{PREFIX}/lib/tools/site-packages"  # prepare.py makes this the site-packages.
_TIMEOUTS = {"wheel": 24 * 3600, "metadata": 1800}  # seconds
_SHARE_OF_MEMORY = 0.75
_OUTPUT_SEARCHED = 2_000_000  # bytes at the end of the output
_QUOTED_LINES = 6
_LONGEST_LINE = 200
_TELLING_LINE = re.compile(r"\berror\b|Error\b", re.IGNORECASE)


class Sandbox:
    """The container of one of a cell's builds."""

    def __init__(self, engine: Engine, cell: Cell, lock: Lock, build: LockedBuild) -> None:
        self._engine = engine
        self._cell = cell
        self._lock = lock
        self._build = build
        self._memory = int(engine.info.get("MemTotal", 0) * _SHARE_OF_MEMORY)

    @contextlib.contextmanager
    def run(self, image_id: str, source: Sequence[Entry], wanted: Wanted, log: IO[bytes]) -> Iterator[tarfile.TarFile]:
        """Run the build in a container of an image, and yield the folder `out` that it has made."""
        command = (PYTHON, "-BS", f"{BUILD_FOLDER}/prepare.py")
        launch = Launch(image_id, command, memory=self._memory or None, environment=self._variables())
        tail = bytearray()

        def record(block: bytes) -> None:
            log.write(block)
            log.flush()  # A build may take hours, and its log is the only sign of life.
            tail.extend(block)
            del tail[:-_OUTPUT_SEARCHED]

        with self._engine.container(launch) as container:
            put_scripts(container, [*self._own_files(wanted), *self._tools(), *source])
            container.start()
            errors = io.BytesIO()
            ending = container.follow(_TIMEOUTS[wanted], record, errors)
            record(errors.getvalue())
            if ending.code:
                container.require_room()
                raise self._failure(ending, tail.decode(errors="replace"), wanted)
            with fetch_as_tar(container, f"{BUILD_FOLDER}/out") as out:
                yield out

    def _own_files(self, wanted: Wanted) -> Iterator[Entry]:
        """Yield the scripts that run the build, and what tells them how."""
        yield from build_scripts(BUILD_FOLDER_IN_TAR)
        yield from plan_files(self._cell, self._lock, self._build, wanted, BUILD_FOLDER_IN_TAR)

    def _tools(self) -> Iterator[Entry]:
        for filename in self._build.tools:
            for entry in wheel_entries(DownloadCache.path(self._lock.files[filename].sha256), filename):
                yield replace(entry, path=f"/{entry.path}".replace(SITE_PACKAGES, _TOOLS, 1).removeprefix("/"))

    def _jobs(self) -> int:
        """Return how many compilers may run at once, going by the engine's processors and memory."""
        processors: int = self._engine.info.get("NCPU", 1)
        return max(1, min(processors, self._memory // memory_per_job(self._cell, self._build)))

    def _variables(self) -> dict[str, str]:
        jobs = dict.fromkeys(["MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"], str(self._jobs()))
        return jobs | self._engine.emulation_variables(self._cell.platform) | build_variables(self._cell, self._build)

    def _failure(self, ending: Ending, output: str, wanted: Wanted) -> EnvbuildError:
        """Return the error for a failed build, with its cause if that is a known one, and the end of its log."""
        build = self._build
        title = build.title
        table = f"[image.build.{build.name}]"
        if ending.out_of_memory:
            why = f"it took more than {human_size(self._memory)} with {self._jobs()} at a time"
            return MachineError(f"the build of {title} ran out of memory", why, f"raise memory-per-job under {table}")
        if ending.code in STOPPED and not ending.timed_out:
            return MachineError(f"the build of {title} was stopped from outside", hint="run again")
        what = f"{title} failed to build" if wanted == "wheel" else "its build code fails"
        if ending.timed_out:
            return BuildError(what, f"it ran for more than {_TIMEOUTS[wanted]} s")

        from envbuild.diagnose import build_cause  # It loads slowly, and most builds don't fail.

        lines = [printable(line.strip())[:_LONGEST_LINE] for line in output.splitlines() if line.strip()]
        telling = list(dict.fromkeys(filter(_TELLING_LINE.search, lines))) or lines
        cause, fix = build_cause(output) or ("", f"read the log; {table} can give it more tools and variables")
        why = "\n".join(filter(None, [cause, *telling[-_QUOTED_LINES:]]))
        return BuildError(what, why, fix.replace("[image.build.NAME]", table))
