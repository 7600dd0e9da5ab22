"""How the suite and its data reach a pod: in a second image, which is the one under test with one more layer."""

from __future__ import annotations

import gzip
import json

from envbuild.net.registry import CONFIG, LAYER, MANIFEST, Descriptor, Manifest, Registry, digest_of
from envbuild.runners.kubernetes.manifest import CARRIED
from envbuild.suite.plan import Plan, user_files
from envbuild.util.files import canonical_json, fingerprint
from envbuild.util.tar import archive, with_folders


class SuiteImages:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._layers: dict[str, tuple[str, Descriptor]] = {}
        self._images: dict[tuple[str, str], str] = {}

    def reference(self, cell_id: str, image: Manifest, plan: Plan) -> str:
        """A node that has the image under test pulls only that layer."""
        files = fingerprint({name: str(path) for name, path in user_files(plan.subject, plan.settings).items()})
        if files not in self._layers:
            plain = b"".join(archive(with_folders(plan.files(CARRIED))))
            blob = self.registry.put_bytes(f"{LAYER}+gzip", gzip.compress(plain, 1, mtime=0))
            self._layers[files] = digest_of(plain), blob
        if (image.digest, files) not in self._images:
            manifest = self._with_layer(image, *self._layers[files])
            self.registry.put_manifest(f"{cell_id}-{manifest.digest[7:15]}-suite", manifest)  # untagged ones get purged
            self._images[image.digest, files] = f"{self.registry.name}@{manifest.digest}"
        return self._images[image.digest, files]

    def _with_layer(self, image: Manifest, diff_id: str, blob: Descriptor) -> Manifest:
        config = json.loads(self.registry.blob(image.config_digest or ""))
        config["rootfs"]["diff_ids"].append(diff_id)
        config.pop("history", None)
        config["config"].pop("Labels", None)  # it must not pass for the cell
        layers = [
            {**it, "mediaType": f"{LAYER}+gzip"} if "docker" in it["mediaType"] else it
            for it in image.document["layers"]
        ]
        described = self.registry.put_bytes(CONFIG, canonical_json(config))
        document = {"schemaVersion": 2, "mediaType": MANIFEST, "config": described, "layers": [*layers, blob]}
        return Manifest(canonical_json(document), MANIFEST)
