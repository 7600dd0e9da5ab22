"""Builds cells' images, several at once, and finds each again for as long as nothing that went into it has changed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import IO, Any

from envbuild.engine import Engine, Gpus
from envbuild.images import render
from envbuild.images.additions import Additions, additions_of
from envbuild.images.base import Bases, base_key, check_base_stack
from envbuild.images.blueprint import Blueprint, find_blueprint
from envbuild.images.claims import Claimant
from envbuild.images.finishing import Finisher, scripts_version
from envbuild.images.layers import LAYOUT, Layer, empty_layer
from envbuild.images.loader import NOTHING, Below, Built, Loader, scaffold_name
from envbuild.images.packages import keep_conda, package_layers
from envbuild.images.sharing import LOADS_AT_ONCE, LayerChain, cuts, forks
from envbuild.lock.downloads.fetcher import Fetcher
from envbuild.lock.downloads.sources import Sources
from envbuild.lock.file import Lock, LockedFile
from envbuild.solver.model import Cell
from envbuild.util.files import fingerprint, human_size
from envbuild.util.locks import KeyedLock
from envbuild.util.pools import thread_pool
from envbuild.util.progress import Advance, Progress
from envbuild.util.text import short_digest

REPOSITORY = "envbuild"


def image_fingerprint(cell: Cell, lock: Lock) -> str:
    """A fingerprint of all that decides the image, but for what apt installs on the day."""
    image, locked = cell.chosen.image, lock.cells[cell.id]
    files = [locked.layers, [file.sha256 for file in lock.files_of(cell.id)]]
    dockerfiles = render.base_dockerfile(image, lock), render.cell_dockerfile(cell)
    refreshed = [lock.refreshed[image.base]] if image.base in lock.refreshed else []
    return fingerprint(
        LAYOUT,
        files,
        dockerfiles,
        scripts_version(),
        render.finish_settings(cell, lock),
        *refreshed,
        *additions_of(cell),
    )


def layer_chain_of(cell: Cell, lock: Lock) -> LayerChain:
    return (Layer(base_key(cell.chosen.image, lock)), *package_layers(lock, cell.id))


def find_cell_blueprint(cell: Cell, lock: Lock) -> Blueprint | None:
    base = find_blueprint(base_key(cell.chosen.image, lock))
    return base and find_blueprint(_key(cell, lock, base))


def _key(cell: Cell, lock: Lock, base: Blueprint) -> str:
    return "cell-" + fingerprint(base.config_digest, image_fingerprint(cell, lock))


class Builder:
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
    ) -> None:
        """`gpus` gives those for a build step, or raises. A gate's or a bisect's images have no `claimant`."""
        self.claimant = claimant
        self.engine, self.lock, self.wait_for = engine, lock, fetcher.wait
        self.progress, self.repository = progress, repository
        self.loader, self.finisher = Loader(engine, self._prepare), Finisher(engine, lock)
        self.bases = Bases(engine, self.loader, lock, progress, offline)
        self.additions = Additions(self.loader, Sources(fetcher.store, fetcher.uv).get, gpus, offline)
        self._files: dict[Layer, list[LockedFile]] = {}
        self._forks: set[LayerChain] = set()
        self._stages: dict[LayerChain, Built] = {}
        self._turns = KeyedLock()

    def name(self, cell: Cell, config_digest: str | None = None) -> str:
        """The moving name, or the one that stays with this very image."""
        return f"{self.repository}:{cell.id}" + (f"-{short_digest(config_digest)}" if config_digest else "")

    def _tags(self, cell: Cell, config_digest: str) -> list[str]:
        of_project = [f"{self.claimant.name}:{cell.id}"] if self.claimant else []
        return [self.name(cell), self.name(cell, config_digest), *of_project]

    def adopt(self, cell: Cell, built: Built) -> None:
        """Make an image the cell's: give it its tags, and note that this project uses it."""
        if self.claimant:
            self.claimant.claim(cell.id, built.config_digest)
        for tag in self._tags(cell, built.config_digest):
            if tag not in built.tags:
                self.engine.tag(built.id, tag)

    def find(self, cell: Cell) -> Built | None:
        return self.loader.find(find_cell_blueprint(cell, self.lock))

    def expect(self, cells: Sequence[Cell]) -> None:
        """Name every cell that will be built, so that what they share is loaded once."""
        self._forks = forks([layer_chain_of(cell, self.lock) for cell in cells])
        self._files = {layer: files for it in cells for layer, files in package_layers(self.lock, it.id).items()}

    def remove_scaffolds(self, but_for: Collection[Cell] = ()) -> None:
        """Remove the scaffolding that those cells don't need. No build may be under way."""
        stacks = [layer_chain_of(cell, self.lock) for cell in but_for]
        for stack in list(self._stages):
            if not any(it[: len(stack)] == stack for it in stacks):
                self.loader.remove(self._stages.pop(stack))

    def drop(self, cell: Cell, blueprint: Blueprint, kept: Collection[str]) -> None:
        """Remove a cell's image, and from the cache each layer above its base whose key is not in `kept`."""
        for name in self._tags(cell, blueprint.config_digest):
            self.engine.discard(name)
        base = self.bases.blueprint(cell.chosen.image)
        for layer in blueprint.layers[len(base.layers) if base else 0 :]:
            if layer.key not in kept:
                layer.path.unlink(missing_ok=True)

    def build(self, cell: Cell, log: IO[bytes]) -> Built:
        """Once its base has been made, this may be called from several threads."""
        image, stack = cell.chosen.image, layer_chain_of(cell, self.lock)
        base, built = self.bases.get(image, log)
        check_base_stack(cell, base.config)
        self.finisher.check_glibc(image.base, built, self.lock.wheels_of(cell.id))
        size = sum(layer.estimate for layer in self.loader.missing([*base.layers, *stack[1:]]))
        with self.progress.step(f"load {cell.id} (up to {human_size(size)} new)", size) as advance:
            self._stack_up(base, stack, advance)
        with self.progress.step(f"finish {cell.id}"):
            layers = [*base.layers, *stack[1:], *self.finisher.layers(cell, self._stages[stack], log)]
            config = self._settings(cell, base, log)
        if additions_of(cell):
            layers, config = self._with_additions(cell, base, layers, config, log)
        built = self.loader.load(self.name(cell), layers, config)
        for layer in stack[1:]:  # the engine may have had a layer whose files a registry will want
            self._prepare(layer)
        Blueprint.of(layers, config).save(_key(cell, self.lock, base))
        return built

    def _with_additions(
        self, cell: Cell, base: Blueprint, layers: list[Layer], config: Mapping[str, Any], log: IO[bytes]
    ) -> tuple[list[Layer], Mapping[str, Any]]:
        """Running them again would give another image, so what they left in the cache is used while it lasts."""
        earlier, image = find_cell_blueprint(cell, self.lock), cell.chosen.image
        if earlier and all(layer.is_kept() for layer in earlier.layers[len(layers) :]):
            return [*layers, *earlier.layers[len(layers) :]], earlier.config
        with self.progress.step(f"run the steps of {cell.id}"):
            layers = [*layers, *self.additions.run_steps(cell, layers, config, log)]
            if render.is_customised(image):
                layer, config = self.additions.build_dockerfile(cell, layers, base.config, log)
                layers.append(layer)
        return layers, config

    def _stack_up(self, base: Blueprint, stack: LayerChain, advance: Advance) -> None:
        """Each part is sent while the engine unpacks the one below."""
        failed = threading.Event()

        def load(part: LayerChain, below: Below) -> None:
            try:
                if failed.is_set():
                    below.wait()
                with self._turns[part]:
                    if part not in self._stages:
                        self._stages[part] = self.loader.load_scaffold(
                            [*base.layers, *part[1:]], base.config, advance, below
                        )
                below.wait()
            except BaseException:
                failed.set()
                raise

        below = NOTHING
        with thread_pool(LOADS_AT_ONCE) as pool:
            for part in cuts(stack, self._forks):
                below = Below(len(base.layers) + len(part) - 1, pool.submit(load, part, below).result)
        below.wait()

    def _prepare(self, layer: Layer) -> None:
        if files := self._files.get(layer):
            self.wait_for(files)
            if not layer.wheels:
                with self._turns["python"]:  # one at a time, for the sake of memory
                    if not layer.is_kept():
                        keep_conda(layer, files)

    def _settings(self, cell: Cell, base: Blueprint, log: IO[bytes]) -> Mapping[str, Any]:
        """envbuild's own Dockerfile changes no file, so it is built on an empty image with the base's settings."""
        hollow, tag = (Layer(base.config_digest), Layer("empty")), scaffold_name()
        with self._turns["empty"]:
            if hollow not in self._stages:
                self._stages[hollow] = self.loader.load_scaffold([empty_layer()], base.config)
        try:
            arguments = {"PACKAGES": self._stages[hollow].id}
            return self.engine.build(render.cell_dockerfile(cell, plain=True), arguments, tag, log, network=False)
        finally:
            self.engine.discard(tag)
