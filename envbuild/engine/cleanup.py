"""Finds and removes what a session left behind when it was killed, or when the engine died under it."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from envbuild.engine import Engine
from envbuild.util import liveness


@dataclass(frozen=True)
class Leftovers:
    """The containers, scaffold images and scratch files of sessions that have ended."""

    containers: list[str]
    images: list[str]
    paths: list[Path]

    def remove(self, engine: Engine) -> None:
        """Remove them all. What the engine refuses to remove is left for a later session."""
        for container_id in self.containers:
            engine.remove_container(container_id)
        for image_id in self.images:
            engine.discard(image_id)
        for path in self.paths:
            remove_path(path)


def find_leftovers(engine: Engine, is_over: Callable[[str], bool] = liveness.has_ended) -> Leftovers:
    """Return what ended sessions left behind. `is_over` tells from a container's or image's mark whether it can go."""
    containers = [container_id for container_id, mark in engine.marked_containers().items() if is_over(mark)]
    images = [image_id for image_id, mark in engine.marked_images().items() if is_over(mark)]
    return Leftovers(containers, images, liveness.abandoned())


def remove_path(path: Path) -> None:
    """Remove a file, a symlink or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
