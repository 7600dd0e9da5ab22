"""Attaches documents to an image in a registry, and reads them back.

Each document is an OCI referrer: a small manifest whose subject is the image. A registry that lacks the referrers API
gets an index of them under a tag that is derived from the image's digest. The OCI specification defines that fallback.
"""

from __future__ import annotations

from httpx import codes

from envbuild.errors import MachineError
from envbuild.net.registry import INDEX, MANIFEST, Descriptor, Manifest, Registry, describe
from envbuild.util.files import canonical_json

_NO_API_STATUSES = (codes.BAD_REQUEST, codes.NOT_FOUND, codes.METHOD_NOT_ALLOWED)
_EMPTY_CONFIG = "application/vnd.oci.empty.v1+json"
_LISTING_ATTEMPTS = 5  # someone else may be writing the same fallback tag


def attach(registry: Registry, image: Manifest, kind: str, media_type: str, content: bytes) -> Manifest:
    """Attach a document to an image, and return its manifest. Attaching the same one again changes nothing."""
    document = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "artifactType": kind,
        "config": registry.put_bytes(_EMPTY_CONFIG, b"{}"),
        "layers": [registry.put_bytes(media_type, content)],
        "subject": describe(image.media_type, image.content),
    }
    artifact = Manifest(canonical_json(document), MANIFEST)
    registry.put_manifest(artifact.digest, artifact)
    descriptor = {**describe(MANIFEST, artifact.content), "artifactType": kind}
    for _ in range(_LISTING_ATTEMPTS):
        if any(referrer.get("digest") == artifact.digest for referrer in referrers(registry, image.digest)):
            return artifact
        _add_to_fallback_index(registry, image.digest, descriptor)
    raise MachineError(f"{registry.name} doesn't keep what is attached to {image.digest}", hint="run again")


def referrers(registry: Registry, digest: str) -> list[Descriptor]:
    """Return the descriptor of each document that is attached to the image with this digest.

    Both the API and the fallback tag are read. A registry may have gained the API since a revocation was attached, and
    the revocation must not get lost by that.
    """
    descriptors: list[Descriptor] = []
    for page in registry.pages(f"referrers/{digest}", _NO_API_STATUSES):
        descriptors += page.get("manifests") or ()
    descriptors += _read_fallback_index(registry, digest)
    by_digest = {descriptor["digest"]: descriptor for descriptor in descriptors}
    return list(by_digest.values())


def read_attached(registry: Registry, referrer: Descriptor) -> bytes:
    """Return an attached document. It is empty if its manifest is gone, as after a clean-up of untagged manifests."""
    manifest = registry.manifest(referrer["digest"])
    layers = manifest.document.get("layers") if manifest else None
    return registry.blob(layers[0]["digest"]) if layers else b""


def fallback_tag(digest: str) -> str:
    """Return the tag of the index that lists an image's referrers on a registry without the API."""
    return digest.replace(":", "-")


def _read_fallback_index(registry: Registry, digest: str) -> list[Descriptor]:
    index = registry.manifest(fallback_tag(digest))
    if index is None:
        return []
    return list(index.document.get("manifests") or ())


def _add_to_fallback_index(registry: Registry, digest: str, referrer: Descriptor) -> None:
    descriptors = [*_read_fallback_index(registry, digest), referrer]
    index = canonical_json({"schemaVersion": 2, "mediaType": INDEX, "manifests": descriptors})
    registry.put_manifest(fallback_tag(digest), Manifest(index, INDEX))
