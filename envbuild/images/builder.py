"""Builds cells' images, several at once, and gives them their tags.

From the bottom up, an image has its chain, any wheels from source, the layer of last touches and any additions of the
user's. Those are its *environment*. The project's own code, if the image has it, lies on top.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import IO, Any

from envbuild.engine import Engine, Gpus
from envbuild.images import render
from envbuild.images.additions import additions_of
from envbuild.images.apt import AptLayers, apt_layer
from envbuild.images.base import Bases, check_base_stack
from envbuild.images.blueprint import Blueprint, find_blueprint
from envbuild.images.build_steps import StepRunner
from envbuild.images.bytecode import Compiler
from envbuild.images.chain import CellChain, chain_of
from envbuild.images.claims import Claimant
from envbuild.images.emulation import require_runnable
from envbuild.images.finishing import Finisher
from envbuild.images.instructions import InstructionBuilder
from envbuild.images.keys import cell_key, environment_key, find_cell_blueprint, runnable_key
from envbuild.images.layers import Bytecode, Layer, layers_folder
from envbuild.images.loader import Built, Loader, scaffold_name
from envbuild.images.overlaps import overlap_layers
from envbuild.images.packages import keep_conda, layer_of, with_bytecode
from envbuild.images.project import ProjectBuilder
from envbuild.images.scaffolds import Scaffolds
from envbuild.images.sharing import LARGE_LOAD_OF_CODE, real_layers
from envbuild.images.wheel_builder import WheelBuilder
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.lock.downloads.fetcher import Fetcher
from envbuild.lock.downloads.sources import Sources
from envbuild.lock.file import Lock, LockedFile
from envbuild.solver.image import ImageSettings
from envbuild.solver.model import Cell
from envbuild.util.files import fingerprint, human_size, read_record, write_record
from envbuild.util.pools import thread_pool
from envbuild.util.progress import Progress
from envbuild.util.text import short_digest

REPOSITORY = "envbuild"  # the default repository of cells' images in the engine


class Builder:
    """Builds, tags and removes the images of one lock's cells.

    Call `expect` with all the cells, then `build` and `adopt` for each, and `remove_scaffolds` at the end.

    `gpus` returns the GPUs for a build step, or raises if there are none. `claimant` records that a project uses an
    image. A gate and a bisect have none, since their images belong to no project.

    A builder that is `alone` needs no turn among other processes, as it relies on no image of theirs but the bases.
    """

    def __init__(
        self,
        engine: Engine,
        lock: Lock,
        fetcher: Fetcher,
        gpus: Callable[[], Gpus],
        progress: Progress,
        repository: str = REPOSITORY,
        offline: bool = False,
        claimant: Claimant | None = None,
        alone: bool = False,
    ) -> None:
        self.engine = engine
        self.lock = lock
        self.progress = progress
        self.repository = repository
        self.claimant = claimant
        self.loader = Loader(engine, self._prepare_layer, alone)
        self.bases = Bases(engine, self.loader, lock, progress, offline)
        sources = Sources(fetcher.store, fetcher.uv)
        self.step_runner = StepRunner(self.loader, sources.get, gpus, offline, progress)
        self._instructions = InstructionBuilder(self.loader, offline, progress)
        self._wheel_builder = WheelBuilder(self.loader, lock, fetcher, sources, progress)
        self._project_builder = ProjectBuilder(self._wheel_builder, lock, fetcher.store, progress)
        self._fetcher = fetcher
        self._finisher = Finisher(engine, lock)
        self._apt = AptLayers(self.loader, lock, progress, offline)
        self._compiler = Compiler(engine)
        self._scaffolds = Scaffolds(self.loader)
        self._files_by_layer: dict[Layer, list[LockedFile]] = {}
        self._conda_lock = threading.Lock()

    def name(self, cell: Cell, config_digest: str | None = None) -> str:
        """Return the name that follows a cell's newest image or, given a digest, the one that stays with that image."""
        moving_name = f"{self.repository}:{cell.id}"
        return f"{moving_name}-{short_digest(config_digest)}" if config_digest else moving_name

    def _tags(self, cell: Cell, config_digest: str) -> list[str]:
        """Return every name that a cell's image gets in the engine."""
        tags = [self.name(cell), self.name(cell, config_digest)]
        if self.claimant:
            tags.append(f"{self.claimant.name}:{cell.id}")
        return tags

    def adopt(self, cell: Cell, built: Built) -> None:
        """Make an image the cell's: give it its tags, and note that this project uses it."""
        if self.claimant:
            self.claimant.claim(cell.id, built.config_digest)
            self._note_as_runnable(cell, built)
        for tag in self._tags(cell, built.config_digest):
            if tag not in built.tags:
                self.engine.tag(built.id, tag)

    def _note_as_runnable(self, cell: Cell, built: Built) -> None:
        """Make an image that has the project's present code the one that `find_runnable_blueprint` gives."""
        base = self.bases.blueprint(cell.chosen.image) if cell.chosen.image.project else None
        blueprint = find_cell_blueprint(cell, self.lock) if base else None
        if base and blueprint and blueprint.config_digest == built.config_digest:
            blueprint.save(runnable_key(cell, self.lock, base))

    def find(self, cell: Cell) -> Built | None:
        """Return a cell's image, if the engine has one that was built from the cell's present inputs."""
        return self.loader.find(find_cell_blueprint(cell, self.lock))

    def expect(self, batches: Sequence[Sequence[Cell]]) -> None:
        """Take note of every cell that will be built, so that what they share is loaded once."""
        chains = [chain_of(cell, self.lock) for batch in batches for cell in batch]
        for chain in chains:
            self._files_by_layer.update(chain.files)
        self._scaffolds.expect([chain.layers for chain in chains], in_one_batch=len(batches) == 1)

    def remove_scaffolds(self, but_for: Collection[Cell] = ()) -> None:
        """Remove every scaffold that the cells in `but_for` don't build on. No build may be under way."""
        self._scaffolds.remove(but_for=[chain_of(cell, self.lock).layers for cell in but_for])

    def runs_build_code(self, cell: Cell) -> bool:
        """Tell whether building a cell runs the user's steps or instructions, or builds a package from source."""
        locked = self.lock.cells.get(cell.id)
        image = cell.chosen.image
        return bool(image.steps or render.is_customised(image) or (locked and locked.builds))

    def check_prerequisites(self, image: ImageSettings) -> None:
        """Raise MachineError if it is plain, before any work, that an image's system packages can't be had here."""
        self.bases.check_prerequisites(image)
        self._apt.check_prerequisites(image)

    def provide_system(self, image: ImageSettings, log: IO[bytes]) -> tuple[Blueprint, Built]:
        """Make an image's base and its layer of apt packages, as far as they are lacking, and return the base."""
        require_runnable(self.engine, image.platform)
        base, base_image = self.bases.get(image, log)
        self._apt.provide(image, base_image, log)
        return base, base_image

    def drop(self, cell: Cell, blueprint: Blueprint, kept: Collection[str]) -> None:
        """Remove a cell's image, and from the cache each layer above its base whose key is not in `kept`."""
        for tag in self._tags(cell, blueprint.config_digest):
            self.engine.discard(tag)
        base = self.bases.blueprint(cell.chosen.image)
        base_height = len(base.layers) if base else 0
        apt = apt_layer(cell.chosen.image, self.lock)  # Like the base it stays, as apt may not give it again.
        for layer in blueprint.layers[base_height:]:
            if layer.key not in kept and layer != apt:
                layer.path.unlink(missing_ok=True)
            for key in set(layer.bytecode).difference(kept):
                Bytecode(key).path.unlink(missing_ok=True)
            for key in set(layer.sources).difference(kept):  # Those of a step's layer are what the steps carried.
                Layer(key).path.unlink(missing_ok=True)

    def build(self, cell: Cell, log: IO[bytes]) -> Built:
        """Build a cell's image, save its blueprint and return the image.

        Once `provide_system` has been called for each, several cells may be built at once, each in its own thread.
        """
        self._wheel_builder.check_prerequisites(cell)
        base, _ = self.bases.get(cell.chosen.image, log)
        key = cell_key(cell, self.lock, base)
        key_below = environment_key(cell, self.lock, base)
        has_project = key != key_below
        at_hand = self._environment_in_engine(key_below) if has_project else None
        layers, config = at_hand or self._make_environment(cell, log)
        packages = real_layers(chain_of(cell, self.lock).layers, base.layers)
        project_layers = self._project_builder.layers(cell, packages, base.config, log)

        built = self.loader.load(self.name(cell), [*layers, *project_layers], config, cell.platform)
        # If the user's files were edited meanwhile, the image may have either version, and stands for neither.
        if has_project and key_below == environment_key(cell, self.lock, base):
            Blueprint.of(layers, config, cell.platform).save(key_below)
        blueprint = Blueprint.of([*layers, *project_layers], config, cell.platform)
        blueprint.save(key if key == cell_key(cell, self.lock, base) else blueprint.config_digest)
        return built

    def _environment_in_engine(self, key: str) -> tuple[list[Layer], Mapping[str, Any]] | None:
        """Return the layers and config of an environment, if it was built before and the engine has all of them."""
        earlier = find_blueprint(key)
        if earlier is None or self.loader.missing(earlier.layers):
            return None
        # A registry would want each from the cache.
        wheels = [DownloadCache.path(sha256) for layer in earlier.layers for sha256, _filename in layer.wheels]
        is_whole = all(layer.is_present() for layer in earlier.layers) and all(path.exists() for path in wheels)
        return (list(earlier.layers), earlier.config) if is_whole else None

    def _make_environment(self, cell: Cell, log: IO[bytes]) -> tuple[list[Layer], Mapping[str, Any]]:
        """Return the layers and config of a cell's image without the project's own code."""
        chain = chain_of(cell, self.lock)
        base, _ = self.provide_system(cell.chosen.image, log)
        # This comes first, since each of its containers waits until all that was loaded has reached the disk.
        config = self._plain_config(cell, base, log)
        self._load_packages(cell, chain, log, whole=self.runs_build_code(cell))
        layers = real_layers(chain.layers, base.layers)
        layers += self._layers_beyond_lock(cell, chain, base, log)
        with self.progress.step(f"finish {cell.id}"):
            foundation = functools.partial(self._scaffolds.get, base, chain.foundation)
            layers.append(
                self._finisher.last_touches(cell, real_layers(chain.foundation, base.layers), foundation, log)
            )
        if additions_of(cell):
            layers, config = self._with_additions(cell, base, layers, config, log)
        return layers, config

    def describe_source(self, cell: Cell, log: IO[bytes]) -> str:
        """Return the METADATA of the one package that a cell builds from source, without building it."""
        self._wheel_builder.check_prerequisites(cell)
        chain = chain_of(cell, self.lock, compiled=False)
        base = self._load_packages(cell, chain, log, whole=True, quiet=True)
        return self._wheel_builder.metadata(cell, real_layers(chain.layers, base.layers), base.config, log)

    def _load_packages(
        self, cell: Cell, chain: CellChain, log: IO[bytes], whole: bool, quiet: bool = False
    ) -> Blueprint:
        """Put a cell's chain into the engine, compiling its bytecode on the way, and return the base.

        Unless the `whole` chain is wanted, a small change is left to go with the image itself, which saves a load.
        """
        image = cell.chosen.image
        base, base_image = self.provide_system(image, log)
        check_base_stack(cell, base.config)
        self._finisher.check_glibc(image.base, base_image, self.lock.wheels_of(cell.id), cell.platform)
        self._files_by_layer.update(chain.files)
        missing = self.loader.missing(real_layers(chain.layers, base.layers))
        new_size = sum(layer.estimate for layer in missing)
        title = f"load {cell.id} (up to {human_size(new_size)} new)"
        with self.progress.step(title, new_size, quiet) as advance, thread_pool(1) as meanwhile:
            # Python's layer is made while the layers below it load. Loading it will meet any error again.
            if chain.to_python[-1] in missing:
                meanwhile.submit(self._prepare_layer, chain.to_python[-1])
            load = functools.partial(self._scaffolds.get, base, advance=advance)
            for layer in chain.to_bytecode[len(chain.to_python) :]:
                self._finisher.provide_stack_bytecode(layer, lambda: load(chain.to_python), log)
            uncompiled = [
                layer for layer in chain.files if layer.bytecode and (layer in missing or not layer.is_present())
            ]
            self._fetcher.wait([file for layer in uncompiled for file in chain.files[layer]])
            self._compiler.provide(uncompiled, chain.python.sha256, lambda: load(chain.to_bytecode), log)
            if whole or not self._is_small_change(chain, base):
                load(chain.layers)
        # A layer that the engine already had was not sent, but a registry will want its files from the cache.
        for layer, files in chain.files.items():
            self._fetcher.wait(files, verified=False)
            if not layer.is_present():
                self._prepare_layer(layer)
        return base

    def _is_small_change(self, chain: CellChain, base: Blueprint) -> bool:
        """Tell whether the engine has a chain's foundation, and lacks only a few small layers at its top."""
        layers = real_layers(chain.layers, base.layers)
        height = self.loader.height(layers)
        has_foundation = height >= len(real_layers(chain.foundation, base.layers))
        return has_foundation and sum(layer.estimate for layer in layers[height:]) < LARGE_LOAD_OF_CODE

    def _layers_beyond_lock(self, cell: Cell, chain: CellChain, base: Blueprint, log: IO[bytes]) -> list[Layer]:
        """Return the layer of a cell's wheels from source, and the one that settles shared paths, if it needs them."""
        locked = self.lock.cells[cell.id]
        if not (locked.package_builds or locked.overlaps):
            return []
        built = self._wheel_builder.wheels(cell, real_layers(chain.layers, base.layers), base.config, log)
        layers = [with_bytecode(layer_of(built), chain.python)] if built else []
        self._compiler.provide(layers, chain.python.sha256, lambda: self._scaffolds.get(base, chain.to_bytecode), log)
        return [*layers, *overlap_layers(cell, self.lock, built, self._fetcher)]

    def _with_additions(
        self, cell: Cell, base: Blueprint, layers: list[Layer], config: Mapping[str, Any], log: IO[bytes]
    ) -> tuple[list[Layer], Mapping[str, Any]]:
        """Return an image's layers and config with the user's build steps and Dockerfile instructions applied.

        Running those again would give another image, so what they left in the cache is used while it lasts.
        """
        if earlier := find_blueprint(environment_key(cell, self.lock, base)):
            added_layers = earlier.layers[len(layers) :]
            if all(layer.is_kept() for layer in added_layers):
                return [*layers, *added_layers], earlier.config
        layers = [*layers, *self.step_runner.layers(cell, layers, config, log)]
        if render.is_customised(cell.chosen.image):
            dockerfile_layer, config = self._instructions.layer(cell, layers, base.config, log)
            layers.append(dockerfile_layer)
        return layers, config

    def _prepare_layer(self, layer: Layer) -> None:
        """Wait for a package layer's downloads and, if they are conda packages, make the layer from them."""
        files = self._files_by_layer.get(layer)
        if not files:
            return
        self._fetcher.wait(files)
        if not layer.wheels:
            with self._conda_lock:  # Conda layers are made one at a time, for the sake of memory.
                if not layer.is_kept():
                    keep_conda(layer, files)

    def _plain_config(self, cell: Cell, base: Blueprint, log: IO[bytes]) -> Mapping[str, Any]:
        """Return the config that envbuild's own Dockerfile gives a cell's image.

        That Dockerfile changes no file, so it is built on an empty image with the base's config. The answer is kept.
        """
        dockerfile = render.cell_dockerfile(cell, plain=True)
        record = layers_folder() / f"{fingerprint(dockerfile, base.config)}.json"
        config: Mapping[str, Any] | None = read_record(record)
        if config is None:
            tag = scaffold_name()
            try:
                config = self.engine.build(
                    dockerfile, {"PACKAGES": self._scaffolds.empty(base).id}, tag, log, cell.platform, network=False
                )
            finally:
                self.engine.discard(tag)
            write_record(record, config)
        return config
