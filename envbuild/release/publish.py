"""Publishing: the image under its immutable tag, then what is attached to it, and the moving tags last."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from envbuild.net.referrers import attach
from envbuild.net.registry import Manifest, Reference, Registry
from envbuild.release.certificate import CERTIFICATE, IN_TOTO, SBOM, RefusedError, predicate, sbom, statement
from envbuild.release.cosign import Cosign
from envbuild.release.repository import Published, Repository, RevokedError
from envbuild.release.revoke import move_tags_back
from envbuild.release.tags import immutable_tag, moving_tags, objection
from envbuild.release.upload import Uploader
from envbuild.results.cell import LEVELS, CellResult, Level, reaches
from envbuild.util.files import canonical_json


@dataclass
class PublishOutcome:
    row: CellResult
    published: Published | None = None
    refusal: RefusedError | None = None
    tags: list[str] = field(default_factory=list)  # the moving ones that point to it
    held: dict[str, str] = field(default_factory=dict)  # those that don't, with the reason

    def json(self) -> dict[str, Any]:
        """Return the cell's entry in `publish --json`."""
        published = self.published
        refusal = "; ".join(filter(None, [str(self.refusal), self.refusal.hint])) if self.refusal else None
        return {
            "id": self.row.id,
            "config_digest": self.row.config_digest,
            "reference": published.reference if published else None,
            "tags": [published.tag, *self.tags] if published else [],
            "held": self.held,
            "refused": refusal,
        }


def _failed_checks(row: CellResult) -> str:
    return ", ".join(dict.fromkeys(check.name for run in row.runs for check in run.failures))


def check_evidence(row: CellResult, level: Level) -> None:
    if row.status == "failed":
        raise RefusedError("it failed", _failed_checks(row))
    if row.status == "error":
        raise RefusedError("it has no evidence", next(run.error for run in row.runs if run.error) or "")
    if row.ignored_rules:
        raise RefusedError("it was built with --ignore-rule", ", ".join(reason.rule for reason in row.ignored_rules))
    if not reaches(row.status, level):
        on_gpu = any(run.device == "gpu" for run in row.passes("verified"))
        why = "its GPU run didn't use the official CIFAR-10" if on_gpu else "it has run on the CPU alone"
        raise RefusedError("it is only verified, not certified", why, "test it on a GPU, or pass --level verified")
    if (
        not row.lock
        or not row.config_digest
        or any(it.config_digest != row.config_digest for it in row.passes("verified"))
    ):
        raise RefusedError("its results don't say which one image was tested")


class Publisher:
    def __init__(self, repository: Repository, level: Level, cosign: Cosign | None, uploader: Uploader) -> None:
        self.repository = repository
        self.registry = repository.registry
        self.level = level
        self.cosign = cosign
        self.uploader = uploader
        self.progress = uploader.progress

    def publish(self, rows: Sequence[CellResult], barred: Mapping[str, str]) -> list[PublishOutcome]:
        """A refusal stops one cell. A fault of the machine stops it all, before any moving tag has moved.

        `barred` has what a gate held against a cell that passed its own checks.
        """
        if self.cosign:
            self.cosign.check_private_key()
        entries = list(map(PublishOutcome, rows))
        failed = {row.id: row for row in rows if row.status == "failed"}
        for entry in entries:
            try:
                if entry.row.id in barred:
                    raise RefusedError("the gate did not pass it", barred[entry.row.id])
                if entry.row.id in failed and entry.row.status != "failed":
                    raise RefusedError("another build of this cell failed", _failed_checks(failed[entry.row.id]))
                entry.published = self.put(entry.row)
            except RefusedError as refusal:
                if isinstance(refusal, RevokedError):  # a publish that raced the revocation may have been cut short
                    move_tags_back(self.repository, entry.row)
                if entry.row.id in failed or entry.row.id in barred:
                    refusal.hint = self._still_published(entry.row)
                entry.refusal = refusal
        newest_first = sorted(entries, key=lambda entry: (entry.row.order, entry.row.finished), reverse=True)
        for entry in newest_first:
            if entry.published:
                self._move_tags(entry, entry.published)
                self._undo_if_revoked(entry, entry.published)
        return entries

    def _undo_if_revoked(self, entry: PublishOutcome, published: Published) -> None:
        """Take the tags off an image that was revoked while it was being published.

        A revocation is written before its tags are read, and here the tags are written before it is read.
        So whichever of the two ends last sees the other.
        """
        try:
            self.repository.refuse_if_revoked(published.manifest)
        except RevokedError as refusal:
            move_tags_back(self.repository, entry.row)
            entry.published, entry.refusal = None, refusal
            entry.tags, entry.held = [], {}

    def _still_published(self, row: CellResult) -> str:
        try:
            tag = self.repository.examine(immutable_tag(row, self.level), self.level).tag
        except RefusedError:
            return ""
        return (
            f"this image is still published; withdraw it with `envbuild revoke {self.registry.name}:{tag} --reason ...`"
        )

    def put(self, row: CellResult) -> Published:
        """All but the moving tags."""
        check_evidence(row, self.level)
        tag, earlier = immutable_tag(row, self.level), {}
        for level in LEVELS:
            if manifest := self.registry.manifest(name := immutable_tag(row, level)):
                if manifest.config_digest != row.config_digest:
                    raise RefusedError(f"its immutable tag {name} was moved to another image")
                self.repository.refuse_if_revoked(manifest)
                earlier[name] = manifest
        if tag not in earlier and earlier:
            self.registry.put_manifest(tag, *earlier.values())
        manifest = earlier.get(tag) or next(iter(earlier.values()), None) or self._upload(row, tag)
        body = predicate(row, self.level)
        attach(self.registry, manifest, SBOM, SBOM, canonical_json(sbom(row)))
        if self.cosign:
            self.cosign.sign(f"{self.registry.name}@{manifest.digest}", body)
        certificate = canonical_json(statement(self.registry.name, manifest.digest, body))
        attach(self.registry, manifest, CERTIFICATE, IN_TOTO, certificate)
        return self.repository.examine(tag, self.level)

    def _upload(self, row: CellResult, tag: str) -> Manifest:
        assert row.config_digest
        if row.staged:
            source = Registry(self.registry.http, staged := Reference.parse(row.staged))
            manifest = source.manifest(staged.digest or staged.tag)
            if manifest and manifest.config_digest == row.config_digest:
                size = sum(layer["size"] for layer in manifest.document["layers"])
                with self.progress.step(f"copy {row.id} from {source.name}", size) as advance:
                    self.registry.copy(source, manifest, tag, advance)
                return manifest
        return self.uploader.push(row.id, row.config_digest, row.image, tag)

    def _move_tags(self, entry: PublishOutcome, published: Published) -> None:
        evidence = published.row.model_copy(update={"targets": entry.row.targets})
        for tag in moving_tags(entry.row, self.level):
            holder = None
            with contextlib.suppress(RefusedError):  # a tag with nothing valid behind it is free
                holder = self.repository.examine(tag, self.level)
            if holder and holder.manifest == published.manifest:
                entry.tags.append(tag)
            elif reason := objection(holder.row if holder else None, evidence, self.level):
                entry.held[tag] = reason
            else:
                self.registry.put_manifest(tag, published.manifest)
                entry.tags.append(tag)
