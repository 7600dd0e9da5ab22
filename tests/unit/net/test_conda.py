"""Solving against a channel in a folder."""

import json

import pytest

from envbuild.net import conda

PACKAGES = {"model": ["images >=4.3,<4.4", "images-extra"], "images": ["window"], "images-extra": [], "window": []}


@pytest.fixture
def solve(tmp_path, monkeypatch):
    def record(name, depends):
        about = {"name": name, "version": "4.5", "build": "0", "build_number": 0, "subdir": "linux-64"}
        return {**about, "depends": depends, "size": 1, "sha256": "0" * 64}

    listed = {f"{name}-4.5-0.tar.bz2": record(name, depends) for name, depends in PACKAGES.items()}
    for subdir, packages in (("linux-64", listed), ("noarch", {})):
        (tmp_path / subdir).mkdir()
        (tmp_path / subdir / "repodata.json").write_text(json.dumps({"packages": packages}))
    monkeypatch.setattr(conda, "channel_url", tmp_path.as_uri)
    return lambda *specs, omit=(): sorted(
        it.name for it in conda.solve(conda.CondaQuestion(specs, (2, 36), omitted=omit))
    )


def test_an_omitted_dependency_goes_whatever_version_is_asked_of_it(solve):
    with pytest.raises(conda.UnsolvableError, match=r"images >=4\.3"):
        solve("model")
    assert solve("model", omit=["images"]) == ["images-extra", "model"]


def test_one_that_is_asked_for_by_name_stays(solve):
    assert solve("model", "images", omit=["images"]) == ["images", "images-extra", "model", "window"]
