"""Files of each format that was ever written must open. Never change them: add a folder for a new format."""

import shutil

from envbuild.net.registry import MANIFEST, Manifest
from envbuild.release.certificate import read_certificate
from envbuild.results.file import read_results
from envbuild.util.files import canonical_json
from tests.support.paths import FORMAT_1


def test_a_matrix_and_its_lock_are_still_current(envbuild):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    assert len(envbuild("lock", "--locked", "--json").json["cells"]) == 4


def test_results_and_a_certificate_keep_their_evidence():
    rejected, verified = read_results(FORMAT_1 / "results.json").cells
    assert (rejected.status, verified.status, len(verified.runs[0].checks)) == ("rejected", "verified", 15)
    image = Manifest(canonical_json({"config": {"digest": verified.config_digest}}), MANIFEST)
    certified = read_certificate((FORMAT_1 / "certificate.json").read_bytes(), image)
    assert (certified.runs[0].checks, certified.lock) == (verified.runs[0].checks, verified.lock)


def test_a_recipe_keeps_its_lock_and_its_results(envbuild):
    shutil.copytree(FORMAT_1 / "recipe", ".", dirs_exist_ok=True)
    assert len(envbuild("lock", "--locked", "--json").json["cells"]) == 3
    cells = envbuild("report", "results.json", "--json").cells.values()
    statuses = {cell["axes"]["julia"]: cell["status"] for cell in cells}
    assert statuses == {"0.6.1": "rejected", "1.6": "planned", "1.10": "verified", "1.12": "failed"}


def test_shards_still_make_a_whole(envbuild):
    files = sorted((FORMAT_1 / "shards").iterdir())
    assert sorted(envbuild("report", *files, "--json").statuses.values()) == ["failed", "rejected", *["verified"] * 3]
    assert "shard 1/3 is missing" in envbuild("report", *files[1:], code=1).text
