"""Works out a cell's package layers from its lock, and makes those that consist of conda packages."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from envbuild.catalog.platform import AMD64, ARM64
from envbuild.images import INCLUDE, PREFIX, SITE_PACKAGES, TOOLCHAIN
from envbuild.images.layers import LAYOUT, Layer, keep
from envbuild.images.scripts import script_fingerprint
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.lock.file import TOOLCHAIN_LAYER, Lock, LockedFile
from envbuild.util import liveness
from envbuild.util.files import fingerprint
from envbuild.util.tar import Entry, folder_entries

_UNPACKED_RATIO = 4  # A download is taken to grow this many times, if the lock doesn't give its unpacked size.
_MOST_BYTECODE = 20_000_000  # A layer's bytecode is taken to be as large as its files, up to this many bytes.
# conda-meta would name this host's paths. The other two are marks that the conda installer leaves.
_LEFT_OUT = ("conda-meta/", "CACHEDIR.TAG", ".guard")


class _Move(NamedTuple):
    """A folder with Python's version in its path, whose files go to one without. A symlink takes its place."""

    old_folder: str  # a regular expression
    new_folder: str
    link_target: str


_MOVES = (
    _Move(rf"{PREFIX}/lib/python3\.\d+/site-packages", SITE_PACKAGES, link_target="../python/site-packages"),
    _Move(rf"{PREFIX}/include/python3\.\d+m?", INCLUDE, link_target="python"),
)


def layer_key(files: Sequence[LockedFile], toolchain: bool = False) -> str:
    """Return the key of the layer of these files. The toolchain's has another key, as it goes to another folder."""
    hashes = sorted(file.sha256 for file in files)
    if toolchain:
        return fingerprint(LAYOUT, hashes, TOOLCHAIN)
    return fingerprint(LAYOUT, hashes)


def layer_of(files: Sequence[LockedFile], is_toolchain: bool = False) -> Layer:
    """Return the layer of some wheels or conda packages. They need not be downloaded yet."""
    return Layer(
        key=layer_key(files, toolchain=is_toolchain),
        estimate=sum(file.unpacked or _UNPACKED_RATIO * file.size for file in files),
        wheels=tuple((file.sha256, file.filename) for file in files if file.is_wheel),
        sources=tuple(file.sha256 for file in files),
    )


def with_bytecode(layer: Layer, python: LockedFile) -> Layer:
    """Return a layer that has its wheels' bytecode too, as this Python compiles it."""
    if not layer.wheels:
        return layer
    script = script_fingerprint("wheel_bytecode.py")
    keys = tuple(fingerprint(LAYOUT, sha256, python.sha256, script) for sha256, _filename in layer.wheels)
    estimate = layer.estimate + min(layer.estimate, _MOST_BYTECODE)
    return replace(layer, key=fingerprint(layer.key, sorted(keys)), estimate=estimate, bytecode=keys)


def package_layers(lock: Lock, cell_id: str) -> dict[Layer, list[LockedFile]]:
    """Return a cell's package layers from the bottom up, each with its files."""
    locked_cell = lock.cells[cell_id]
    layers = {}
    for names in locked_cell.layers:
        files = [lock.files[filename] for filename in locked_cell.filenames(names)]
        layers[layer_of(files, is_toolchain=names == [TOOLCHAIN_LAYER])] = files
    return layers


def keep_conda(layer: Layer, files: Sequence[LockedFile]) -> None:
    """Install downloaded conda packages into a scratch folder, and store that in the cache as the layer."""
    from envbuild.lock.conda import conda_package
    from envbuild.net.conda_install import install

    is_toolchain = layer.key != layer_key(files, toolchain=False)
    prefix = TOOLCHAIN if is_toolchain else PREFIX
    with tempfile.TemporaryDirectory(dir=liveness.scratch()) as scratch:
        folder = Path(scratch, "env")
        downloads = {conda_package(file): DownloadCache.path(file.sha256) for file in files}
        platform = ARM64 if any(file.subdir == ARM64.conda_subdir for file in files) else AMD64
        install(downloads, folder, prefix, platform)
        entries = folder_entries(folder, prefix.removeprefix("/"))
        keep(layer.key, _in_image_layout(entries, prefix))


def _in_image_layout(entries: Iterable[Entry], prefix: str) -> Iterator[Entry]:
    """Yield a conda prefix's files, less its bookkeeping, with site-packages and the headers moved behind symlinks."""
    left_out = tuple(f"{prefix}/{name}" for name in _LEFT_OUT)
    for entry in entries:
        path = f"/{entry.path}"
        if path.startswith(left_out):
            continue
        for move in _MOVES:
            if match := re.match(f"({move.old_folder})/(.*)", path):
                old_folder, relative_path = match.groups()
                yield Entry(old_folder.removeprefix("/"), link=move.link_target)  # `keep` drops the repeats.
                entry = replace(entry, path=f"{move.new_folder.removeprefix('/')}/{relative_path}")
        yield entry
