"""Puts images into the engine, sending only the layers that it lacks, and remembers which it made."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from envbuild.engine import OWNER_LABEL, Engine
from envbuild.errors import MachineError
from envbuild.images.blueprint import Blueprint
from envbuild.images.layers import Digests, Layer
from envbuild.net.registry import CONFIG, LAYER, MANIFEST, describe
from envbuild.util import liveness
from envbuild.util.cache import cache_dir
from envbuild.util.files import canonical_json, fingerprint, read_record, write_record
from envbuild.util.progress import Advance
from envbuild.util.tar import Entry, archive

SCAFFOLDS = "envbuild-stage"


@dataclass(frozen=True)
class Built:
    id: str
    config_digest: str
    layers: list[str]
    tags: Sequence[str] = ()  # when it was found


class Below(NamedTuple):
    """The lowest layers of an image, which another load is bringing."""

    height: int
    wait: Callable[[], object]


NOTHING = Below(0, lambda: None)


def scaffold_name() -> str:
    return f"{SCAFFOLDS}:{liveness.mark()}"


class Loader:
    def __init__(
        self, engine: Engine, prepare: Callable[[Layer], None] = lambda layer: None, alone: bool = False
    ) -> None:
        """`prepare` gets a layer's files into the cache, just before it is sent. `alone` relies on no other image."""
        self.engine, self.prepare = engine, prepare
        self.folder = cache_dir() / "images" / fingerprint(engine.identity, engine.uses_containerd)[:16]
        self._present: dict[str, Built] | None = {} if alone else None

    def record(self, config_digest: str) -> Path:
        return self.folder / f"{config_digest[7:]}.json"

    def find(self, blueprint: Blueprint | None) -> Built | None:
        """The image that was loaded from it, if the engine still has that. Tags and labels are not trusted."""
        if not blueprint or not (noted := read_record(self.record(blueprint.config_digest))):
            return None
        image = self.engine.image(noted["id"])
        return replace(Built(**noted), tags=image.tags) if image and image.layers == blueprint.diff_ids else None

    def look_again(self) -> None:
        ids, records = self.engine.image_ids(), map(read_record, self.folder.glob("*.json"))
        known = [*(self._present or {}).values(), *(Built(**it) for it in records if it)]
        self._present = {built.id: built for built in known if built.id in ids}

    @property
    def present(self) -> dict[str, Built]:
        """The images that were loaded from this cache and that the engine has, by id."""
        if self._present is None:
            self.look_again()
        assert self._present is not None
        return self._present

    def height(self, layers: Sequence[Layer]) -> int:
        """How many of them, from the bottom, the engine has stacked in just this way."""
        wanted = [known and known.digest for known in (layer.digests for layer in layers)]
        stacks = [built.layers for built in list(self.present.values())]
        same = (itertools.takewhile(bool, map(operator.eq, wanted, stack)) for stack in stacks)
        return max(map(sum, same), default=0)

    def missing(self, layers: Sequence[Layer]) -> list[Layer]:
        """The containerd store has a layer wherever it lies. The other has it only on top of the same ones."""
        if not self.engine.uses_containerd:
            return list(layers[self.height(layers) :])
        held = {digest for built in list(self.present.values()) for digest in built.layers}
        return [layer for layer in layers if not (known := layer.digests) or known.digest not in held]

    def load(
        self,
        tag: str,
        layers: Sequence[Layer],
        config: Mapping[str, Any],
        advance: Advance = lambda count: None,
        below: Below = NOTHING,
    ) -> Built:
        made: list[Blueprint] = []
        self.engine.load(_counted(archive(self._entries(tag, layers, config, below, made)), advance))
        image = self.engine.image(tag)
        if not made or image is None or image.layers != made[0].diff_ids:
            raise MachineError(f"the engine did not keep {tag} as it was sent", hint="run again")
        built = self.present[image.id] = Built(image.id, made[0].config_digest, list(image.layers))
        if not tag.startswith(SCAFFOLDS):
            write_record(self.record(built.config_digest), asdict(built))
        return built

    def load_scaffold(
        self,
        layers: Sequence[Layer],
        config: Mapping[str, Any],
        advance: Advance = lambda count: None,
        below: Below = NOTHING,
    ) -> Built:
        """An image that is only scaffolding, labelled as this run's."""
        labels = {**(config.get("Labels") or {}), OWNER_LABEL: liveness.mark()}
        return self.load(scaffold_name(), layers, {**config, "Labels": labels}, advance, below)

    def remove(self, built: Built) -> None:
        """An image that has one name."""
        self.present.pop(built.id, None)
        self.engine.discard(built.id)

    def _entries(
        self, tag: str, layers: Sequence[Layer], config: Mapping[str, Any], below: Below, made: list[Blueprint]
    ) -> Iterator[Entry]:
        """One archive in both Docker's layout and OCI's. The manifests come last, when every digest is known.

        Layers go uncompressed: both stores inflate more slowly than this process does, and again for each stack.
        """
        missing = self.missing(layers)
        sent = dict.fromkeys(it for it in layers[below.height :] if it in missing)
        for layer in sent:
            self.prepare(layer)
            size, blocks = layer.plain()
            yield Entry(f"{layer.key}.tar", size, lambda blocks=blocks: blocks)  # type: ignore[misc]
        if self.engine.is_podman:  # it wants a file for every layer, but reads only those that it lacks
            yield from (Entry.of_bytes(f"{it.key}.tar", b"") for it in dict.fromkeys(layers) if it not in sent)
        below.wait()  # an engine unpacks nothing before the archive ends
        blueprint = Blueprint.of(layers, config)
        yield Entry.of_bytes("config.json", blueprint.document)
        names = [f"{layer.key}.tar" for layer in layers]
        full = f"docker.io/library/{tag}"  # Podman would put a short name under localhost/, apart from those it tags
        yield Entry.of_bytes(
            "manifest.json", canonical_json([{"Config": "config.json", "RepoTags": [full], "Layers": names}])
        )
        if self.engine.uses_containerd:
            blobs = [{"mediaType": LAYER, "digest": it.digest, "size": it.size} for it in _digests(layers)]
            manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": describe(CONFIG, blueprint.document)}
            content = canonical_json({**manifest, "layers": blobs})
            named = {**describe(MANIFEST, content), "annotations": {"io.containerd.image.name": full}}
            yield Entry.of_bytes("oci-manifest.json", content)
            yield Entry.of_bytes("index.json", canonical_json({"schemaVersion": 2, "manifests": [named]}))
            yield Entry.of_bytes("oci-layout", b'{"imageLayoutVersion":"1.0.0"}')
        made.append(blueprint)


def _digests(layers: Sequence[Layer]) -> list[Digests]:
    return [known for layer in layers if (known := layer.digests)]


def _counted(blocks: Iterable[bytes], advance: Advance) -> Iterator[bytes]:
    for block in blocks:
        advance(len(block))
        yield block
