"""A repository of published images, read without trusting its tags."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from envbuild.errors import InputError
from envbuild.net.http import Http
from envbuild.net.referrers import read_attached, referrers
from envbuild.net.registry import Descriptor, Manifest, Reference, Registry
from envbuild.release.certificate import (
    CERTIFICATE,
    PREDICATE_TYPE,
    REVOCATION,
    REVOKED,
    RefusedError,
    read_certificate,
)
from envbuild.release.cosign import Cosign, signature_tag
from envbuild.release.tags import ParsedTag, at_level, immutable_tag, level_of, moving_tags, parse_tag, revocation_tag
from envbuild.results.cell import CellResult, Level, merge, reaches
from envbuild.solver.cell_id import extras_order


@dataclass(frozen=True)
class Published:
    """An image whose certificates hold."""

    repository: str
    manifest: Manifest
    row: CellResult
    level: Level
    signature: Literal["checked", "unchecked", "none"]

    @property
    def reference(self) -> str:
        return f"{self.repository}@{self.manifest.digest}"

    @property
    def tag(self) -> str:
        return immutable_tag(self.row, self.level)

    def json(self) -> dict[str, Any]:
        about = {"reference": self.reference, "tag": self.tag, "level": self.level, "signature": self.signature}
        return {**about, "config_digest": self.row.config_digest, "cell": self.row.evidence_document()}


class RevokedError(RefusedError):
    pass


class Repository:
    def __init__(self, name: str, http: Http, key: str | None = None) -> None:
        """With a key, only what it has signed counts as evidence."""
        reference = Reference.parse(name)
        if reference.tag or reference.digest:
            raise InputError(f"{name} names an image", hint=f"give the repository alone: {reference.name}")
        self.name, self.registry = reference.name, Registry(http, reference)
        self.cosign = Cosign(key) if key else None

    @functools.cached_property
    def tags(self) -> list[str]:
        return self.registry.tags()

    def listing(self, level: Level) -> list[ParsedTag]:
        """The immutable tags, newest release first."""
        found = [listed for tag in self.tags if level_of(tag) == level and (listed := parse_tag(tag))]
        return sorted(found, key=lambda listed: (listed.order, extras_order(listed.id), listed.id), reverse=True)

    def examine(self, name: str, level: Level) -> Published:
        """By tag or digest. Raises RefusedError, with the cause."""
        if (manifest := self.registry.manifest(name)) is None:
            raise RefusedError("there is no such image")
        attached = referrers(self.registry, manifest.digest)
        self.refuse_if_revoked(manifest, attached)
        if reason := manifest.document.get("annotations", {}).get(REVOKED):
            raise RevokedError("its image was revoked", str(reason))
        attestations = self.registry.manifest(signature_tag(manifest.digest))
        layers = attestations.document.get("layers", ()) if attestations else ()
        signed = any(layer.get("annotations", {}).get("predicateType") == PREDICATE_TYPE for layer in layers)
        listed = [row for row in attached if row.get("artifactType") == CERTIFICATE]
        if self.cosign and signed:
            documents = self.cosign.statements(f"{self.name}@{manifest.digest}")
        elif self.cosign and listed:
            raise RefusedError("its certificate is not signed, and a key was given")
        else:
            documents = [read_attached(self.registry, referrer) for referrer in listed]
        row = evidence_in(documents, manifest)
        if not reaches(row.status, level):
            raise RefusedError("it is only verified, not certified", hint="--level verified accepts that")
        names = (manifest.digest, immutable_tag(row, level), *moving_tags(row, level))
        if name not in names:
            raise RefusedError("the tag was moved to another image", f"that image's own tag is {names[1]}")
        return Published(
            self.name, manifest, row, level, "checked" if self.cosign else "unchecked" if signed else "none"
        )

    def refuse_if_revoked(self, image: Manifest, attached: Iterable[Descriptor] | None = None) -> None:
        """Raise RevokedError if an image has a revocation, whoever made it and whether or not it is signed."""
        for revocation in self.revocations(image, attached):
            raise RevokedError("it was revoked", str(revocation.get("reason", "")))

    def revocations(self, image: Manifest, attached: Iterable[Descriptor] | None = None) -> list[dict[str, Any]]:
        """Return what each revocation of an image says. `attached` has its referrers, if they are at hand."""
        attached = referrers(self.registry, image.digest) if attached is None else attached
        digests = [referrer["digest"] for referrer in attached if referrer.get("artifactType") == REVOCATION]
        if image.config_digest and (tagged := self.registry.manifest(revocation_tag(image.config_digest))):
            digests.append(tagged.digest)
        return [self._revocation({"digest": digest}) for digest in dict.fromkeys(digests)]

    def _revocation(self, referrer: Descriptor) -> dict[str, Any]:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return dict(json.loads(read_attached(self.registry, referrer))["predicate"])
        return {}

    def valid(
        self, listing: Iterable[ParsedTag], level: Level, refused: dict[str, RefusedError]
    ) -> Iterator[Published]:
        """One build of each cell, examined only when it is asked for: the one under the cell's id, else the latest."""
        for cell_id, builds in groupby(listing, lambda listed: listed.id):
            found = []
            for listed in builds:
                try:
                    found.append(self.examine(listed.tag, level))
                except RefusedError as error:
                    refused[listed.tag] = error
            current = self.registry.manifest(at_level(cell_id, level)) if len(found) > 1 else None
            if found:
                yield max(found, key=lambda it: (it.manifest == current, it.row.finished))


def evidence_in(documents: Iterable[bytes], image: Manifest) -> CellResult:
    """Passes add up. The targets are those of the latest certificate, since a matrix may drop one."""
    rows, refusals = [], []
    for document in documents:
        try:
            rows.append(read_certificate(document, image))
        except RefusedError as error:
            refusals.append(error)
    if not rows:
        raise refusals[0] if refusals else RefusedError("it has no certificate")
    latest = max(rows, key=lambda row: row.finished)
    return merge(row for row in rows if row.id == latest.id)[0].model_copy(update={"targets": latest.targets})
