"""Layers against uv, which shares no code with the installer that envbuild uses, and against GNU tar and gzip."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import uv
from hypothesis import example, given, settings
from hypothesis import strategies as st

from envbuild.images.layers import Layer, keep
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.util.tar import Entry
from tests.support.wheels import wheel

names = st.text("abcXYZ019_-. ,é日本🙂", min_size=1, max_size=12).map(lambda text: f"n{text}n") | st.just("long" * 40)
folders = st.lists(names.map("d".__add__) | st.just("bin"), max_size=3)
paths = st.builds(lambda parts, name: "/".join(["shared", *parts, name]), folders, names)
contents = st.binary(max_size=600) | st.sampled_from([511, 512, 65_535, 65_536, 1_200_000]).map(
    lambda size: hashlib.shake_128().digest(size)
)
files = st.dictionaries(paths, contents, max_size=6)


def tree(folder):
    """Installers differ in the notes that they leave about themselves, and in whether scripts name a Python."""
    found = {}
    for path in folder.rglob("*"):
        own = path.parent.name.endswith(".dist-info") and path.name not in ("METADATA", "WHEEL")
        if path.is_file() and not own and path.name != ".lock":
            name = str(path.relative_to(folder)).replace("python{}.{}/".format(*sys.version_info), "python/")
            found[name] = path.read_bytes(), os.access(path, os.X_OK)
    return found


@settings(max_examples=40)
@given(first=files, second=files, stored=st.booleans(), zip64=st.booleans(), together=st.booleans())
@example({"shared/empty": b"", f"shared/{'é' * 90}/x": b"1"}, {"shared/empty": b""}, True, True, False)
def test_layers_hold_what_uv_installs(first, second, stored, zip64, together):
    second = {**second, **dict(list(first.items())[:2]), **{path: first[path] for path in second if path in first}}
    first = {**first, "one-1.data/data/share/é.txt": b"data", "one-1.data/scripts/tool": b"#!/bin/sh\n"}
    with tempfile.TemporaryDirectory() as scratch:
        folder, wheels = Path(scratch), []
        for name, content in (("one", first), ("two", second)):
            filename, data = wheel(name, "1", content, stored=list(content)[::2] if stored else (), zip64=zip64)
            wheels.append((hashlib.sha256(data).hexdigest(), filename))
            DownloadCache.path(wheels[-1][0]).parent.mkdir(parents=True, exist_ok=True)
            for path in (DownloadCache.path(wheels[-1][0]), folder / filename):
                path.write_bytes(data)
        options = ["--quiet", "--no-config", "--no-cache", "--no-index", "--python", sys.executable, "--prefix", "uv"]
        subprocess.run([uv.find_uv_bin(), "pip", "install", *options, *dict(wheels).values()], cwd=folder, check=True)
        for group in [wheels] if together else [[each] for each in wheels]:
            layer = Layer("-".join(dict(group)), wheels=tuple(group))
            packed = check_both_forms(layer)
            subprocess.run(["tar", "-xz"], input=packed, cwd=folder, check=True)
        assert tree(folder / "opt/env") == tree(folder / "uv")


@settings(max_examples=20)
@given(files)
def test_a_kept_layer_has_both_forms_too(content):
    check_both_forms(keep("key", [Entry.of_bytes(path, data) for path, data in content.items()]))


def check_both_forms(layer):
    size, blocks = layer.plain()
    plain, packed, noted = b"".join(blocks), b"".join(layer.gzipped()), layer.digests
    assert subprocess.run(["gzip", "-d"], input=packed, capture_output=True, check=True).stdout == plain
    assert (noted.digest, noted.size, size) == (f"sha256:{hashlib.sha256(plain).hexdigest()}", len(plain), len(plain))
    assert (noted.gzip_digest, noted.gzip_size) == (f"sha256:{hashlib.sha256(packed).hexdigest()}", len(packed))
    return packed
