"""A matrix costs what its distinct bytes cost: in downloads, in the engine, in a registry and on a small disk."""

import io
import json
import random
import shutil
import signal
import zipfile
from pathlib import Path

import pytest

from envbuild.engine import Engine
from envbuild.images.layers import Layer
from envbuild.lock.file import read_lock
from envbuild.net.http import Http
from envbuild.net.uv import Uv
from envbuild.util.cache import cache_dir
from tests.support.command import Said
from tests.support.engine import run
from tests.support.evidence import client
from tests.support.registry import derive

pytestmark = [pytest.mark.engine, pytest.mark.network]
CELL = "torch2.8.0-cu12.8-cudnn{}-py3.12".format
PUBLISHED = ["--level", "verified"]


def blobs(repo):
    registry = client(repo)
    images = [registry.manifest(tag) for tag in registry.tags() if tag.endswith("-staged")]  # the others list SBOMs
    return {it["digest"]: it["size"] for image in images for it in image.document["layers"]}


def cells_in(engine):
    return {tag.partition(":")[2] for image in engine.client.images.list("envbuild") for tag in image.tags}


@pytest.fixture
def large_nvidia_wheels(mocks, private, monkeypatch):
    """The mock index, with a cuBLAS and two cuDNNs that are large enough for layers of their own, like real ones."""
    private.files.update(mocks.files)
    for name, version in [("cublas", "12.8.4.1"), ("cudnn", "9.10.2.21"), ("cudnn", "9.13.1.26")]:
        with zipfile.ZipFile(io.BytesIO(mocks.files[f"nvidia_{name}_cu12-{version}-py3-none-any.whl"])) as wheel:
            files = {path: wheel.read(path) for path in wheel.namelist() if ".dist-info/" not in path}
        padding = f"nvidia/{name}/padding.bin"
        files[padding] = random.Random(version).randbytes(9_000_000)
        private.add(f"nvidia-{name}-cu12", version, files, stored=[padding])
    monkeypatch.setenv("UV_INDEX", private.simple)
    return private


def test_another_cudnn_costs_that_cudnn(matrix, build, engine, large_nvidia_wheels, repo, monkeypatch):
    index = large_nvidia_wheels
    engine.remove_cells()
    build("--no-smoke", "--stage", repo)
    layers = read_lock(Path("envbuild.lock")).cells[CELL("9.10.2")].layers
    assert any(len(layer) > 1 for layer in layers)  # the small wheels share one
    (name,), before, sent, plain = (it for it in index.files if "9.13.1" in it), blobs(repo), [], Layer.plain
    (cache_dir() / "files" / index.sha256(name)).unlink(missing_ok=True)
    monkeypatch.setattr(Layer, "plain", lambda layer: (sent.append(layer), plain(layer))[1])
    matrix(cudnn='["auto", "9.13"]')
    plan = build("--no-smoke", "--dry-run").json["dry_run"]
    assert plan["download_bytes"] == len(index.files[name])
    assert {it["id"]: it["build"] for it in plan["cells"]} == {CELL("9.10.2"): False, CELL("9.13.1"): True}
    build("--no-smoke", "--stage", repo, "--only", CELL("9.13.1"))
    said = Said(0, Path(".envbuild/results.json").read_text(), "")
    assert set(said.statuses.values()) == {"planned"} and all(cell["staged"] for cell in said.cells.values())
    new = [size for digest, size in blobs(repo).items() if digest not in before]
    assert len(new) == 2  # cuDNN, and the loader's cache
    assert sum(new) == pytest.approx(len(index.files[name]), abs=100_000)
    wheels = [filename for layer in sent for _, filename in layer.wheels]
    # An engine takes again whatever lies above the new layer. That is the small wheels, and no large one.
    assert [wheel for wheel in wheels if "cudnn" in wheel or "cublas" in wheel] == [name]


def test_cells_that_differ_only_in_cudnn_send_their_layers_once_and_fail_apart(
    matrix, build, engine, large_nvidia_wheels, monkeypatch
):
    index = large_nvidia_wheels
    matrix(cudnn='["auto", "9.13"]')
    engine.remove_cells()
    sent, plain = [], Layer.plain
    monkeypatch.setattr(Layer, "plain", lambda layer: (sent.extend(layer.wheels), plain(layer))[1])
    together = build("--no-smoke", "--jobs", "1").cells
    assert any(filename.startswith("torch") for _, filename in sent) and len(sent) == len(set(sent))
    for cudnn in ("9.10.2", "9.13.1"):
        listing = run(
            engine.client.images.get(together[CELL(cudnn)]["image"]).id, "ls /opt/env/lib/python/site-packages"
        )
        assert [name[18:24] for name in listing.split() if name.startswith("nvidia_cudnn")] == [cudnn]

    engine.remove_cells()
    (lost,) = (name for name in index.files if "9.13.1" in name)
    (cache_dir() / "files" / index.sha256(lost)).unlink()
    del index.files[lost]
    apart = build("--no-smoke", "--jobs", "1", code=3)
    assert apart.statuses == {CELL("9.10.2"): "planned", CELL("9.13.1"): "error"}
    assert apart.cells[CELL("9.10.2")]["image"] == together[CELL("9.10.2")]["image"]


def test_a_dry_run_changes_nothing_and_foretells_the_run(envbuild, matrix, build, engine, mocks):
    filename = mocks.add("dry", "1.0", {"dry.py": ""})
    matrix('packages = ["dry"]')
    images = set(engine.client.api.images(quiet=True))
    plan = build("--dry-run").json["dry_run"]
    assert [path.name for path in Path().iterdir()] == ["matrix.toml"]
    assert set(engine.client.api.images(quiet=True)) == images
    assert not (cache_dir() / "files" / mocks.sha256(filename)).exists()
    before = set(cache_dir().glob("files/*"))
    build()
    assert plan["download_bytes"] == sum(it.stat().st_size for it in set(cache_dir().glob("files/*")) - before)
    assert [(it["build"], it["run"]) for it in plan["cells"]] == [(True, True)]
    text = envbuild("matrix", "--build", "--device", "cpu", "--dry-run").text
    assert "Would download 0 kB, build 0 images" in text and "run the suite in 0" in text


def test_offline_works_from_the_cache_and_names_what_it_lacks(matrix, build, engine, mocks, monkeypatch):
    filename = mocks.add("stocked", "1.0", {"stocked.py": ""})
    matrix('packages = ["stocked"]')
    assert "locking needs the network" in build("--offline", code=3).err
    (cell,) = build("--no-smoke").cells.values()
    engine.remove_cells()
    for image in engine.client.images.list("envbuild-base"):
        engine.client.images.remove(image.id, force=True)
    monkeypatch.delenv("ENVBUILD_CIFAR10")
    for owner, name in ((Http, "stream"), (Uv, "resolve")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("it used the network"))
    assert build("--offline").cells[cell["id"]] | {"runs": []} == cell | {"status": "verified"}
    engine.remove_cells()
    (cache_dir() / "files" / mocks.sha256(filename)).unlink()
    assert filename in build("--offline", code=3).err
    assert filename in build("--offline", "--dry-run", code=3).json["dry_run"]["obstacle"]


@pytest.mark.heavy
def test_a_matrix_larger_than_its_budget_is_published_in_batches(
    envbuild, start, matrix, build, engine, mocks, repo, monkeypatch
):
    build("--no-smoke")  # a base that came halfway through would shrink the estimate, and leave one batch
    filename = mocks.add("bulky", "1.0", {"bulky.bin": random.Random(0).randbytes(9_000_000)})
    matrix('[[override]]\ncudnn = "9.10"\npackages = ["bulky"]', cudnn='["auto", "9.13"]')
    engine.remove_cells()
    assert "alone needs about" in build("--disk-budget", "100m", code=2).err
    alone = build("--dry-run", "--only", CELL("9.10.2")).json["dry_run"]["disk_bytes"]
    options = ["--disk-budget", alone + 10**7, "--publish", repo, *PUBLISHED]
    assert build(*options, "--dry-run").json["dry_run"]["batches"] == [[CELL("9.10.2")], [CELL("9.13.1")]]
    start("matrix", "--build", "--device", "cpu", *options).until("test ").send(signal.SIGKILL).end(-signal.SIGKILL)
    said = build(*options)  # what the killed run brought still counts as its own
    assert set(said.statuses.values()) == {"verified"}
    assert [bool(it["tags"]) for it in said.json["published"]] == [True, True]
    assert said.err.index(f"push {CELL('9.10.2')}") < said.err.index(f"load {CELL('9.13.1')}")
    assert CELL("9.10.2") not in cells_in(engine) and not (cache_dir() / "files" / mocks.sha256(filename)).exists()
    again = build(*options)
    assert again.cells == said.cells and not {"load", "test", "push"} & {it.split()[0] for it in again.err.splitlines()}
    run(
        engine.client.images.pull(repo, f"{CELL('9.10.2')}-verified").id,
        "ls /opt/env/lib/python/site-packages/bulky.bin",
    )


@pytest.mark.heavy
def test_publishing_falls_back_on_the_engine_and_never_on_a_rebuild(envbuild, matrix, build, engine, mocks, repo):
    filename = mocks.add("fleeting", "1.0", {"fleeting.py": ""})
    matrix('packages = ["fleeting"]')
    build()
    with (cache_dir() / "files" / mocks.sha256(filename)).open("ab") as file:
        file.write(b"rot")
    assert "through the engine" in envbuild("publish", repo, *PUBLISHED).err
    engine.remove_cells()
    assert "that passed is not here" in envbuild("publish", f"{repo}-2", *PUBLISHED, code=3).err


def test_prune_removes_only_what_envbuild_made(envbuild, matrix, build, engine, mocks, registry, tmp_path, monkeypatch):
    def image(note):
        mocks.add(note, "1.0", {f"{note}.py": ""})
        matrix(f'packages = ["{note}"]')
        return next(iter(build("--no-smoke").cells.values()))["image"]

    def tags():
        return {tag for it in engine.client.images.list() for tag in it.tags}

    build("--no-smoke")  # so that the base is there already, whichever test comes first
    # A copy that has forgotten the other tests' images, which are then someone else's.
    cache = shutil.copytree(cache_dir(), tmp_path / "cache", ignore=shutil.ignore_patterns("images"))
    monkeypatch.setenv("ENVBUILD_CACHE", str(cache))
    old, named, used, current = map(image, ["old", "named", "used", "current"])
    Engine().tag(named, "envbuild:known-good")
    derive(engine.client, "envbuild:lookalike", "true")
    container = engine.client.containers.create(used, ["true"])
    strangers = [cache / "notes.txt", cache / "files/notes.txt", cache / "running/mine/notes.txt"]
    for path in strangers:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = tags()
    try:
        planned = envbuild("prune", "--dry-run", "--json").json
        assert (planned["images"], set(planned["kept"])) == ([old], {named, used})
        assert tags() == before and all(Path(it).exists() for it in planned["files"])
        assert envbuild("prune", "--json").json == {**planned, "dry_run": False}
        assert before - tags() == {old} and not (cache / "files" / mocks.sha256("old-1.0-py3-none-any.whl")).exists()
        assert len(envbuild("prune", "--only", "torch", "--dry-run", "--json").json["images"]) == 1
        engine.client.images.remove(engine.client.images.get(current).id, force=True)
        assert next(iter(build("--no-smoke", "--offline").cells.values()))["image"] == current
        envbuild("prune", "--all")
    finally:
        container.remove()
    assert {
        named,
        used,
        "envbuild:known-good",
        "envbuild:lookalike",
        "plain:latest",
    } <= tags() and current not in tags()
    assert all(path.exists() for path in strangers)
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 1_000_000
    engine.client.images.remove("envbuild:known-good")


def test_prune_keeps_off_a_cache_that_is_in_use(envbuild, start):
    process = start("matrix", "--build", "--device", "cpu", "--rerun").until("test ")
    assert "another envbuild is using" in envbuild("prune", "--all", code=3).err
    process.end(0)
    assert json.loads(Path(".envbuild/results.json").read_text())["cells"][0]["status"] == "verified"
