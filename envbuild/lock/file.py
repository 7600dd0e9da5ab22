"""The lock's format. It names each file's index but holds no address, so it works through any mirror."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StringConstraints, model_validator

from envbuild.util.documents import read_document
from envbuild.util.files import write_text
from envbuild.util.versions import Ver, ver

FORMAT = 1
PYTHON_LAYER, TOOLCHAIN_LAYER = "python", "toolchain"
# These end up in paths and Dockerfiles, and a lock can come from anyone's pull request.
Word = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+!-]*$")]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Digest = Annotated[str, StringConstraints(pattern=r"^sha256:[0-9a-f]{64}$")]


class LockedFile(BaseModel, frozen=True):
    filename: Word = Field(exclude=True)
    name: Word
    version: Word
    index: Word
    size: int
    sha256: Sha256
    unpacked: int | None = None
    subdir: Word | None = None

    @property
    def is_wheel(self) -> bool:
        return self.filename.endswith(".whl")


class LockedBase(BaseModel, frozen=True):
    digest: Digest
    local: bool = False  # the id of an image that only this machine's engine has


class LockedReason(BaseModel, frozen=True):
    rule: str
    axis: str
    message: str
    source: str


class LockedCell(BaseModel, frozen=True):
    inputs: str  # a fingerprint of what was asked for; the cell is stale once that differs
    glibc: Annotated[str, StringConstraints(pattern=r"^[0-9]+\.[0-9]+$")]  # what it was resolved for
    python: list[Word] = []
    conda: list[str] = []  # what was asked of conda beyond Python
    toolchain: list[Word] = []  # conda packages in a prefix of their own
    layers: list[list[Word]] = []  # bottom layer first; ["python"] and ["toolchain"] stand for those lists
    forced: dict[Word, Word] = {}  # releases put in place of the framework's own pins
    origins: dict[str, str] = {}  # the index that the user had chosen for each of these packages
    rejected: list[LockedReason] = []

    def filenames(self, layer: list[str]) -> list[str]:
        return {PYTHON_LAYER: self.python, TOOLCHAIN_LAYER: self.toolchain}.get(layer[0], layer) if layer else []


class Lock(BaseModel):
    format: Literal[1] = 1
    choices: dict[str, dict[str, Word | None]] = {}
    bases: dict[str, LockedBase] = {}
    refreshed: dict[str, Word] = {}  # when each base was last told to take what apt has now
    cells: dict[str, LockedCell] = {}
    files: dict[str, LockedFile] = {}

    @model_validator(mode="after")
    def _is_whole(self) -> Lock:
        for name, cell in self.cells.items():
            if missing := [file for file in _filenames(cell) if file not in self.files]:
                raise ValueError(f"{name} needs {missing[0]}, which is not among its files")
        return self

    def files_of(self, cell_id: str) -> list[LockedFile]:
        return [self.files[filename] for filename in _filenames(self.cells[cell_id])]

    def wheels_of(self, cell_id: str) -> list[LockedFile]:
        return sorted((file for file in self.files_of(cell_id) if file.is_wheel), key=lambda file: file.name)


def python_of(files: Sequence[LockedFile]) -> Ver:
    return next((ver(file.version) for file in files if file.name == "python" and not file.is_wheel), ())


def _filenames(cell: LockedCell) -> list[str]:
    return list(dict.fromkeys([*cell.python, *(name for layer in cell.layers for name in cell.filenames(layer))]))


def read_lock(path: Path) -> Lock:
    """Read a lock. One that doesn't exist yet is empty."""
    if not path.exists():
        return Lock()
    hint = "restore it from version control, or delete it to lock afresh"
    return read_document(path, parse_lock, kind="a lock", newest_format=FORMAT, hint=hint)


def parse_lock(document: Mapping[str, Any]) -> Lock:
    """Check a lock's JSON document, in which each file is listed under its name."""
    files = {filename: {**row, "filename": filename} for filename, row in document.get("files", {}).items()}
    return Lock.model_validate({**document, "files": files})


def write_lock(path: Path, lock: Lock) -> None:
    """JSON, laid out for diffs: a line for each file, and for each layer of a cell."""
    used = {filename for cell in lock.cells.values() for filename in _filenames(cell)}
    document = lock.model_dump(exclude_defaults=True)

    def block(rows: list[str], depth: int, brackets: str = "{}") -> str:
        inside = ",\n".join("  " * (depth + 1) + row for row in rows)
        return f"{brackets[0]}\n{inside}\n{'  ' * depth}{brackets[1]}" if rows else brackets

    def cell(fields: dict[str, object]) -> str:
        rows = [
            f'"{key}": ' + (block(list(map(json.dumps, it)), 3, "[]") if isinstance(it, list) else json.dumps(it))
            for key, it in fields.items()
        ]
        return block(rows, 2)

    sections = [f'"format": {FORMAT}']
    for section in ("choices", "bases", "refreshed", "cells", "files"):
        rows = [row for row in sorted(document.get(section, {}).items()) if section != "files" or row[0] in used]
        if section == "refreshed" and not rows:
            continue
        show = cell if section == "cells" else json.dumps
        sections.append(f'"{section}": ' + block([f"{json.dumps(key)}: {show(value)}" for key, value in rows], 1))
    write_text(path, block(sections, 0) + "\n")
