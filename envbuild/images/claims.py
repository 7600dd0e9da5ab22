"""Notes in the cache which image each project uses for each cell, so that `prune` takes none from another project."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from pathlib import Path

from envbuild.util.cache import cache_dir
from envbuild.util.files import fingerprint, read_record, write_record


def claims_folder() -> Path:
    return cache_dir() / "projects"


@dataclass(frozen=True)
class Claims:
    """The images that one project uses."""

    matrix: Path  # the project's matrix file
    names: frozenset[str]  # each name under which it has ever tagged an image
    images: frozenset[str]  # config digests


def read_claims() -> list[Claims]:
    """Return the claims of every project that has built with this cache."""
    all_claims = []
    for path in sorted(claims_folder().glob("*.json")):
        if record := read_record(path):
            images = frozenset(record["images"].values())
            all_claims.append(Claims(matrix=Path(record["matrix"]), names=frozenset(record["names"]), images=images))
    return all_claims


class Claimant:
    """Records one project's images as they are built or found. It may be called from several threads."""

    def __init__(self, matrix: Path, name: str) -> None:
        self.name = name
        self._matrix = str(matrix.resolve())
        self._path = claims_folder() / f"{fingerprint(self._matrix)}.json"
        self._write_lock = threading.Lock()

    def claim(self, cell_id: str, config_digest: str) -> None:
        """Note that the project now uses this image for a cell, in place of any earlier one."""
        with self._write_lock:
            old = read_record(self._path) or {"names": [], "images": {}}
            names = sorted({*old["names"], self.name})
            new = {"matrix": self._matrix, "names": names, "images": {**old["images"], cell_id: config_digest}}
            if new != old:
                write_record(self._path, new)
