"""A cell's package layers, as its lock lays them out."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from envbuild.catalog.platform import AMD64
from envbuild.images import INCLUDE, PREFIX, SITE_PACKAGES, TOOLCHAIN
from envbuild.images.layers import LAYOUT, Layer, keep
from envbuild.lock.downloads.cache import Store
from envbuild.lock.file import TOOLCHAIN_LAYER, Lock, LockedFile
from envbuild.util import liveness
from envbuild.util.files import fingerprint
from envbuild.util.tar import Entry, folder_entries


def layer_key(files: Sequence[LockedFile], toolchain: bool = False) -> str:
    return fingerprint(LAYOUT, sorted(file.sha256 for file in files), *[TOOLCHAIN] * toolchain)


def package_layers(lock: Lock, cell_id: str) -> dict[Layer, list[LockedFile]]:
    """In the lock's order, each with its files. None is opened."""
    cell = lock.cells[cell_id]
    layers = {}
    for names in cell.layers:
        files = [lock.files[name] for name in cell.filenames(names)]
        wheels = tuple((file.sha256, file.filename) for file in files if file.is_wheel)
        estimate = sum(file.unpacked or 4 * file.size for file in files)
        layers[
            Layer(layer_key(files, names == [TOOLCHAIN_LAYER]), estimate, wheels, tuple(file.sha256 for file in files))
        ] = files
    return layers


def keep_conda(layer: Layer, files: Sequence[LockedFile]) -> None:
    from envbuild.lock.conda import conda_package
    from envbuild.net import conda

    prefix = PREFIX if layer.key == layer_key(files) else TOOLCHAIN
    with tempfile.TemporaryDirectory(dir=liveness.scratch()) as scratch:
        folder = Path(scratch, "env")
        conda.install({conda_package(file): Store.path(file.sha256) for file in files}, folder, prefix, AMD64)
        keep(layer.key, _versionless(folder_entries(folder, prefix[1:]), prefix))


def _versionless(entries: Iterable[Entry], prefix: str) -> Iterator[Entry]:
    """Move site-packages and the headers behind symlinks. conda-meta would name this host's paths, so it goes."""
    moves = {rf"{PREFIX}/lib/python3\.\d+/site-packages": SITE_PACKAGES, rf"{PREFIX}/include/python3\.\d+m?": INCLUDE}
    for entry in entries:
        path = f"/{entry.path}"
        if path.startswith((f"{prefix}/conda-meta/", f"{prefix}/CACHEDIR.TAG", f"{prefix}/.guard")):
            continue
        for pattern, target in moves.items():
            if found := re.match(f"({pattern})/(.*)", path):
                yield Entry(found[1][1:], link="../python/site-packages" if target == SITE_PACKAGES else "python")
                entry = replace(entry, path=f"{target[1:]}/{found[2]}")
        yield entry
