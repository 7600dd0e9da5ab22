"""Wheels as layers, and the order of those."""

import bz2
import csv
import io
import json
import os
import posixpath
import tarfile
from hashlib import sha256

import pytest

from envbuild.catalog.platform import AMD64
from envbuild.errors import BuildError
from envbuild.images import SITE_PACKAGES
from envbuild.images.layers import keep
from envbuild.images.wheel import wheel_entries
from envbuild.lock.file import LockedFile
from envbuild.net import conda_install
from envbuild.util.tar import Entry, archive, archive_size, with_folders
from tests.support.wheels import record_hash, wheel

SITE = SITE_PACKAGES[1:]
FILES = {
    "demo/__init__.py": "x = 1\n" * 1_000_000,
    "demo/bin/tool": "",
    "demo-1.0.data/scripts/script": "#!python\nprint()\n",
    "demo-1.0.data/data/share/demo.txt": "data",
    "demo-1.0.data/headers/demo.h": "header",
}


@pytest.fixture
def layer(tmp_path):
    def make(files=FILES, change=bytes):
        filename, content = wheel("demo", "1.0", files, entry_points="[console_scripts]\ndemo = demo:main\n")
        (tmp_path / "file").write_bytes(change(content))
        entries = with_folders(wheel_entries(tmp_path / "file", filename), writable="/opt/env")
        made = b"".join(archive(entries))
        assert len(made) == archive_size(entries)
        return made

    return make


def test_a_wheel_is_installed_whole_with_a_true_record(layer):
    with tarfile.open(fileobj=io.BytesIO(layer())) as tar:
        files = {it.name: tar.extractfile(it).read() for it in tar if it.isfile()}
        runnable = {it.name for it in tar if it.isfile() and it.mode & 1}
    assert runnable == {"opt/env/bin/demo", "opt/env/bin/script", f"{SITE}/demo/bin/tool"}
    assert all(files[f"opt/env/bin/{name}"].startswith(b"#!/opt/env/bin/python\n") for name in ("demo", "script"))
    assert (files["opt/env/share/demo.txt"], files["opt/env/include/python/demo/demo.h"]) == (b"data", b"header")
    record = f"{SITE}/demo-1.0.dist-info/RECORD"
    listed = {posixpath.normpath(f"{SITE}/{row[0]}"): row[1] for row in csv.reader(files[record].decode().splitlines())}
    assert listed == {**{path: f"sha256={record_hash(content)}" for path, content in files.items()}, record: ""}


def test_plain_files_are_placed_just_as_installer_would_place_them(layer, monkeypatch):
    files = {**FILES, "demo/__pycache__/x.pyc": "", 'demo/é, "odd".txt': "x", "demo.database/a": "", "top.py": ""}
    without_installer = layer(files)
    monkeypatch.setattr("envbuild.images.wheel._is_plain", lambda member: False)
    assert layer(files) == without_installer


@pytest.mark.parametrize(("offset", "value"), [(8, 1), (10, 99), (42, 7)], ids=["encrypted", "method", "place"])
def test_a_file_that_cannot_be_read_is_refused(layer, offset, value):
    def change(data):
        at = data.rindex(b"demo/__init__.py") - 46 + offset  # in its entry of the wheel's directory
        return data[:at] + bytes([data[at] ^ value]) + data[at + 1 :]

    with pytest.raises(BuildError, match="not a valid wheel"):
        layer(change=change)


def test_a_layer_depends_on_the_files_and_not_on_their_order(layer):
    assert layer() == layer(dict(reversed(FILES.items())))


@pytest.mark.parametrize(
    "path",
    ["../../../../etc/passwd", "/etc/passwd", "demo/../../x", "demo/.wh.other", "demo-1.0.data/data/../../x"],
)
def test_a_path_that_leaves_its_folder_is_refused(layer, path):
    with pytest.raises(BuildError, match="not a valid wheel"):
        layer({path: "x"})


@pytest.mark.parametrize("change", [lambda data: data[:-40], lambda data: data[:900] + bytes(64) + data[964:]])
def test_a_damaged_wheel_is_refused(layer, change):
    with pytest.raises(BuildError, match="not a valid wheel"):
        layer(change=change)


def declaring(size, name=b"demo/__init__.py"):
    """Changes the size that a wheel's directory gives for a file."""

    def change(data):
        at = data.rindex(name, 0, data.rindex(b"PK\x05\x06")) - 46 + 24
        return data[:at] + size.to_bytes(4, "little") + data[at + 4 :]

    return change


def test_a_wheel_that_unpacks_past_the_limit_is_refused(layer):
    def change(data):
        for number in range(5):
            data = declaring(4_000_000_000, f"demo/{number}.bin".encode())(data)
        return data

    with pytest.raises(BuildError, match=r"unpacks to 20\.0 GB, and the limit is 16\.0 GB"):
        layer({f"demo/{number}.bin": "x" for number in range(5)}, change)


@pytest.mark.parametrize("name", [b"demo-1.0.dist-info/METADATA", b"demo-1.0.data/scripts/script"])
def test_a_file_that_is_read_whole_has_a_lower_limit(layer, name):
    with pytest.raises(BuildError, match="over the limit of 64 MB"):
        layer(change=declaring(65_000_000, name))


def test_a_file_that_inflates_past_its_declared_size_is_refused(layer):
    with pytest.raises(BuildError, match="doesn't match its size"):
        layer(change=declaring(10))


@pytest.mark.parametrize(
    ("name", "size", "words"), [("lib/big", 2000, "more than the limit"), ("../../../escaped", 1, "can't install")]
)
def test_a_conda_package_is_held_to_the_same(tmp_path, monkeypatch, name, size, words):
    monkeypatch.setattr(conda_install, "MOST_UNPACKED", 1000)
    listed = {"_path": name, "path_type": "hardlink", "size_in_bytes": size, "sha256": sha256(bytes(size)).hexdigest()}
    members = {
        "info/index.json": json.dumps(
            {"name": "a", "version": "1", "build": "0", "build_number": 0, "subdir": "noarch"}
        ),
        "info/paths.json": json.dumps({"paths_version": 1, "paths": [listed]}),
        name: "\0" * size,
    }
    content = bz2.compress(b"".join(archive(Entry.of_bytes(path, text.encode()) for path, text in members.items())))
    (folder := tmp_path / "a/b/c").mkdir(parents=True)
    (tmp_path / "file").write_bytes(content)
    row = {"name": "a", "version": "1", "index": "c", "size": len(content), "sha256": sha256(content).hexdigest()}
    with pytest.raises(BuildError, match=words):
        conda_install.install(
            {LockedFile(filename="a-1-0.tar.bz2", **row): tmp_path / "file"}, folder / "env", "/opt/env", AMD64
        )
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("harm", ["written to", "cut short", "deleted"])
def test_a_kept_layer_is_untouched_until_its_file_is_harmed(harm):
    kept = keep("touched", [Entry.of_bytes("file", b"content")])
    assert kept.is_untouched()
    recorded_at = kept.record.stat().st_mtime
    if harm == "deleted":
        kept.path.unlink()
    elif harm == "cut short":
        kept.path.write_bytes(kept.path.read_bytes()[:-1])
        os.utime(kept.path, (recorded_at - 1, recorded_at - 1))
    else:
        kept.path.write_bytes(kept.path.read_bytes()[::-1])
        os.utime(kept.path, (recorded_at + 1, recorded_at + 1))
    assert not kept.is_untouched()
