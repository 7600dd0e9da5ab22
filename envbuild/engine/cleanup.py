"""What a killed run, or an engine that died under one, leaves behind: containers, scaffolding and scratch files."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from envbuild.engine import Engine
from envbuild.util import liveness


@dataclass(frozen=True)
class Leftovers:
    containers: list[str]
    images: list[str]
    paths: list[Path]

    def remove(self, engine: Engine) -> None:
        for name in self.containers:
            engine.remove_container(name)
        for name in self.images:
            engine.discard(name)
        for path in self.paths:
            remove_path(path)


def find_leftovers(engine: Engine, is_over: Callable[[str], bool] = liveness.has_ended) -> Leftovers:
    containers, images = (
        [name for name, mark in marks.items() if is_over(mark)]
        for marks in (engine.marked_containers(), engine.marked_images())
    )
    return Leftovers(containers, images, liveness.abandoned())


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
