import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.paths import ROOT
from tests.support.tools import call


@pytest.mark.network
def test_the_workflows_pass_actionlint_with_the_actions_own_inputs(tmp_path, monkeypatch, tools):
    monkeypatch.chdir(tmp_path)
    call("git", "init")
    shutil.copytree(ROOT / "examples/ci", ".github/workflows", ignore=shutil.ignore_patterns("gitlab*"))
    Path("envbuild").mkdir()
    shutil.copy(ROOT / "action.yml", "envbuild")
    call("actionlint")
    Path("envbuild/action.yml").write_text((ROOT / "action.yml").read_text().replace("  arguments:", "  other:"))
    with pytest.raises(AssertionError, match='input "arguments" is not defined'):
        call("actionlint")


def test_every_example_insists_on_a_gpu():
    assert yaml.safe_load((ROOT / "action.yml").read_text())["inputs"]["device"]["default"] == "gpu"
    assert not any("device:" in path.read_text() for path in ROOT.glob("examples/ci/github*"))
    jobs = yaml.safe_load((ROOT / "examples/ci/gitlab-ci.yml").read_text())
    assert [shlex.split(jobs[name]["script"][0])[-2:] for name in ("gate", "publish")] == 2 * [["--device", "gpu"]]
