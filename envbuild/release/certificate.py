"""What is attached to a published image: its certificates, its SBOM and, at worst, its revocation."""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import quote

from pydantic import ValidationError

from envbuild import __version__
from envbuild.catalog.model import CONDA
from envbuild.errors import EnvbuildError
from envbuild.net.registry import Manifest
from envbuild.results.cell import CellResult, Level, StoredFile, StoredSource, reaches

FORMAT = 1
IN_TOTO = "application/vnd.in-toto+json"
CERTIFICATE = "application/vnd.envbuild.certificate+json"
REVOCATION = "application/vnd.envbuild.revocation+json"
SBOM = "application/vnd.cyclonedx+json"
REVOKED = "org.envbuild.revoked"  # an annotation on the empty image that takes a tag with no heir
PREDICATE_TYPE = "urn:envbuild:certificate"


class RefusedError(EnvbuildError):
    """An image is not what its name says, or can't be shown to be."""


def predicate(row: CellResult, level: Level) -> dict[str, Any]:
    """Only the runs that passed, and nothing of the machines' folders."""
    runs = tuple(run.model_copy(update={"log": None}) for run in row.passes("verified"))
    left_out = {"image", "staged", "reasons", "outdated_runs", "support"}
    cell = row.model_copy(update={"runs": runs}).model_dump(mode="json", exclude=left_out)
    return {"format": FORMAT, "envbuild": __version__, "level": level, "config_digest": row.config_digest, "cell": cell}


def statement(repository: str, digest: str, body: dict[str, Any], kind: str = PREDICATE_TYPE) -> dict[str, Any]:
    subject = [{"name": repository, "digest": {"sha256": digest.removeprefix("sha256:")}}]
    return {"_type": "https://in-toto.io/Statement/v1", "subject": subject, "predicateType": kind, "predicate": body}


def read_certificate(content: bytes, image: Manifest) -> CellResult:
    """The certificate's cell, if it is about this very image. Its status is derived again from its checks."""
    try:
        document = json.loads(content)
        body = document["predicate"]
        if document["predicateType"] != PREDICATE_TYPE or body["format"] != FORMAT:
            raise RefusedError("its certificate has a format that this envbuild doesn't know", hint="upgrade envbuild")
        subjects = {f"sha256:{subject['digest']['sha256']}" for subject in document["subject"]}
        row = CellResult.model_validate(body["cell"])
    except (ValidationError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise RefusedError("its certificate is damaged or gone", str(error).partition("\n")[0]) from None
    if image.digest not in subjects or {run.config_digest for run in row.runs} != {image.config_digest}:
        raise RefusedError("its certificate belongs to another image", f"it is about {row.id} at {row.config_digest}")
    if not reaches(row.status, "verified") or row.ignored_rules:
        raise RefusedError("its certificate holds no pass")
    return row


def sbom(row: CellResult) -> dict[str, Any]:
    """CycloneDX. It lists what the lock holds, which leaves out the base's own packages."""
    assert row.lock
    image = {"type": "container", "name": row.id, "version": row.config_digest, "bom-ref": "image"}
    tool = {"type": "application", "name": "envbuild", "version": __version__}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": image, "tools": {"components": [tool]}},
        "components": [
            {"type": "container", "name": row.lock.base},
            *map(_component, row.lock.files),
            *map(_source, row.lock.sources),
        ],
        "compositions": [{"aggregate": "incomplete", "assemblies": ["image"]}],
    }


def _source(source: StoredSource) -> dict[str, Any]:
    hashes = {"hashes": [{"alg": "SHA-256", "content": source.sha256}]}
    return {"type": "library", "name": source.name, **({"version": source.commit} if source.commit else hashes)}


def _component(file: StoredFile) -> dict[str, Any]:
    kind, channel = ("conda", f"channel={CONDA}&") if file.index == CONDA else ("pypi", "")
    return {
        "type": "library",
        "name": file.name,
        "version": file.version,
        "purl": f"pkg:{kind}/{file.name}@{quote(file.version)}?{channel}file_name={quote(file.filename)}",
        "hashes": [{"alg": "SHA-256", "content": file.sha256}],
    }
