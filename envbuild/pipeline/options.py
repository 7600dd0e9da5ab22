"""What one invocation of the main job is asked to do."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from envbuild.images.builder import REPOSITORY
from envbuild.results.cell import Level

MOST_AT_ONCE = 4  # by default. More builds wait for the disk, and each holds a wheel's file list.


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """The options of `matrix --build`. A gate and a bisect use some of them."""

    device: str = "auto"
    gpus: str | None = None
    results: Path | None = None
    locked: bool = False
    offline: bool = False
    rerun: bool = False
    stage: str | None = None  # a repository to push the images to
    source: str | None = None  # a repository to take them from, in place of building
    publish: str | None = None  # a repository to publish those that pass in
    level: Level = "certified"
    key: str | None = None
    smoke: bool = True
    jobs: int | None = None
    budget: int | None = None  # bytes that the job may add to the disk
    repository: str = REPOSITORY  # the images' name in the engine
    first: bool = False  # try the newest cells in turn, and stop at one that passes
    runner: str = "docker"
    namespace: str | None = None
    in_flight: int | None = None
    targets: tuple[str, ...] = ()  # the only ones that a cluster tests

    @property
    def at_once(self) -> int:
        """How many pieces of work run at once, of a kind that keeps a core busy."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.jobs or min(MOST_AT_ONCE, cores or 1)
