"""Withdrawing a certificate, and moving the image's tags back."""

from __future__ import annotations

import gzip
from typing import NamedTuple

from envbuild.catalog.platform import AMD64
from envbuild.errors import EnvbuildError
from envbuild.net.referrers import attach, read_attached, referrers
from envbuild.net.registry import MANIFEST, Manifest, Registry, digest_of
from envbuild.release.certificate import (
    CERTIFICATE,
    FORMAT,
    IN_TOTO,
    REVOCATION,
    REVOKED,
    RefusedError,
    statement,
)
from envbuild.release.repository import Published, Repository, evidence_in
from envbuild.release.tags import immutable_tag, level_of, lost_architectures, moving_tags, revocation_tag
from envbuild.results.cell import LEVELS, CellResult, Level
from envbuild.util.files import canonical_json
from envbuild.util.tar import archive

_MOST_MOVES = 5


class Revoked(NamedTuple):
    """What a revocation did."""

    row: CellResult
    moved: dict[str, str | None]  # each moving tag, and the immutable tag that it now follows, if any
    is_repeat: bool  # the same command had been run before


def revoke(repository: Repository, name: str, reason: str) -> Revoked:
    """Revoke the image that a tag or digest names, at both levels, and move its tags back."""
    registry = repository.registry
    holder = registry.manifest(name)
    if holder is None:
        raise EnvbuildError(f"{repository.name} has no image {name}")
    earlier = _revoked_before(repository, name, reason, holder)
    image = earlier or holder
    row = _cell_of(registry, image)
    if not earlier:
        _attach_revocation(repository, row, image, name, reason)
    return Revoked(row, move_tags_back(repository, row), is_repeat=earlier is not None)


def _attach_revocation(repository: Repository, row: CellResult, image: Manifest, name: str, reason: str) -> None:
    """The revocation notes where the named tag is about to go, so that a repeat of the command can be told."""
    assert image.config_digest
    registry, level = repository.registry, level_of(name)
    heir = _heir(repository, row, name, level) if name in moving_tags(row, level) else None
    body = {"format": FORMAT, "reason": reason, "named": name, "heir": heir.manifest.digest if heir else None}
    twins = filter(None, (registry.manifest(immutable_tag(row, level)) for level in LEVELS))
    images = {twin.digest: twin for twin in (image, *twins) if twin.config_digest == image.config_digest}
    for digest, manifest in images.items():
        document = canonical_json(statement(registry.name, digest, body, "urn:envbuild:revocation"))
        artifact = attach(registry, manifest, REVOCATION, IN_TOTO, document)
        registry.put_manifest(revocation_tag(image.config_digest), artifact)


def move_tags_back(repository: Repository, revoked: CellResult) -> dict[str, str | None]:
    """Move each of a cell's moving tags off any revoked image, and return where each went."""
    registry = repository.registry
    moved: dict[str, str | None] = {}
    for level in LEVELS:
        for tag in moving_tags(revoked, level):
            # Asked again after each move, since the heir may be revoked at the same time.
            for _ in range(_MOST_MOVES):
                holder = registry.manifest(tag)
                revocations = repository.revocations(holder) if holder else []
                if not revocations:
                    break
                heir = _heir(repository, revoked, tag, level)
                reason = str(revocations[0].get("reason") or "revoked")
                registry.put_manifest(tag, heir.manifest if heir else _tombstone(registry, reason))
                moved[tag] = heir.tag if heir else None
    return moved


def _revoked_before(repository: Repository, name: str, reason: str, holder: Manifest) -> Manifest | None:
    """Return the image that this very command revoked, if the tag is still where that left it.

    The same command a second time must not go on to the image that the tag went back to.
    An image that has been published under the tag since then is another matter.
    """
    level = level_of(name)
    is_tombstone = REVOKED in holder.document.get("annotations", {})
    left_at = None if is_tombstone else holder.digest
    found = []
    for listed in repository.listing(level):
        if name in moving_tags(listed, level) and (image := repository.registry.manifest(listed.tag)):
            records = [(it.get("named"), it.get("reason"), it.get("heir")) for it in repository.revocations(image)]
            if (name, reason, left_at) in records:
                found.append(image)
    if len(found) > 1:
        found.sort(key=lambda image: _cell_of(repository.registry, image).finished, reverse=True)
    return next(iter(found), None)


def _cell_of(registry: Registry, image: Manifest) -> CellResult:
    """An image that is revoked already has one too, so that an interrupted revocation can be finished."""
    listed = [row for row in referrers(registry, image.digest) if row.get("artifactType") == CERTIFICATE]
    try:
        return evidence_in((read_attached(registry, row) for row in listed), image)
    except RefusedError as error:
        raise EnvbuildError(f"{registry.name}@{image.digest} has no certificate to withdraw", str(error)) from None


def _heir(repository: Repository, revoked: CellResult, tag: str, level: Level) -> Published | None:
    """A newer image that was kept from the tag for an architecture that it lacks is still kept from it."""
    others = [listed for listed in repository.listing(level) if listed.tag != immutable_tag(revoked, level)]
    listing = [listed for listed in others if tag in moving_tags(listed, level)]
    for published in repository.valid(listing, level, {}):
        row = published.row
        if not row.untested(level) and (row.order <= revoked.order or not lost_architectures(revoked, row, level)):
            return published
    return None


def _tombstone(registry: Registry, reason: str) -> Manifest:
    """Few registries can delete a tag, so one with no heir gets an empty image whose failure to start says why."""
    layer = b"".join(archive([]))
    config = {
        "architecture": AMD64.oci,
        "os": "linux",
        "config": {"Entrypoint": ["/this-image-was-revoked"]},
        "rootfs": {"type": "layers", "diff_ids": [digest_of(layer)]},
    }
    document = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "annotations": {REVOKED: reason},
        "config": registry.put_bytes("application/vnd.oci.image.config.v1+json", canonical_json(config)),
        "layers": [registry.put_bytes("application/vnd.oci.image.layer.v1.tar+gzip", gzip.compress(layer, mtime=0))],
    }
    return Manifest(canonical_json(document), MANIFEST)
