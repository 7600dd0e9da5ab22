"""Puts the scripts of `dockerfiles/scripts` into a build container, and fetches what they have made there."""

from __future__ import annotations

import contextlib
import functools
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from envbuild.engine import Container
from envbuild.util import liveness
from envbuild.util.files import fingerprint_folder, shipped
from envbuild.util.tar import Entry, archive, folder_entries, with_folders

BUILD_FOLDER = "/envbuild-build"  # In a container, it holds the scripts with their inputs and outputs.
BUILD_FOLDER_IN_TAR = BUILD_FOLDER.removeprefix("/")


def _scripts_folder() -> Path:
    return shipped("dockerfiles") / "scripts"


@functools.cache
def scripts_fingerprint() -> str:
    """Return a hash of all the scripts."""
    return fingerprint_folder(_scripts_folder())


def put_scripts(container: Container, inputs: Iterable[Entry]) -> None:
    """Copy the scripts into a container's build folder, along with the files that they will read."""
    scripts = folder_entries(_scripts_folder(), BUILD_FOLDER_IN_TAR, follow_links=True)
    container.put(archive(with_folders([*scripts, *inputs])))


@contextlib.contextmanager
def fetch_as_tar(container: Container, path: str) -> Iterator[tarfile.TarFile]:
    """Copy a file or folder out of a container, and open it as an archive whose top entry has its name."""
    with tempfile.TemporaryFile(dir=liveness.scratch()) as copy:
        container.get(path, copy)
        copy.seek(0)
        with tarfile.open(fileobj=copy) as tar:
            yield tar
