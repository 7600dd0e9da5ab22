"""Puts images into the engine, sending only the layers that it lacks, and remembers which images it has put there."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from envbuild.catalog.platform import Platform
from envbuild.engine import OWNER_LABEL, Engine
from envbuild.errors import MachineError
from envbuild.images.blueprint import Blueprint
from envbuild.images.image_archive import layer_entry, manifest_entries, name_in_archive
from envbuild.images.layers import Layer
from envbuild.util import liveness
from envbuild.util.cache import cache_dir
from envbuild.util.files import fingerprint, read_record, write_record
from envbuild.util.progress import Advance
from envbuild.util.tar import Entry, archive

SCAFFOLDS = "envbuild-stage"  # the repository of the scaffolds in the engine


@dataclass(frozen=True)
class Built:
    """An image in the engine. The names of the fields are stored in the cache."""

    id: str
    config_digest: str
    layers: list[str]  # the digests of the uncompressed layers, from the bottom
    tags: Sequence[str] = ()  # Only `Loader.find` fills these in.


class PendingLayers(NamedTuple):
    """The lowest layers of an image, which another load is bringing into the engine."""

    height: int  # how many there are
    wait: Callable[[], object]  # It returns when that load has ended, and raises if the load failed.


NOTHING_PENDING = PendingLayers(height=0, wait=lambda: None)


def scaffold_name() -> str:
    """Return a new name for a scaffold of this session."""
    return f"{SCAFFOLDS}:{liveness.mark()}"


class Loader:
    """Loads images into one engine, and keeps a record of each in the cache.

    `prepare` is called with each layer just before it is sent, to get its files into the cache. A loader that is
    `alone` relies on no image that it hasn't loaded itself.
    """

    def __init__(
        self, engine: Engine, prepare: Callable[[Layer], None] = lambda layer: None, alone: bool = False
    ) -> None:
        self.engine = engine
        self.folder = cache_dir() / "images" / fingerprint(engine.identity, engine.uses_containerd)[:16]
        self._prepare = prepare
        self._present: dict[str, Built] | None = {} if alone else None  # None until the engine has been asked

    def _record_path(self, config_digest: str) -> Path:
        return self.folder / f"{config_digest.removeprefix('sha256:')}.json"

    def find(self, blueprint: Blueprint | None) -> Built | None:
        """Return the image that was loaded from a blueprint, if the engine still has it.

        It goes by the recorded id and checks the layers. Tags and labels are not trusted.
        """
        if not blueprint:
            return None
        record = read_record(self._record_path(blueprint.config_digest))
        if not record:
            return None
        image = self.engine.image(record["id"])
        if not image or image.layers != blueprint.diff_ids:
            return None
        return replace(Built(**record), tags=image.tags)

    def refresh(self) -> None:
        """Bring `present` up to date, by asking the engine which of the known images it has."""
        image_ids = self.engine.image_ids()
        known_images = list(self._present.values()) if self._present else []
        for path in self.folder.glob("*.json"):
            if record := read_record(path):
                known_images.append(Built(**record))
        self._present = {built.id: built for built in known_images if built.id in image_ids}

    @property
    def present(self) -> dict[str, Built]:
        """Return the images that were loaded from this cache and that the engine has, by id."""
        if self._present is None:
            self.refresh()
        assert self._present is not None
        return self._present

    def _present_images(self) -> list[Built]:
        """Return a copy of the present images, which is safe to go through while another thread loads one."""
        return list(self.present.values())

    def height(self, layers: Sequence[Layer]) -> int:
        """Return how many of these layers, from the bottom, some image in the engine has in just this order."""
        digests = [_digest_if_known(layer) for layer in layers]
        return max((_common_height(digests, built.layers) for built in self._present_images()), default=0)

    def missing(self, layers: Sequence[Layer]) -> list[Layer]:
        """Return those of an image's layers that would have to be sent to the engine.

        The containerd store can use a layer from anywhere in any image. A classic store can use it only on top of the
        same layers as before.
        """
        if not self.engine.uses_containerd:
            return list(layers[self.height(layers) :])
        present_digests = {digest for built in self._present_images() for digest in built.layers}
        return [layer for layer in layers if _digest_if_known(layer) not in present_digests]

    def load(self, tag: str, layers: Sequence[Layer], config: Mapping[str, Any], platform: Platform) -> Built:
        """Load an image under a name, check that the engine has it as it was sent, and return it."""
        (built,) = self._load({tag: layers}, config, platform, lambda count: None, NOTHING_PENDING)
        return built

    def load_scaffolds(
        self,
        images: Sequence[Sequence[Layer]],
        config: Mapping[str, Any],
        platform: Platform,
        advance: Advance = lambda count: None,
        below: PendingLayers = NOTHING_PENDING,
    ) -> list[Built]:
        """Load a scaffold of each list of layers. Only a classic store of Docker's takes more than one.

        They are labelled as this session's, so that a later one can remove them if they are left behind.
        `advance` is told the size of each block that is sent. The layers that are pending `below` are not sent.
        """
        labels = dict(config.get("Labels") or {})
        labels[OWNER_LABEL] = liveness.mark()
        layers_by_tag = {scaffold_name(): layers for layers in images}
        return self._load(layers_by_tag, {**config, "Labels": labels}, platform, advance, below)

    def _load(
        self,
        layers_by_tag: Mapping[str, Sequence[Layer]],
        config: Mapping[str, Any],
        platform: Platform,
        advance: Advance,
        below: PendingLayers,
    ) -> list[Built]:
        """Send images in one archive, which has each of their layers once."""
        sent: dict[str, Blueprint] = {}

        def entries() -> Iterator[Entry]:
            yield from self._layer_entries(layers_by_tag.values(), below.height)
            below.wait()  # An engine unpacks nothing before the archive ends, so the wait can come this late.
            # Only now is the digest of every layer known.
            blueprints = {tag: Blueprint.of(layers, config, platform) for tag, layers in layers_by_tag.items()}
            yield from manifest_entries(blueprints, as_oci_too=self.engine.uses_containerd)
            sent.update(blueprints)

        self.engine.load(_with_progress(archive(entries()), advance))
        return [self._confirm(tag, sent.get(tag)) for tag in layers_by_tag]

    def _confirm(self, tag: str, sent: Blueprint | None) -> Built:
        """Return and record an image that was just loaded, or raise MachineError if it is not what was sent."""
        image = self.engine.image(tag)
        if sent is None or image is None or image.layers != sent.diff_ids:
            raise MachineError(f"the engine did not keep {tag} as it was sent", hint="run again")
        built = Built(image.id, sent.config_digest, list(image.layers))
        self.present[image.id] = built
        if not tag.startswith(SCAFFOLDS):
            write_record(self._record_path(built.config_digest), asdict(built))
        return built

    @contextlib.contextmanager
    def scaffold(self, layers: Sequence[Layer], config: Mapping[str, Any], platform: Platform) -> Iterator[Built]:
        """Load a scaffold of these layers, and remove it when the block ends."""
        (scaffold,) = self.load_scaffolds([layers], config, platform)
        try:
            yield scaffold
        finally:
            self.remove(scaffold)

    def remove(self, built: Built) -> None:
        """Remove an image from the engine. This works only for an image with one name, such as a scaffold."""
        self.present.pop(built.id, None)
        self.engine.discard(built.id)

    def _layer_entries(self, images: Collection[Sequence[Layer]], pending_height: int) -> Iterator[Entry]:
        """Yield the archive's file for each layer that the engine lacks, apart from the lowest `pending_height`.

        Layers go uncompressed: both stores inflate more slowly than this process does, and again for each chain.
        """
        layers_to_send: dict[Layer, None] = {}
        for layers in images:
            missing = self.missing(layers)
            layers_to_send |= dict.fromkeys(layer for layer in layers[pending_height:] if layer in missing)
        for layer in layers_to_send:
            self._prepare(layer)
            yield layer_entry(layer)
        if self.engine.is_podman:  # Podman wants a file for every layer, but reads only those that it lacks.
            for layer in dict.fromkeys(itertools.chain(*images)):
                if layer not in layers_to_send:
                    yield Entry.of_bytes(name_in_archive(layer), b"")


def _digest_if_known(layer: Layer) -> str | None:
    digests = layer.digests
    return digests.digest if digests else None


def _common_height(wanted_digests: Sequence[str | None], present_digests: Sequence[str]) -> int:
    """Return how many layers two images have in common, counted from the bottom up to the first that differs."""
    height = 0
    for wanted, present in zip(wanted_digests, present_digests, strict=False):
        if wanted != present:
            break
        height += 1
    return height


def _with_progress(blocks: Iterable[bytes], advance: Advance) -> Iterator[bytes]:
    for block in blocks:
        advance(len(block))
        yield block
