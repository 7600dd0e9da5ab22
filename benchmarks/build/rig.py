"""What every contender starts from: the locked and downloaded files, an engine of its own, and empty registries."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from envbuild.lock.downloads.fetcher import Fetcher
from envbuild.lock.file import python_of
from envbuild.net.http import Http
from envbuild.net.registry import Reference, Registry
from envbuild.net.uv import Uv
from envbuild.solver.model import glibc_of
from envbuild.util.progress import Progress
from tests.support.engine import private_engine
from tests.support.registry import make_registry_image, running_registry


@dataclass(frozen=True)
class Rig:
    folder: Path
    workspace: Workspace
    engine_url: str

    @contextlib.contextmanager
    def repository(self) -> Iterator[str]:
        with running_registry(self.engine_url) as address:
            yield f"{address}/images"


def downloaded(folder: Path) -> Workspace:
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["ENVBUILD_CACHE"] = str(folder / "cache")
    workspace = Workspace(Path(shutil.copy(Path(__file__).with_name("matrix.toml"), folder)))
    workspace.update_lock(Progress())
    fetcher = Fetcher(workspace.store, Uv(workspace.store.http, folder), Progress())
    for cell in workspace.allowed:
        files = workspace.lock.files_of(cell.id)
        fetcher.request(files, cell.chosen, python_of(files), glibc_of(cell))
    fetcher.wait(list(workspace.lock.files.values()))
    return workspace


@contextlib.contextmanager
def rig(folder: Path) -> Iterator[Rig]:
    workspace = downloaded(folder)
    with private_engine() as engine:
        os.environ["DOCKER_HOST"] = engine.url
        make_registry_image(engine.client)
        yield Rig(folder, workspace, engine.url)


def call(*command: object, text: str | None = None, **environment: str) -> str:
    arguments = list(map(str, command))
    done = subprocess.run(arguments, input=text, capture_output=True, text=True, env={**os.environ, **environment})
    if done.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


@contextlib.contextmanager
def timing(figures: dict[str, float], name: str) -> Iterator[None]:
    """Earlier work's unwritten pages are not this step's cost."""
    os.sync()
    started = time.monotonic()
    yield
    figures[name] = round(time.monotonic() - started, 2)
    print(f"  {name}: {figures[name]} s", flush=True)


def blobs_in(repository: str) -> dict[str, int]:
    """The size of each distinct layer and config."""
    registry = Registry(Http(), Reference.parse(repository))
    documents = [manifest.document for tag in registry.tags() if (manifest := registry.manifest(tag))]
    return {it["digest"]: it["size"] for each in documents for it in (each["config"], *each["layers"])}
