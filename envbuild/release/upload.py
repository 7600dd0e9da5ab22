"""Sends an image to a registry: straight from the cache, or through the engine once the cache has lost a part of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from envbuild.engine import Engine
from envbuild.errors import MachineError
from envbuild.images.blueprint import Blueprint, find_blueprint
from envbuild.images.layers import Layer
from envbuild.lock.downloads.cache import Store
from envbuild.net.registry import CONFIG, LAYER, MANIFEST, Descriptor, Manifest, Registry
from envbuild.util.files import canonical_json, human_size
from envbuild.util.locks import KeyedLock
from envbuild.util.pools import thread_pool
from envbuild.util.progress import Advance, Progress

AT_ONCE = 3


class Uploader:
    def __init__(self, registry: Registry, store: Store, progress: Progress, engine: Callable[[], Engine]) -> None:
        """`engine` is called only if the cache has lost a part of an image."""
        self._engine = engine
        self.registry, self.store, self.progress = registry, store, progress
        self._turns = KeyedLock()
        self._there: set[str] = set()

    def push(self, cell_id: str, config_digest: str, image: str | None, tag: str) -> Manifest:
        """`image` is its name in the engine. Returns the manifest, having seen that it is of that very image."""
        blueprint = find_blueprint(config_digest)
        if not (blueprint and blueprint.config_digest == config_digest and self._from_cache(cell_id, blueprint, tag)):
            self._through_engine(cell_id, config_digest, image, tag)
        manifest = self.registry.manifest(tag)
        if manifest is None or manifest.config_digest != config_digest:
            raise MachineError(f"{self.registry.name}:{tag} is not the image that was pushed", hint="run again")
        return manifest

    def _from_cache(self, cell_id: str, blueprint: Blueprint, tag: str) -> bool:
        blobs: list[tuple[Layer, Descriptor]] = []
        for layer, diff_id in zip(blueprint.layers, blueprint.diff_ids, strict=True):
            if not (known := layer.digests) or known.digest != diff_id:
                return False
            blobs.append((layer, {"mediaType": f"{LAYER}+gzip", "digest": known.gzip_digest, "size": known.gzip_size}))
        missing = [(layer, blob) for layer, blob in blobs if not self._has(blob)]
        if not all(layer.is_at_hand(self.store) for layer, _ in missing):
            return False
        size, pool = sum(blob["size"] for _, blob in missing), thread_pool(AT_ONCE)
        try:
            with self.progress.step(f"push {cell_id} (up to {human_size(size)} new)", size) as advance:
                for sending in [pool.submit(self._send, layer, blob, advance) for layer, blob in missing]:
                    sending.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        config = self.registry.put_bytes(CONFIG, blueprint.document)
        document = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [it for _, it in blobs]}
        self.registry.put_manifest(tag, Manifest(canonical_json(document), MANIFEST))
        return True

    def _has(self, blob: Descriptor) -> bool:
        if blob["digest"] not in self._there and self.registry.has_blob(blob["digest"]):
            self._there.add(blob["digest"])
        return blob["digest"] in self._there

    def _send(self, layer: Layer, blob: Descriptor, advance: Advance) -> None:
        def blocks() -> Iterator[bytes]:
            for block in layer.gzipped():
                if self.registry.http.stopped.is_set():
                    raise MachineError("the push was stopped")
                advance(len(block))
                yield block

        with self._turns[blob["digest"]]:
            self.registry.put_blob(blob, blocks)
            self._there.add(blob["digest"])

    def _through_engine(self, cell_id: str, config_digest: str, name: str | None, tag: str) -> None:
        engine = self._engine()
        image = engine.image(name) if name else None
        if image is None or engine.config_digest(image) != config_digest:
            why = f"no cache, engine or staging repository here has {config_digest}, and a rebuild is untested"
            hint = "publish where it was built, or build with --stage or --publish"
            raise MachineError(f"the image of {cell_id} that passed is not here", why, hint)
        with self.progress.step(f"push {cell_id} through the engine"):
            engine.push(image.id, self.registry.name, tag)
