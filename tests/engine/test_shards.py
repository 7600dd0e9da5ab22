import json
import shutil
from pathlib import Path

import pytest

pytestmark = [pytest.mark.engine, pytest.mark.network, pytest.mark.heavy]
VERIFIED = ["--level", "verified", "--device", "cpu", "--json"]


def timeless(document):
    """Without what differs between any two runs: times, memory and the logs' folders."""
    if isinstance(document, list):
        return list(map(timeless, document))
    if isinstance(document, dict):
        varies = ("seconds", "step_seconds", "peak_memory_mb", "finished", "log")
        return {key: timeless(value) for key, value in document.items() if key not in varies}
    return document


def test_three_shards_merged_equal_the_unsharded_run(envbuild, matrix, build, engine, repo, tmp_path, monkeypatch):
    matrix('[[include]]\nframework = "torch==2.8.0"\npython = "3.11"', cudnn='["9.1", "9.12", "9.13", "auto"]')
    files = []
    for number in (1, 2, 3):  # each on a machine of its own, with no lock
        (folder := tmp_path / f"runner{number}").mkdir()
        shutil.copy(tmp_path / "matrix.toml", folder)
        monkeypatch.chdir(folder)
        assert build("--shard", f"{number}/3", "--stage", f"{repo}-staging", code=None).code in (0, 1)
        files.append(folder / f".envbuild/results-{number}-of-3.json")
        engine.remove_cells()
    monkeypatch.chdir(tmp_path)
    build("--stage", f"{repo}-staging", code=1)
    whole, merged = (envbuild("report", *names, "--json").cells for names in ([], files))
    assert timeless(merged) == timeless(whole)
    assert sorted(cell["status"] for cell in whole.values()) == ["failed", "rejected", *["verified"] * 3]
    assert "shard 2/3 is missing" in envbuild("publish", repo, *files[::2], "--level", "verified", code=1).err
    assert "3 images published" in envbuild("publish", repo, *files, "--level", "verified", code=1).text


def test_a_gate_in_shards_is_judged_whole_with_no_engine(envbuild, matrix, build, monkeypatch):
    matrix('[[include]]\nframework = "torch==2.8.0"\npython = "3.11"')
    build()
    gate, files = ("gate", "--cudnn", "9.13", *VERIFIED), [f".envbuild/gate/gate-{it}-of-3.json" for it in (1, 2, 3)]
    for number in (1, 2, 3):
        envbuild(*gate, "--shard", f"{number}/3")
    whole = envbuild(*gate).json
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent")
    merged = envbuild(*gate, "--results", *files).json
    assert merged["candidates"] == whole["candidates"] and merged["summary"] == "2 pass."
    assert "shard 3/3 is missing" in envbuild(*gate, "--results", *files[:2], code=1).out
    assert "not a shard of this gate" in envbuild("gate", "--cudnn", "9.12", *VERIFIED, "--results", *files, code=1).out
    assert json.loads(Path(".envbuild/gate/gate.json").read_text())["verdict"] == "red"
