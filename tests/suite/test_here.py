"""`envbuild smoke --here`, on a Python that has the mock framework."""

import sys

import pytest

from tests.support import mock_torch


@pytest.fixture
def here(envbuild, suite, tmp_path, monkeypatch):
    mock_torch.suite(tmp_path / "copy/smoke", f"Path({str(suite.site)!r})")
    for module in ("suite.plan", "runners.discover"):
        monkeypatch.setattr(f"envbuild.{module}.shipped", lambda name: tmp_path / "copy/smoke")
    (suite.site / "torch").mkdir()
    (suite.site / "torch/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(suite.site))
    return lambda *options, code=0: envbuild("smoke", "--here", "--python", sys.executable, *options, code=code)


def test_it_verifies_and_says_why_no_more(here):
    text = here().text
    assert "verified:" in text and "Not certified: no GPU was used" in text


def test_a_broken_installation_fails_with_its_cause(here, suite):
    (suite.site / "nvidia/cudnn/lib/libcudnn_cnn.so.9").write_bytes(b"")
    said = here("--json", code=1)
    assert list(said.failures) == ["libraries"] and said.run["diagnosis"][0]["cause"] == "cudnn-missing"


def test_a_gpu_is_insisted_on_when_asked_for(here):
    assert "has no NVIDIA GPU" in here("--device", "gpu", code=3).err
