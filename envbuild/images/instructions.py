"""Builds the user's Dockerfile instructions on top of a cell's packages. All that they change is one cached layer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import IO, Any

from envbuild.engine import Launch
from envbuild.errors import BuildError
from envbuild.images import PYTHON, render
from envbuild.images.addition_containers import LAYER_PATH, fetch_file, keep_layer, run_to_end
from envbuild.images.additions import contents_of, file_versions, user_files
from envbuild.images.layers import Layer
from envbuild.images.loader import Built, Loader, scaffold_name
from envbuild.images.scripts import BUILD_FOLDER, script_container, scripts_fingerprint
from envbuild.images.step_cache import record_path
from envbuild.solver.model import Cell
from envbuild.util.files import fingerprint, read_record, write_record
from envbuild.util.progress import Progress
from envbuild.util.tar import Entry

_CHANGES_COMMAND = (PYTHON, "-IBS", f"{BUILD_FOLDER}/changes.py")
_LISTING_PATH = f"{BUILD_FOLDER}/listing.json"
_TAKES_FILES = re.compile(r"(?im)^\s*(COPY|ADD)\b|--mount")
Config = Mapping[str, Any]


class InstructionBuilder:
    """Builds the Dockerfiles of cells whose users have added to them."""

    def __init__(self, loader: Loader, offline: bool, progress: Progress) -> None:
        self._loader = loader
        self._engine = loader.engine
        self._offline = offline
        self._progress = progress

    def layer(self, cell: Cell, below: Sequence[Layer], config: Config, log: IO[bytes]) -> tuple[Layer, Config]:
        """Build a cell's customised Dockerfile on top of the layers `below`, unless the cache has what that gives.

        Return all that it changed as one layer, and the config that it gave the image.
        """
        dockerfile = render.cell_dockerfile(cell)

        def key_now() -> str:
            files = file_versions(cell.chosen.image) if _TAKES_FILES.search(dockerfile) else None
            return fingerprint(scripts_fingerprint(), contents_of(below), config, dockerfile, files)

        key = key_now()
        record = read_record(record_path(key))
        if record and (layer := Layer(record["key"], record["estimate"])).is_kept():
            return layer, record["config"]
        with self._progress.step(f"build the Dockerfile of {cell.id}"):
            layer, new_config = self._build(cell, below, config, log)
        if key == key_now():  # A file may have been edited meanwhile.
            write_record(record_path(key), {"key": layer.key, "estimate": layer.estimate, "config": new_config})
        return layer, new_config

    def _build(self, cell: Cell, below: Sequence[Layer], config: Config, log: IO[bytes]) -> tuple[Layer, Config]:
        context = [Entry.of_file(name, path) for name, path in user_files(cell.chosen.image).items()]
        with self._loader.scaffold(below, config, cell.platform) as scaffold:
            listing = self._list_files(scaffold, log)
            tag = scaffold_name()
            try:
                dockerfile = render.cell_dockerfile(cell)
                arguments = {"PACKAGES": scaffold.id}
                new_config = self._engine.build(
                    dockerfile, arguments, tag, log, cell.platform, network=not self._offline, files=context
                )
                image = self._engine.existing(tag)
                if list(image.layers[: len(scaffold.layers)]) != scaffold.layers:
                    hint = "end it FROM ${PACKAGES}"
                    raise BuildError("the cell's Dockerfile doesn't build on its packages", hint=hint)
                return self._changes_since(listing, image.id, log), new_config
            finally:
                self._engine.discard(tag)

    def _list_files(self, scaffold: Built, log: IO[bytes]) -> Entry:
        """Return a listing of an image's file system, ready to be put into another container."""
        launch = Launch(scaffold.id, [*_CHANGES_COMMAND, "list", _LISTING_PATH])
        with script_container(self._engine, launch) as container:
            run_to_end(container, log)
            with fetch_file(container, _LISTING_PATH) as file:
                return Entry.of_bytes(_LISTING_PATH.removeprefix("/"), file.read())

    def _changes_since(self, listing: Entry, image_id: str, log: IO[bytes]) -> Layer:
        """Return a layer of all that differs between an earlier listing and an image's file system."""
        launch = Launch(image_id, [*_CHANGES_COMMAND, "since", _LISTING_PATH, LAYER_PATH])
        with script_container(self._engine, launch, [listing]) as container:
            run_to_end(container, log)
            return keep_layer(container)
