"""The documents that are attached to a published image: its certificates, its SBOM and any revocation."""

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
REVOKED = "org.envbuild.revoked"  # annotates the empty image that takes a tag with no other image to go to
PREDICATE_TYPE = "urn:envbuild:certificate"


class RefusedError(EnvbuildError):
    """An image may not be published or trusted: its evidence falls short, or it is not what its name says."""


def predicate(result: CellResult, level: Level) -> dict[str, Any]:
    """Return the body of a certificate. It has only the runs that passed, and no paths of their logs."""
    runs = tuple(run.model_copy(update={"log": None}) for run in result.passes("verified"))
    left_out = {"image", "staged", "reasons", "outdated_runs", "support"}
    cell = result.model_copy(update={"runs": runs}).model_dump(mode="json", exclude=left_out)
    return {
        "format": FORMAT,
        "envbuild": __version__,
        "level": level,
        "config_digest": result.config_digest,
        "cell": cell,
    }


def statement(repository: str, digest: str, body: dict[str, Any], kind: str = PREDICATE_TYPE) -> dict[str, Any]:
    """Wrap a body in an in-toto statement about the image that has this manifest digest."""
    subject = [{"name": repository, "digest": {"sha256": digest.removeprefix("sha256:")}}]
    return {"_type": "https://in-toto.io/Statement/v1", "subject": subject, "predicateType": kind, "predicate": body}


def read_certificate(content: bytes, image: Manifest) -> CellResult:
    """Return the result that a certificate holds, with its status derived again from its checks.

    Raise RefusedError unless the certificate is about this very image and holds a pass.
    """
    try:
        document = json.loads(content)
        body = document["predicate"]
        if document["predicateType"] != PREDICATE_TYPE or body["format"] != FORMAT:
            raise RefusedError("its certificate has a format that this envbuild doesn't know", hint="upgrade envbuild")
        subjects = {f"sha256:{subject['digest']['sha256']}" for subject in document["subject"]}
        result = CellResult.model_validate(body["cell"])
    except (ValidationError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise RefusedError("its certificate is damaged or gone", str(error).partition("\n")[0]) from None
    if image.digest not in subjects or {run.config_digest for run in result.runs} != {image.config_digest}:
        raise RefusedError(
            "its certificate belongs to another image", f"it is about {result.id} at {result.config_digest}"
        )
    if not reaches(result.status, "verified") or result.ignored_rules:
        raise RefusedError("its certificate holds no pass")
    return result


def sbom(result: CellResult) -> dict[str, Any]:
    """Return an image's CycloneDX SBOM. It lists what the lock holds, which leaves out the base's own packages."""
    assert result.lock
    image = {"type": "container", "name": result.id, "version": result.config_digest, "bom-ref": "image"}
    tool = {"type": "application", "name": "envbuild", "version": __version__}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": image, "tools": {"components": [tool]}},
        "components": [
            {"type": "container", "name": result.lock.base},
            *map(_package_component, result.lock.files),
            *map(_source_component, result.lock.sources),
        ],
        "compositions": [{"aggregate": "incomplete", "assemblies": ["image"]}],
    }


def _source_component(source: StoredSource) -> dict[str, Any]:
    """Return the SBOM's entry for a source, which is known by its commit or else by its hash."""
    if source.commit:
        return {"type": "library", "name": source.name, "version": source.commit}
    return {"type": "library", "name": source.name, "hashes": [{"alg": "SHA-256", "content": source.sha256}]}


def _package_component(file: StoredFile) -> dict[str, Any]:
    """Return the SBOM's entry for a wheel or a conda package."""
    release = f"{file.name}@{quote(file.version)}"
    if file.index == CONDA:
        package_url = f"pkg:conda/{release}?channel={CONDA}&file_name={quote(file.filename)}"
    else:
        package_url = f"pkg:pypi/{release}?file_name={quote(file.filename)}"
    return {
        "type": "library",
        "name": file.name,
        "version": file.version,
        "purl": package_url,
        "hashes": [{"alg": "SHA-256", "content": file.sha256}],
    }
