"""Dockerfiles on disk: the ones that envbuild builds, and ones that build without it."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from envbuild.config.values import BOOTSTRAP
from envbuild.errors import redact
from envbuild.files import write_text
from envbuild.images import bootstrap, render
from envbuild.lock.file import Lock
from envbuild.progress import Progress
from envbuild.solver.model import Cell


def write_rendered(cells: Sequence[Cell], lock: Lock, folder: Path) -> list[Path]:
    texts = {}
    for cell in cells:
        texts[folder / cell.id / "base.Dockerfile"] = render.base_dockerfile(cell.chosen.image, lock)
        texts[folder / cell.id / "Dockerfile"] = render.cell_dockerfile(cell)
    for path, text in texts.items():
        write_text(path, text)
    return list(texts)


def write_standalone(cells: Sequence[Cell], lock: Lock, folder: Path, progress: Progress) -> list[Path]:
    """A build context for each cell. It holds no password: mirrors and logins are build arguments."""
    from envbuild.net import conda

    certificates = Path(named) if (named := os.environ.get("SSL_CERT_FILE")) and Path(named).is_file() else None
    written = []
    for cell in cells:
        context, extras = folder / cell.id, {"certificates.pem": certificates}
        suite, stamp = cell.chosen.image.base.removeprefix(BOOTSTRAP), lock.refreshed.get(cell.chosen.image.base)
        if suite != cell.chosen.image.base and bootstrap.can_bootstrap(suite, stamp):
            with progress.step(f"bootstrap {suite}", quiet=True):
                extras["rootfs.tar"] = bootstrap.rootfs(suite, io.BytesIO(), stamp)
        channel = redact(conda.channel_url())
        text = render.standalone_dockerfile(cell, lock, channel, "rootfs.tar" in extras, bool(certificates))
        write_text(context / "Dockerfile", text)
        written.append(context / "Dockerfile")
        for name, source in extras.items():
            if source:
                written.append(shutil.copyfile(source, context / name))
    return written
