"""Puts the scripts of `dockerfiles/scripts` into a build container, and fetches what they have made there."""

from __future__ import annotations

import contextlib
import functools
import io
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from envbuild.engine import STOPPED, Container, Engine, Launch
from envbuild.errors import BuildError, EnvbuildError, MachineError
from envbuild.images import PYTHON
from envbuild.util import liveness
from envbuild.util.files import fingerprint_folder, sha256_file, shipped
from envbuild.util.tar import Entry, archive, folder_entries, with_folders

BUILD_FOLDER = "/envbuild-build"  # In a container, it holds the scripts with their inputs and outputs.
BUILD_FOLDER_IN_TAR = BUILD_FOLDER.removeprefix("/")
_OUTPUT_FOLDER = f"{BUILD_FOLDER}/out"
# These keep a base's own variables, and Python's random hashes, from changing what the scripts write.
_SCRIPT_VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTHONHOME": "",
    "PYTHONPATH": "",
    "PYTHONOPTIMIZE": "",
    "PYTHONPYCACHEPREFIX": "",
    "LC_ALL": "C.UTF-8",
}
_SCRIPT_TIMEOUT = 3600  # seconds
_QUOTED_LINES = 3  # of a script's output, when it fails


def _scripts_folder() -> Path:
    return shipped("dockerfiles") / "scripts"


@functools.cache
def scripts_fingerprint() -> str:
    """Return a hash of all the scripts."""
    return fingerprint_folder(_scripts_folder())


@functools.cache
def script_fingerprint(name: str) -> str:
    """Return a hash of one script."""
    return sha256_file(_scripts_folder() / name)


@contextlib.contextmanager
def script_container(engine: Engine, launch: Launch, inputs: Iterable[Entry] = ()) -> Iterator[Container]:
    """Create a container that holds the scripts and their inputs, and remove it when the block ends."""
    with engine.container(launch) as container:
        put_scripts(container, inputs)
        yield container


@contextlib.contextmanager
def run_script(
    engine: Engine, image_id: str, script: str, inputs: Iterable[Entry], log: IO[bytes]
) -> Iterator[tarfile.TarFile]:
    """Run a script with an image's own Python, and yield the folder `out` that it has written."""
    command = [PYTHON, "-BS", f"{BUILD_FOLDER}/{script}", _OUTPUT_FOLDER]
    output = io.BytesIO()
    launch = Launch(image_id, command, environment=_SCRIPT_VARIABLES, uses_localhost=False)
    with script_container(engine, launch, inputs) as container:
        container.start()
        ending = container.follow(_SCRIPT_TIMEOUT, output.write, output)
        log.write(output.getvalue())
        if ending.code:
            container.require_room()
            raise _script_failure(script, ending.code, output.getvalue().decode(errors="replace"))
        with fetch_as_tar(container, _OUTPUT_FOLDER) as tar:
            yield tar


def _script_failure(script: str, code: int, output: str) -> EnvbuildError:
    """Return the error for a script that failed. It is the machine's fault if the script was stopped or out of disk."""
    error_class = MachineError if code in STOPPED or "No space left" in output else BuildError
    return error_class(f"{script} exited with {code} in the image", "\n".join(output.splitlines()[-_QUOTED_LINES:]))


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
