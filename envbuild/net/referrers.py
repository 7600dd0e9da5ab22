"""Documents attached to an image, as OCI referrers, with the tag fallback for registries that lack that API."""

from __future__ import annotations

from envbuild.errors import MachineError
from envbuild.net.registry import INDEX, MANIFEST, Descriptor, Manifest, Registry, describe
from envbuild.util.files import canonical_json

_NO_API = (400, 404, 405)


def attach(registry: Registry, image: Manifest, kind: str, media_type: str, content: bytes) -> Manifest:
    """Attach a document to an image, and return its manifest. Attaching the same one again changes nothing."""
    document = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "artifactType": kind,
        "config": registry.put_bytes("application/vnd.oci.empty.v1+json", b"{}"),
        "layers": [registry.put_bytes(media_type, content)],
        "subject": describe(image.media_type, image.content),
    }
    artifact = Manifest(canonical_json(document), MANIFEST)
    registry.put_manifest(artifact.digest, artifact)
    for _ in range(5):  # someone else may be writing the same fallback tag
        if any(row.get("digest") == artifact.digest for row in referrers(registry, image.digest)):
            return artifact
        rows = [*_in_fallback(registry, image.digest), {**describe(MANIFEST, artifact.content), "artifactType": kind}]
        index = canonical_json({"schemaVersion": 2, "mediaType": INDEX, "manifests": rows})
        registry.put_manifest(fallback_tag(image.digest), Manifest(index, INDEX))
    raise MachineError(f"{registry.name} doesn't keep what is attached to {image.digest}", hint="run again")


def fallback_tag(digest: str) -> str:
    return digest.replace(":", "-")


def _in_fallback(registry: Registry, digest: str) -> list[Descriptor]:
    index = registry.manifest(fallback_tag(digest))
    return list(index.document.get("manifests") or ()) if index else []


def referrers(registry: Registry, digest: str) -> list[Descriptor]:
    """From both places: a registry may have gained the API since, and a revocation must not get lost by that."""
    listed = [row for page in registry.pages(f"referrers/{digest}", _NO_API) for row in page.get("manifests") or ()]
    return list({row["digest"]: row for row in (*listed, *_in_fallback(registry, digest))}.values())


def read_attached(registry: Registry, referrer: Descriptor) -> bytes:
    """Empty if it is gone, as after a clean-up of untagged manifests."""
    manifest = registry.manifest(referrer["digest"])
    return registry.blob(layers[0]["digest"]) if manifest and (layers := manifest.document.get("layers")) else b""
