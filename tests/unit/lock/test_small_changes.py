"""Changing one pin asks the index about that package alone, and still gives the lock that asking about all would."""

import pytest

from tests.support.locking import locked, matrix


def pages_asked_for(envbuild, index, packages):
    matrix(image=f"packages = {packages}")
    index.requests.clear()
    envbuild("lock")
    pages = {path.strip("/").rpartition("/")[2] for path, _ in index.requests if path.startswith("/simple/")}
    return pages - {"pip"}  # Its page shows whether an index gives hashes.


@pytest.fixture
def locked_once(envbuild, packages, index, monkeypatch, tmp_path):
    monkeypatch.delenv("UV_NO_CACHE")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    index.add("moving", "1.0", requires=["steady"])
    index.add("steady", "1.0")
    assert {"torch", "steady", "pillow"} <= pages_asked_for(envbuild, index, ["moving==1.0", "pillow==11.*"])
    index.add("steady", "2.0")


@pytest.mark.usefixtures("locked_once")
def test_another_pin_asks_for_one_page(envbuild, index):
    index.add("moving", "2.0", requires=["steady"])
    assert pages_asked_for(envbuild, index, ["moving==2.0", "pillow==11.*"]) == {"moving"}
    assert (locked()["moving"], locked()["steady"]) == ("2.0", "1.0")


@pytest.mark.usefixtures("locked_once")
def test_a_pin_that_moves_another_package_finds_releases_that_are_newer_than_the_cache(envbuild, index):
    index.add("moving", "2.0", requires=["steady>1"])
    assert "steady" in pages_asked_for(envbuild, index, ["moving==2.0", "pillow==11.*"])
    assert (locked()["moving"], locked()["steady"]) == ("2.0", "2.0")


@pytest.mark.usefixtures("locked_once")
def test_a_cache_that_has_gone_is_no_obstacle(envbuild, index, monkeypatch, tmp_path):
    index.add("moving", "2.0", requires=["steady"])
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "empty"))
    assert "torch" in pages_asked_for(envbuild, index, ["moving==2.0", "pillow==11.*"])
    assert (locked()["moving"], locked()["steady"]) == ("2.0", "1.0")
