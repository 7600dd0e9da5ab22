"""Runs the containers in which additions are made, and takes their layers out.

An engine can export only whole images, so a script inside the container tells what has changed.
"""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO

from envbuild.engine import STOPPED, Container, Ending, build_failure
from envbuild.errors import BuildError, EnvbuildError, MachineError
from envbuild.images.layers import Layer, keep_blocks, read_blocks
from envbuild.images.scripts import BUILD_FOLDER, fetch_as_tar

LAYER_PATH = f"{BUILD_FOLDER}/layer.tar"
_TIMEOUT = 24 * 3600  # seconds for the steps of one container
_OUTPUT_SEARCHED = 20_000  # The cause of a failure is looked for in this many bytes at the end of the output.
_FAILED_STEP = re.compile(r"(?m)^envbuild: (step \d+ exited with code (-?\d+))$")  # steps.py prints this line.
_SIGKILL_CODES = ("-9", "137")  # as Python and as a shell report it


def run_to_end(container: Container, log: IO[bytes]) -> None:
    """Start a container and wait for it, with its output going to the log. Raise if it fails."""
    tail = bytearray()

    def record(block: bytes) -> None:
        log.write(block)
        tail[:] = (tail + block)[-_OUTPUT_SEARCHED:]

    stderr = io.BytesIO()
    container.start()
    ending = container.follow(_TIMEOUT, record, stderr)
    record(stderr.getvalue())
    if ending.code:
        container.require_room()
        raise _failure(ending, tail.decode(errors="replace"))


def _failure(ending: Ending, output: str) -> EnvbuildError:
    """Return the error for a container that failed. A step that was killed is the machine's fault, not the cell's."""
    failed_steps = _FAILED_STEP.findall(output)
    what, step_code = failed_steps[-1] if failed_steps else ("the build steps failed", None)
    if ending.out_of_memory or ending.code in STOPPED or step_code in _SIGKILL_CODES:
        return MachineError("a build step was killed", "it ran out of memory, or was stopped from outside", "run again")
    steps_output = re.sub(r"(?m)^envbuild: .*", "", output)
    return build_failure(steps_output, what)


@contextlib.contextmanager
def fetch_file(container: Container, path: str) -> Iterator[IO[bytes]]:
    """Copy one file out of a container, and open it."""
    with fetch_as_tar(container, path) as tar:
        file = tar.extractfile(path.rpartition("/")[2])
        if not file:
            raise BuildError(f"the build left no file at {path}")
        yield file


def keep_layer(container: Container, path: str = LAYER_PATH) -> Layer:
    """Store in the cache the layer that a script has written in a container."""
    with fetch_file(container, path) as file:
        return keep_blocks(read_blocks(file))
