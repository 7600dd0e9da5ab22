"""Makes the files of the archive that an engine loads images from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from envbuild.images.blueprint import Blueprint
from envbuild.images.layers import Layer
from envbuild.net.registry import CONFIG, LAYER, MANIFEST, describe
from envbuild.util.files import canonical_json
from envbuild.util.tar import Entry


def name_in_archive(layer: Layer) -> str:
    return f"{layer.key}.tar"


def layer_entry(layer: Layer) -> Entry:
    size, blocks = layer.plain()
    return Entry(name_in_archive(layer), size, read=lambda: blocks)


def manifest_entries(blueprints: Mapping[str, Blueprint], as_oci_too: bool) -> Iterator[Entry]:
    """Yield the config of each image, by its tag, and Docker's manifest. OCI's files are only for a single image."""
    manifest = []
    for number, (tag, blueprint) in enumerate(blueprints.items()):
        config_name = f"config-{number}.json"
        layer_names = [name_in_archive(layer) for layer in blueprint.layers]
        manifest.append({"Config": config_name, "RepoTags": [_full_name(tag)], "Layers": layer_names})
        yield Entry.of_bytes(config_name, blueprint.document)
    yield Entry.of_bytes("manifest.json", canonical_json(manifest))
    if as_oci_too:
        ((tag, blueprint),) = blueprints.items()
        yield from _oci_entries(_full_name(tag), blueprint)


def _full_name(tag: str) -> str:
    """Return a name in full. Podman would put a short one under localhost/, apart from the names that it tags."""
    return f"docker.io/library/{tag}"


def _oci_entries(full_name: str, blueprint: Blueprint) -> Iterator[Entry]:
    """Yield the files that let the same archive be read as an OCI image layout."""
    layer_descriptors = []
    for layer in blueprint.layers:
        if digests := layer.digests:
            layer_descriptors.append({"mediaType": LAYER, "digest": digests.digest, "size": digests.size})
    manifest = canonical_json(
        {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": describe(CONFIG, blueprint.document),
            "layers": layer_descriptors,
        }
    )
    descriptor = {**describe(MANIFEST, manifest), "annotations": {"io.containerd.image.name": full_name}}
    yield Entry.of_bytes("oci-manifest.json", manifest)
    yield Entry.of_bytes("index.json", canonical_json({"schemaVersion": 2, "manifests": [descriptor]}))
    yield Entry.of_bytes("oci-layout", b'{"imageLayoutVersion":"1.0.0"}')
