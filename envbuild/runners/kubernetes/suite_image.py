"""Brings the suite and its data to a pod in a second image, which is the image under test with one more layer.

A node that has the image under test then pulls only that layer.
"""

from __future__ import annotations

import gzip
import json
from dataclasses import dataclass

from envbuild.net.registry import CONFIG, LAYER, MANIFEST, Descriptor, Manifest, Registry, digest_of
from envbuild.runners.kubernetes.manifest import CARRIED
from envbuild.suite.plan import Plan, user_files
from envbuild.util.files import canonical_json, fingerprint
from envbuild.util.tar import archive, with_folders

_GZIP_LAYER = f"{LAYER}+gzip"


@dataclass(frozen=True)
class _SuiteLayer:
    """A layer with the suite, which the registry has."""

    diff_id: str  # the digest of the uncompressed layer
    blob: Descriptor


class SuiteImages:
    """Pushes suite images to the staging repository. Each layer and each image is pushed only once."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._layers: dict[str, _SuiteLayer] = {}  # by a hash of the paths of the user's files in them
        self._references: dict[tuple[str, str], str] = {}  # by the digest of the image under test, and that hash

    def reference(self, cell_id: str, image: Manifest, plan: Plan) -> str:
        """Return the REPO@DIGEST of the suite image for an image under test, and push it if need be."""
        paths = {name: str(path) for name, path in user_files(plan.subject, plan.settings).items()}
        layer_key = fingerprint(paths)
        if layer_key not in self._layers:
            self._layers[layer_key] = self._push_layer(plan)
        image_key = (image.digest, layer_key)
        if image_key not in self._references:
            manifest = self._with_layer(image, self._layers[layer_key])
            digits = manifest.digest.removeprefix("sha256:")[:8]
            self._registry.put_manifest(f"{cell_id}-{digits}-suite", manifest)  # registries purge untagged images
            self._references[image_key] = f"{self._registry.name}@{manifest.digest}"
        return self._references[image_key]

    def _push_layer(self, plan: Plan) -> _SuiteLayer:
        uncompressed = b"".join(archive(with_folders(plan.files(CARRIED))))
        blob = self._registry.put_bytes(_GZIP_LAYER, gzip.compress(uncompressed, compresslevel=1, mtime=0))
        return _SuiteLayer(digest_of(uncompressed), blob)

    def _with_layer(self, image: Manifest, suite: _SuiteLayer) -> Manifest:
        """Push the config of an image with the suite's layer on top, and return its OCI manifest."""
        config = json.loads(self._registry.blob(image.config_digest or ""))
        config["rootfs"]["diff_ids"].append(suite.diff_id)
        config.pop("history", None)
        config["config"].pop("Labels", None)  # it must not pass for the cell
        layers = [_as_oci_layer(layer) for layer in image.document["layers"]]
        document = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self._registry.put_bytes(CONFIG, canonical_json(config)),
            "layers": [*layers, suite.blob],
        }
        return Manifest(canonical_json(document), MANIFEST)


def _as_oci_layer(layer: Descriptor) -> Descriptor:
    """Return a layer's descriptor with OCI's media type in place of Docker's."""
    return {**layer, "mediaType": _GZIP_LAYER} if "docker" in layer["mediaType"] else layer
