"""Files on disk: the Dockerfiles that envbuild builds, ones that build without it, and what other tools read."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from envbuild.config.values import BOOTSTRAP
from envbuild.errors import InputError, redact
from envbuild.files import write_text
from envbuild.images import bootstrap, render
from envbuild.images.additions import own_files
from envbuild.images.launchers import LAUNCHERS
from envbuild.lock.file import Lock
from envbuild.lock.pylock import pylock
from envbuild.net.fetch import Fetcher
from envbuild.progress import Progress
from envbuild.records import Level
from envbuild.release.tags import at_level
from envbuild.solver.model import Cell, glibc_of


def write_rendered(cells: Sequence[Cell], lock: Lock, folder: Path) -> list[Path]:
    texts = {}
    for cell in cells:
        texts[folder / cell.id / "base.Dockerfile"] = render.base_dockerfile(cell.chosen.image, lock)
        texts[folder / cell.id / "Dockerfile"] = render.cell_dockerfile(cell)
    return _written(texts)


def _written(texts: Mapping[Path, str]) -> list[Path]:
    for path, text in texts.items():
        write_text(path, text)
    return list(texts)


def write_launchers(kind: str, cells: Sequence[Cell], folder: Path, repository: str | None, level: Level) -> list[Path]:
    """Each names the cell's moving tag: in a repository, or else in this engine."""
    name, make = LAUNCHERS[kind]
    images = {it.id: f"{repository}:{at_level(it.id, level)}" if repository else f"envbuild:{it.id}" for it in cells}
    return _written({folder / cell.id / name: make(cell, images[cell.id], not repository) for cell in cells})


def write_pylocks(cells: Sequence[Cell], lock: Lock, folder: Path, fetcher: Fetcher) -> list[Path]:
    def text(cell: Cell) -> str:
        files = lock.files_of(cell.id)
        return pylock(cell, lock, lambda file: fetcher.address(file, files, cell.chosen, glibc_of(cell)))

    return _written({folder / cell.id / "pylock.toml": text(cell) for cell in cells})


def write_standalone(cells: Sequence[Cell], lock: Lock, folder: Path, progress: Progress) -> list[Path]:
    """A build context for each cell. It holds no password: mirrors and logins are build arguments."""
    from envbuild.net import conda

    certificates = Path(named) if (named := os.environ.get("SSL_CERT_FILE")) and Path(named).is_file() else None
    for cell in cells:
        locked = lock.cells[cell.id]
        needs = {"conda packages": locked.conda, "a gcc or nvcc": locked.toolchain, "steps": cell.chosen.image.steps}
        if parts := " and ".join(name for name, has in needs.items() if has):
            hint = "build it with `envbuild matrix --build`, and choose other cells here with --only"
            raise InputError(f"{cell.id} has no standalone Dockerfile", f"only envbuild installs its {parts}", hint)
    written = []
    for cell in cells:
        context, extras = folder / cell.id, {**own_files(cell.chosen.image), "certificates.pem": certificates}
        suite, stamp = cell.chosen.image.base.removeprefix(BOOTSTRAP), lock.refreshed.get(cell.chosen.image.base)
        if suite != cell.chosen.image.base and bootstrap.can_bootstrap(suite, stamp):
            with progress.step(f"bootstrap {suite}", quiet=True):
                extras["rootfs.tar"] = bootstrap.rootfs(suite, io.BytesIO(), stamp)
        channel = redact(conda.channel_url())
        text = render.standalone_dockerfile(cell, lock, channel, "rootfs.tar" in extras, bool(certificates))
        if extras.pop("Dockerfile", None):
            raise InputError(f"{cell.id} has a file named Dockerfile", "the export needs that name", "rename yours")
        written += _written({context / "Dockerfile": text})
        for name, source in extras.items():
            if source:
                (context / name).parent.mkdir(parents=True, exist_ok=True)
                written.append(Path(shutil.copy(source, context / name)))
    return written
