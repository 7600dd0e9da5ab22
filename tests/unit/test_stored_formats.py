"""Files of each format that was ever written must open. Never change them: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest

from envbuild.net.registry import MANIFEST, Manifest
from envbuild.pipeline.recorder import ResultsRecorder
from envbuild.release.certificate import read_certificate
from envbuild.results.file import read_results
from envbuild.util.files import canonical_json
from tests.support.locking import selection_of
from tests.support.paths import FORMAT_1

RESULTS = Path("results.json")


@pytest.fixture(params=[FORMAT_1, FORMAT_1 / "recipe"], ids=["framework", "recipe"])
def tested(request, envbuild):
    """Copy a project of format 1 into the working folder, and return its cells that have runs."""
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    cells = [cell for cell in read_results(RESULTS).cells if cell.runs]
    assert cells
    return cells


def rewritten():
    """Write the results file anew, as a build does, and return what it then holds."""
    ResultsRecorder(selection_of(), RESULTS).write()
    return read_results(RESULTS)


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


def test_runs_of_an_earlier_suite_are_kept_whole_and_no_longer_count(tested):
    cells = {cell.id: cell for cell in rewritten().cells}
    for old in tested:
        assert (cells[old.id].status, cells[old.id].runs) == ("planned", ())
        assert cells[old.id].outdated_runs == tuple(run.model_copy(update={"outdated": "suite"}) for run in old.runs)


def test_runs_that_were_held_to_the_present_standard_still_count(tested):
    selection = selection_of()
    recorder = ResultsRecorder(selection, RESULTS)
    standards = {cell.id: recorder.standard(cell) for cell in selection.allowed}
    document = json.loads(RESULTS.read_text())
    for cell in document["cells"]:  # the copy's, since the standard moves with every release of the suite
        for run in cell["runs"]:
            run["standard"] = standards[cell["id"]]
    RESULTS.write_text(json.dumps(document))

    cells = {cell.id: cell for cell in rewritten().cells}
    for old in tested:
        new = cells[old.id]
        assert new.runs == tuple(run.model_copy(update={"standard": standards[old.id]}) for run in old.runs)
        assert (new.status, new.image, new.lock, new.outdated_runs) == (old.status, old.image, old.lock, ())


def test_runs_of_cells_that_have_left_the_matrix_are_kept(tested):
    matrix = Path("matrix.toml")
    matrix.write_text(matrix.read_text().replace('"3.12"', '"3.13"').replace('"3.11"', '"3.10"'))
    assert list(rewritten().former_cells) == tested


def test_shards_still_make_a_whole(envbuild):
    files = sorted((FORMAT_1 / "shards").iterdir())
    assert sorted(envbuild("report", *files, "--json").statuses.values()) == ["failed", "rejected", *["verified"] * 3]
    assert "shard 1/3 is missing" in envbuild("report", *files[1:], code=1).text
