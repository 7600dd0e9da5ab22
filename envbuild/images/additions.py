"""What users add on top of the packages: build steps, and Dockerfile instructions. Each leaves a layer in the cache.

An engine can export only whole images, so a script inside the container tells what has changed.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import re
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from envbuild.engine import NO_GPUS, STOPPED, Container, Gpus, Launch, build_failure
from envbuild.errors import BuildError, MachineError
from envbuild.images import PYTHON, render
from envbuild.images.layers import Layer, keep_blocks
from envbuild.images.loader import Built, Loader, scaffold_name
from envbuild.solver.image import ImageSettings, Source, Step
from envbuild.solver.model import Cell
from envbuild.user_files.collect import Collected, for_image
from envbuild.util import liveness
from envbuild.util.files import CHUNK, sha256_file, shipped
from envbuild.util.shell import strict_script
from envbuild.util.tar import MTIME, Entry, archive, folder_entries, with_folders

_HOME = "/envbuild-build"
_LONGEST = 24 * 3600  # seconds for the steps of one container
Config = Mapping[str, Any]


def collect_files(image: ImageSettings) -> Collected:
    """Return the user's files for an image's steps and Dockerfile, with what was left out of their folders."""
    collected = Collected()
    for folder, name in image.files:
        collected.add(for_image(folder, name))
    return collected


def own_files(image: ImageSettings) -> dict[str, Path]:
    """Return the user's files by their paths in the steps' working folder."""
    return collect_files(image).files


def additions_of(cell: Cell) -> list[object]:
    """All that decides them, beside the Dockerfile's text. Empty for a cell that has none."""
    image = cell.chosen.image
    if not (image.steps or render.is_customised(image)):
        return []
    files = {name: [sha256_file(path), Entry.of_file(name, path).mode] for name, path in own_files(image).items()}
    steps = [step._replace(run=strict_script(step.run)) for step in image.steps]
    return [[steps, files, [(it.name, it.sha256 or it.commit) for it in image.sources]]]


class Additions:
    def __init__(
        self, loader: Loader, fetch: Callable[[Source], Path], gpus: Callable[[], Gpus], offline: bool
    ) -> None:
        """`gpus` raises if there are none."""
        self.loader, self.engine, self.fetch, self.gpus, self.offline = loader, loader.engine, fetch, gpus, offline

    def check_prerequisites(self, image: ImageSettings) -> None:
        if any(step.gpu for step in image.steps):
            self.gpus()
        if self.offline and any(step.network for step in image.steps):
            raise MachineError("a build step needs the network, and --offline was given")

    @contextlib.contextmanager
    def _staged(self, layers: Sequence[Layer], config: Config) -> Iterator[Built]:
        stage = self.loader.load_scaffold(layers, config)
        try:
            yield stage
        finally:
            self.loader.remove(stage)

    def run_steps(self, cell: Cell, below: Sequence[Layer], config: Config, log: IO[bytes]) -> list[Layer]:
        """Steps that need the same things share a container, and the working folder goes on to the next."""
        image, layers = cell.chosen.image, list[Layer]()
        sources = sorted(image.sources)  # a folder before what goes inside it
        groups = [list(it) for _, it in itertools.groupby(enumerate(image.steps, 1), lambda pair: pair[1][1:])]
        with tempfile.TemporaryFile(dir=liveness.scratch()) as work:
            for group in groups:
                plan = {
                    "sources": [it.name for it in sources],
                    "steps": [(at, strict_script(step.run)) for at, step in group],
                }
                files = [Entry.of_bytes(f"{_HOME[1:]}/steps.json", json.dumps(plan).encode())]
                files += [Entry.of_file(f"{_HOME[1:]}/sources/{at}", self.fetch(it)) for at, it in enumerate(sources)]
                if not layers:
                    files += [Entry.of_file(f"{_HOME[1:]}/work/{name}", it) for name, it in own_files(image).items()]
                with (
                    self._staged([*below, *layers], config) as stage,
                    self._container(self._launch(cell, stage, group[0][1]), files) as container,
                ):
                    if layers:
                        work.seek(0)
                        container.put(iter(lambda: work.read(CHUNK), b""), _HOME)
                    _run(container, log)
                    layers.append(_keep(container))
                    if group is not groups[-1]:
                        work.seek(0)
                        work.truncate()
                        container.get(f"{_HOME}/work", work)
                sources = []
        return layers

    def _launch(self, cell: Cell, stage: Built, step: Step) -> Launch:
        axes = {"version": cell.version, "cuda": cell.cuda, "cudnn": cell.cudnn, "python": cell.python}
        axes |= {f"axis_{name}": value for name, value in cell.axes.items()}
        environment = {f"ENVBUILD_{name.upper()}": value or "" for name, value in axes.items()}
        environment |= {"HOME": "/root", "SOURCE_DATE_EPOCH": str(MTIME), "PIP_ROOT_USER_ACTION": "ignore"}
        gpus, command = self.gpus() if step.gpu else NO_GPUS, [PYTHON, "-IBS", f"{_HOME}/steps.py"]
        return Launch(stage.id, command, gpus=gpus, environment=environment, network=step.network)

    @contextlib.contextmanager
    def _container(self, launch: Launch, files: Iterable[Entry] = ()) -> Iterator[Container]:
        scripts = folder_entries(shipped("dockerfiles") / "scripts", _HOME[1:], follow_links=True)
        with self.engine.container(launch) as container:
            container.put(archive(with_folders([*scripts, *files])))
            yield container

    def build_dockerfile(
        self, cell: Cell, below: Sequence[Layer], config: Config, log: IO[bytes]
    ) -> tuple[Layer, Config]:
        script, listing = [PYTHON, "-IBS", f"{_HOME}/changes.py"], f"{_HOME}/listing.json"
        context = [Entry.of_file(name, path) for name, path in own_files(cell.chosen.image).items()]
        with self._staged(below, config) as stage, contextlib.ExitStack() as stack:
            with self._container(Launch(stage.id, [*script, "list", listing])) as container:
                _run(container, log)
                with _file(container, listing) as file:
                    before = Entry.of_bytes(listing[1:], file.read())
            stack.callback(self.engine.discard, tag := scaffold_name())
            dockerfile, arguments = render.cell_dockerfile(cell), {"PACKAGES": stage.id}
            built = self.engine.build(dockerfile, arguments, tag, log, not self.offline, context)
            image = self.engine.existing(tag)
            if list(image.layers[: len(stage.layers)]) != stage.layers:
                raise BuildError("the cell's Dockerfile doesn't build on its packages", hint="end it FROM ${PACKAGES}")
            launch = Launch(image.id, [*script, "since", listing, f"{_HOME}/layer.tar"])
            with self._container(launch, [before]) as container:
                _run(container, log)
                return _keep(container), built


def _run(container: Container, log: IO[bytes]) -> None:
    tail = bytearray()

    def note(block: bytes) -> None:
        log.write(block)
        tail[:] = (tail + block)[-20_000:]

    container.start()
    ending = container.follow(_LONGEST, note, errors := io.BytesIO())
    note(errors.getvalue())
    if not ending.code:
        return
    container.require_room()
    said = tail.decode(errors="replace")
    ended = re.findall(r"(?m)^envbuild: (step \d+ exited with code (-?\d+))$", said)
    if ending.out_of_memory or ending.code in STOPPED or (ended and ended[-1][1] in ("-9", "137")):
        raise MachineError("a build step was killed", "it ran out of memory, or was stopped from outside", "run again")
    raise build_failure(re.sub(r"(?m)^envbuild: .*", "", said), ended[-1][0] if ended else "the build steps failed")


@contextlib.contextmanager
def _file(container: Container, path: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile(dir=liveness.scratch()) as raw:
        container.get(path, raw)
        raw.seek(0)
        with tarfile.open(fileobj=raw) as tar:
            if not (file := tar.extractfile(path.rpartition("/")[2])):
                raise BuildError(f"the build left no file at {path}")
            yield file


def _keep(container: Container) -> Layer:
    with _file(container, f"{_HOME}/layer.tar") as file:
        return keep_blocks(iter(lambda: file.read(CHUNK), b""))
