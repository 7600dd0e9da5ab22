"""The keys, types and steady values of each --json document that takes an engine or a registry."""

import json
import shutil
from pathlib import Path

import pytest

from envbuild.net.referrers import read_attached, referrers
from envbuild.release.certificate import CERTIFICATE
from tests.support.evidence import client
from tests.support.golden import assert_golden, shape_of
from tests.support.paths import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.network]
MINIMAL = ROOT / "examples/minimal"
CHECK = """
[[smoke.check]]
name = "old"
command = ["python", "-c", "import numpy; numpy.NaN"]
"""


def test_documents(envbuild, repo):
    def golden(name, *arguments, only=None):
        said = envbuild(*arguments, "--json", code=None)
        document = said.json if only is None else {**dict.fromkeys(said.json), **only(said.json)}
        assert_golden(f"documents/{name}.json", {"exit code": said.code, "shape": shape_of(document)})
        return said

    shutil.copytree(MINIMAL, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".envbuild", "*.lock"))
    Path("matrix.toml").write_text(Path("matrix.toml").read_text().replace('"plain"', '"plain 1.26"') + CHECK)
    on_cpu, verified = ("--device", "cpu"), ("--level", "verified")
    golden("dry-run", "matrix", "--build", "--dry-run", *on_cpu)
    (cell,) = golden("build", "matrix", "--build", "--first", "--publish", repo, *on_cpu, *verified).cells.values()
    assert_golden("documents/results-file.json", shape_of(json.loads(Path(".envbuild/results.json").read_text())))
    golden("shard", "matrix", "--build", "--shard", "1/1", "--stage", f"{repo}-staging", "--no-smoke")
    golden("smoke", "smoke", cell["image"], "-f", "matrix.toml", *on_cpu)
    golden("gate", "gate", "--framework", "plain==2.2.6", *on_cpu, *verified)
    golden("bisect", "bisect", "plain", "--good", "1.26.4", *on_cpu)
    golden("publish", "publish", repo, *verified)
    tag = f"{cell['id']}-verified"
    registry = client(repo)
    attached = referrers(registry, registry.manifest(tag).digest)
    certificate = next(read_attached(registry, row) for row in attached if row["artifactType"] == CERTIFICATE)
    assert_golden("documents/certificate.json", shape_of(json.loads(certificate)))
    golden("verify", "verify", f"{repo}:{tag}", *verified)
    golden("pull", "pull", repo, "--dry-run", *verified)
    golden("pull-list", "pull", repo, "--list", *verified)
    golden("revoke", "revoke", f"{repo}:{tag}", "--reason", "a test")
    # What these two find depends on the host, and on the tests that ran before.
    golden("prune", "prune", "--dry-run", only=lambda document: {"dry_run": document["dry_run"]})
    report = envbuild("doctor", "--json", code=None).json
    assert_golden("documents/doctor.json", {key: sorted(report[key][0]) for key in report.keys() - {"format"}})
