"""The commands of those who supply images: publish and revoke."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from envbuild.cli import options as shared
from envbuild.cli.options import LevelChoice, text
from envbuild.cli.output import emit, plural, say
from envbuild.errors import NEGATIVE, EnvbuildError, InputError, first_few

if TYPE_CHECKING:
    from envbuild.release.publish import Entry


def publish(
    repository: shared.Repo,
    more: shared.MoreResults = None,
    results: shared.Results = None,
    only: shared.Only = None,
    level: shared.LevelOption = LevelChoice.certified,
    key: shared.SigningKey = None,
    partial: shared.Partial = False,
    json: shared.Json = False,
) -> None:
    """Push the very images that passed, each with a certificate and an SBOM, and move their tags."""
    from envbuild.gate.document import read_gate
    from envbuild.progress import Progress
    from envbuild.records import merge, require_matches, selects
    from envbuild.release.cosign import Cosign
    from envbuild.release.publish import Publisher
    from envbuild.release.repository import Repository
    from envbuild.shards import gaps_in

    target, rows = Repository(repository), [row for row in shared.read_results(results, more) if row.runs]
    if not partial and (gaps := gaps_in(shared.results_files(results, more))):
        raise EnvbuildError("these results are not whole", first_few(gaps, 8), "add the rest, or pass --partial")
    require_matches(only or (), rows)
    rows = [row for row in rows if selects(only or (), row.id, row.framework)]
    gates = list(filter(None, map(read_gate, shared.results_files(results, more))))
    if not all(gate.finished for gate in gates):
        raise EnvbuildError("the latest gate did not finish", "its file holds an earlier gate's cells", "run it again")
    findings = [finding for gate in gates for tried in gate.candidates for finding in tried.findings]
    barred = {it.cell: f"{it.verdict}: {it.detail}" for it in findings if it.verdict in ("regression", "waived")}
    # A run that had no image belongs with its cell's others, so that a failed build is not passed over.
    images = {row.id: row.config_digest for row in rows if row.config_digest}
    rows = merge(rows, lambda row: (row.id, row.config_digest or images.get(row.id)))
    if not rows:
        raise EnvbuildError("there is nothing to publish", "no such cell has been run", "envbuild matrix --build")
    with Progress() as progress:
        entries = Publisher(target, level.value, Cosign(key) if key else None, progress).publish(rows, barred)
    if json:
        emit({"repository": target.name, "level": level.value, "cells": list(map(entry_json, entries))})
    else:
        show_published(entries, level.value, bool(key))
    raise typer.Exit(NEGATIVE if any(entry.refusal for entry in entries) else 0)


def show_published(entries: Sequence[Entry], level: str, signed: bool) -> None:
    for entry in entries:
        _show_entry(entry)
    refused = sum(entry.refusal is not None for entry in entries)
    how = "signed" if signed else "unsigned"
    say(f"{plural(len(entries) - refused, 'image')} published as {level}, {how}; {refused} refused.")


def entry_json(entry: Entry) -> dict[str, Any]:
    published = entry.published
    return {
        "id": entry.row.id,
        "config_digest": entry.row.config_digest,
        "reference": published and published.reference,
        "tags": [published.tag, *entry.tags] if published else [],
        "held": entry.held,
        "refused": entry.refusal and "; ".join(filter(None, [str(entry.refusal), entry.refusal.hint])),
    }


def _show_entry(entry: Entry) -> None:
    if entry.published is None:
        assert entry.refusal
        say(f"{entry.row.id}: {entry.refusal}", "refused ", "red")
        if entry.refusal.hint:
            say(entry.refusal.hint, "  try: ")
    else:
        say(f"{entry.published.repository}:{entry.published.tag}", "published ", "green")
        if entry.tags:
            say(", ".join(entry.tags), "  also: ")
        for reason in dict.fromkeys(entry.held.values()):
            say(f"{', '.join(tag for tag, why in entry.held.items() if why == reason)}: {reason}", "  held: ")
    print()


def revoke(
    reference: shared.Ref,
    reason: Annotated[str, text("--reason", "TEXT", "What `pull` and `verify` will say.")],
    json: shared.Json = False,
) -> None:
    """Withdraw an image's certificate for good, and move its tags back."""
    from envbuild.release import revoke as job
    from envbuild.release.repository import Repository

    if not reason.strip():
        raise InputError("--reason is empty")
    image = shared.read_image(reference)
    row, moved, is_repeat = job.revoke(Repository(image.name), image.digest or image.tag, reason.strip())
    if json:
        emit({"id": row.id, "config_digest": row.config_digest, "moved": moved, "repeated": is_repeat})
        return
    if is_repeat:
        say(f"This command has already revoked {row.id} ({row.config_digest}), and revokes nothing more.")
        say("To revoke the image that the tag went back to, name that image's own tag.")
    else:
        say(f"Revoked {row.id} ({row.config_digest}).")
    for tag, heir in moved.items():
        say(f"{tag} is now {heir or 'an empty image, as no other qualifies'}", "  ")
