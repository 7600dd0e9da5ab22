"""The same lock gives the same image, whatever the host, and nothing of the host is in it."""

import base64
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from envbuild.images.blueprint import find_blueprint
from envbuild.util.cache import cache_dir
from tests.support.engine import NEWER, private_engine, run
from tests.support.evidence import client

pytestmark = [pytest.mark.engine, pytest.mark.network]
BUILD = ["matrix", "--build", "--json", "--no-smoke", "--locked"]


def elsewhere(start, folder, engine, repo):
    """From an empty cache, in another folder, under another umask, time zone and clock."""
    shutil.copytree(".", folder / "é project", ignore=shutil.ignore_patterns(".envbuild"))
    settings = {"ENVBUILD_CACHE": str(folder / "cache"), "TZ": "Asia/Kathmandu", "DOCKER_HOST": engine.url}
    clock = ["faketime", "-m", "--exclude-monotonic", "-f", "+26h"]
    options = {"cwd": folder / "é project", "env": {**os.environ, **settings}, "umask": 0o077}
    (cell,) = start(*BUILD, "--jobs", "1", "--stage", repo, under=clock, **options).end(0).cells.values()
    return cell["image"], cell["staged"]


@pytest.mark.parametrize(
    "other", ["plain", *(pytest.param(it, marks=pytest.mark.heavy) for it in ("with apt", "the other store"))]
)
def test_the_config_and_every_layer_are_the_same_elsewhere(envbuild, matrix, start, repo, tmp_path_factory, other):
    """The manifest's digest covers the config's and each compressed layer's."""
    if other == "the other store" and not NEWER:
        pytest.skip("ENVBUILD_TEST_CONTAINERD is not set")
    if other != "plain":
        Path("matrix.toml").write_text(Path("matrix.toml").read_text().replace("compilers = false", ""))
    envbuild("lock")
    (cell,) = envbuild(*BUILD, "--stage", repo).cells.values()
    far = tmp_path_factory.mktemp("far")
    if other == "the other store":  # each store has its own way of writing down what apt did
        for path in cache_dir().glob("blueprints/base-*"):
            kept = [it for layer in find_blueprint(path.stem).layers for it in (layer.path, layer.record)]
            for file in filter(Path.exists, (path, *kept)):
                (folder := far / "cache" / file.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder)
    with private_engine(newer=None if other == "the other store" else NEWER) as second:
        assert elsewhere(start, far, second, repo) == (cell["image"], cell["staged"])


@pytest.mark.heavy
def test_updating_the_base_takes_its_packages_afresh_and_moves_nothing_else(envbuild, matrix, build, engine):
    def image():
        (cell,) = build("--no-smoke").cells.values()
        return cell["image"], engine.client.images.get(cell["image"]).attrs["RootFS"]["Layers"]

    (_, old), before = image(), json.loads(Path("envbuild.lock").read_text())
    assert "afresh" in envbuild("lock", "--update", "base").text
    after = json.loads(Path("envbuild.lock").read_text())
    assert after == {**before, "refreshed": after["refreshed"]}
    (stamp,) = after["refreshed"].values()
    with pytest.MonkeyPatch.context() as patch:  # stands for Debian having shipped an update since
        patch.setattr("envbuild.images.bootstrap.rootfs", patched_rootfs(stamp))
        name, new = image()
    assert run(name, "cat /update") == "fixed"
    assert new[0] != old[0] and new[2:-1] == old[2:-1]  # the last holds the loader's cache
    envbuild("lock", "--update")
    assert json.loads(Path("envbuild.lock").read_text())["refreshed"] == after["refreshed"]


def patched_rootfs(expected):
    from envbuild.images.bootstrap import rootfs

    def patched(suite, log, stamp, platform):
        assert stamp == expected
        with tarfile.open(shutil.copy(rootfs(suite, log), "newer.tar"), "a") as tar:
            (member := tarfile.TarInfo("./update")).size = 5
            tar.addfile(member, io.BytesIO(b"fixed"))
        return Path("newer.tar")

    return patched


def test_no_login_address_or_path_of_the_host_is_kept_or_shown(envbuild, matrix, build, mocks, repo, monkeypatch):
    secret = "s3cret-" + "of-the-index"
    filename = mocks.add("private", "1.0", {"private.py": "x = 1"})
    matrix('packages = ["private"]')
    monkeypatch.setenv("UV_INDEX", mocks.simple.replace("//", f"//me:{secret}@"))
    monkeypatch.setattr(mocks, "login", f"me:{secret}")
    said = [envbuild("lock")]
    mocks.faults[filename] = [500] * 20
    said.append(build(code=3))
    mocks.faults.clear()
    said += [
        build("--publish", repo, "--level", "verified"),
        envbuild("render"),
        envbuild("export", "--format", "dockerfile"),
    ]
    (cell,) = said[2].cells.values()
    said.append(envbuild("verify", f"{repo}:{cell['id']}-verified", "--level", "verified", "--json"))
    registry = client(repo)
    manifests = [registry.manifest(tag) for tag in registry.tags()]
    manifests += [registry.manifest(it["digest"]) for each in manifests for it in each.document.get("manifests", ())]
    blobs = [it for each in manifests for it in (each.document.get("config"), *each.document.get("layers", ())) if it]
    notes = [registry.blob(it["digest"]) for it in blobs if "tar" not in it["mediaType"]]
    assert any(b"pkg:pypi/private@1.0" in note for note in notes)
    files = [path for folder in (Path(), mocks.cache) for path in folder.rglob("*") if path.is_file()]
    texts = [*notes, *(it.text.encode() for it in said), *(it.read_bytes() for it in files if it.stat().st_size < 5e6)]
    encoded = base64.b64encode(f"me:{secret}".encode())
    assert not any(secret.encode() in text or encoded in text for text in texts)
    search = f"grep -rlF -e {secret} -e {mocks.address} -e {mocks.cache} /opt /etc /root /home /usr/local /var || true"
    assert run(cell["image"], search, user="0") == ""
    assert "cpython-312.pyc" in run(cell["image"], "ls /opt/env/lib/python/site-packages/__pycache__")
