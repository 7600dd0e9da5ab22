"""Build once, test where the GPUs are: images that wait in a registry, with no claim attached."""

from __future__ import annotations

import re

from envbuild.engine import Engine
from envbuild.errors import MachineError
from envbuild.images.loader import Built
from envbuild.net.registry import Manifest, Registry
from envbuild.release.tags import staged_tag
from envbuild.release.upload import Uploader


def staged_manifest(registry: Registry, cell_id: str, recipe: str) -> Manifest:
    manifest = registry.manifest(staged_tag(cell_id, recipe))
    if manifest is None or manifest.config_digest is None:
        other = any(re.fullmatch(rf"{re.escape(cell_id)}-[0-9a-f]+-staged", tag) for tag in registry.tags())
        why = "it was staged from another lock, other [image] settings or another envbuild" if other else ""
        hint = "use the same matrix.toml and envbuild.lock here" if other else "envbuild matrix --build --stage REPO"
        raise MachineError(f"{registry.name} has no staged image of {cell_id}", why, hint)
    return manifest


class Staging:
    def __init__(self, engine: Engine, uploader: Uploader) -> None:
        self.engine, self.uploader = engine, uploader
        self.registry, self.progress = uploader.registry, uploader.progress

    def find(self, cell_id: str, recipe: str, config_digest: str) -> str | None:
        """The image's reference, by digest, if it is staged here."""
        manifest = self.registry.manifest(staged_tag(cell_id, recipe))
        return (
            f"{self.registry.name}@{manifest.digest}" if manifest and manifest.config_digest == config_digest else None
        )

    def put(self, cell_id: str, recipe: str, config_digest: str, image: str) -> str:
        if reference := self.find(cell_id, recipe, config_digest):
            return reference
        manifest = self.uploader.push(cell_id, config_digest, image, staged_tag(cell_id, recipe))
        return f"{self.registry.name}@{manifest.digest}"

    def get(self, cell_id: str, recipe: str) -> tuple[Built, str]:
        manifest = staged_manifest(self.registry, cell_id, recipe)
        assert manifest.config_digest
        reference = f"{self.registry.name}@{manifest.digest}"
        if self.engine.image(reference) is None:
            with self.progress.step(f"pull {cell_id}"):
                self.engine.pull(reference)
        image = self.engine.existing(reference)
        return Built(image.id, manifest.config_digest, list(image.layers)), reference
