"""Files on disk: the Dockerfiles that envbuild builds, ones that build without it, and what other tools read."""

from __future__ import annotations

import io
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from envbuild.api.launchers import LAUNCHERS
from envbuild.config.values import BOOTSTRAP
from envbuild.errors import InputError, redact
from envbuild.images import bootstrap, render
from envbuild.images.additions import collect_files
from envbuild.lock.downloads.fetcher import Fetcher
from envbuild.lock.file import Lock
from envbuild.lock.pylock import pylock
from envbuild.release.tags import at_level
from envbuild.results.cell import Level
from envbuild.solver.model import Cell, glibc_of
from envbuild.user_files.collect import left_out_notes
from envbuild.util.files import write_text
from envbuild.util.progress import Progress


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


def write_launchers(
    kind: str, cells: Sequence[Cell], folder: Path, local_name: str, repository: str | None, level: Level
) -> list[Path]:
    """Write files that name each cell's moving tag: in a repository, or else in this engine under `local_name`."""
    filename, make = LAUNCHERS[kind]
    texts = {}
    for cell in cells:
        image = f"{repository}:{at_level(cell.id, level)}" if repository else f"{local_name}:{cell.id}"
        texts[folder / cell.id / filename] = make(cell, image, not repository)
    return _written(texts)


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
        own = collect_files(cell.chosen.image)
        for note in left_out_notes(cell.id, own.left_out):
            progress.say(note)
        own.files.pop(".dockerignore", None)  # it has been obeyed, and the export needs that name
        context, extras = folder / cell.id, {**own.files, "certificates.pem": certificates}
        suite, stamp = cell.chosen.image.base.removeprefix(BOOTSTRAP), lock.refreshed.get(cell.chosen.image.base)
        if suite != cell.chosen.image.base and bootstrap.can_bootstrap(suite, stamp):
            with progress.step(f"bootstrap {suite}", quiet=True):
                extras["rootfs.tar"] = bootstrap.rootfs(suite, io.BytesIO(), stamp)
        channel = redact(conda.channel_url())
        text = render.standalone_dockerfile(cell, lock, channel, "rootfs.tar" in extras, bool(certificates))
        if extras.pop("Dockerfile", None):
            raise InputError(f"{cell.id} has a file named Dockerfile", "the export needs that name", "rename yours")
        written += _written({context / "Dockerfile": text})
        write_text(context / ".dockerignore", _ignoring_all_but(name for name, source in extras.items() if source))
        for name, source in extras.items():
            if source:
                (context / name).parent.mkdir(parents=True, exist_ok=True)
                written.append(Path(shutil.copy(source, context / name)))
    return written


def _ignoring_all_but(names: Iterable[str]) -> str:
    """Return a .dockerignore that keeps out of the image whatever an earlier export has left in its folder."""
    escaped = (re.sub(r"[][*?\\]", r"\\\g<0>", name) for name in names)
    return "".join(["*\n", *(f"!{name}\n" for name in escaped)])
