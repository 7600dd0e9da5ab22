"""Finds damaged and missing libraries without loading them, which covers those that are opened only on first use."""

from __future__ import annotations

import base64
import csv
import glob
import hashlib
import os
import re
import sys
from typing import Iterable, Iterator

from smoke import elf, loader

# The starts of the names of the wheels that hold CUDA's libraries, beside a framework's own.
_CUDA_WHEELS = ("nvidia_", "cutensor", "tensorrt")
# The wheels that hold part of a framework under another name.
_COMPANIONS = {"torch": ("triton", "pytorch_triton"), "jax": ("jaxlib",)}
_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")


def require_whole_wheels(framework: str) -> None:
    """Raise OSError if a library of NVIDIA's wheels or the framework's is gone or cut short."""
    for path, recorded_hash in _recorded_libraries(framework):
        if not os.path.isfile(path):
            raise OSError(f"{path}: cannot open shared object file: its package lists it, but it is gone")
        try:
            _require_whole(path)
        except OSError:
            if _record_hash(path) != recorded_hash:  # a few wheels ship a linker script under such a name
                raise


def require_whole_neighbours(paths: Iterable[str]) -> None:
    """Raise OSError if a CUDA library beside one of these is cut short. That covers toolkits from conda or apt."""
    for folder in sorted({os.path.dirname(os.path.realpath(path)) for path in paths}):
        for name in sorted(os.listdir(folder)):
            if loader.CUDA_FAMILY.fullmatch(name):
                _require_whole(os.path.join(folder, name))


def _require_whole(path: str) -> None:
    """Raise OSError unless a file is an ELF library that has not been cut short."""
    with elf.Library(path):
        pass


def _recorded_libraries(framework: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the hash of each shared library that NVIDIA's wheels and the framework's have installed."""
    cuda_wheels = "|".join(_CUDA_WHEELS)
    framework_wheels = "|".join(map(re.escape, (framework, *_COMPANIONS.get(framework, ()))))
    wheel_name = re.compile(rf"{cuda_wheels}|(?:{framework_wheels})(?:-|_gpu-|_cuda)", re.IGNORECASE)
    for folder in dict.fromkeys(map(os.path.realpath, sys.path)):
        for record in sorted(glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD"))):
            if wheel_name.match(os.path.basename(os.path.dirname(record))):
                yield from _libraries_in_record(record, folder)


def _libraries_in_record(record: str, folder: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the hash of each shared library in the RECORD file of a wheel installed in a folder."""
    with open(record, newline="", encoding="utf-8", errors="replace") as file:
        for row in csv.reader(file):
            if len(row) < 2:
                continue
            relative_path, recorded_hash, *_ = row
            if _SHARED_LIBRARY.search(relative_path):
                yield os.path.join(folder, relative_path), recorded_hash


def _record_hash(path: str) -> str:
    """Return a file's hash in the form that a wheel's RECORD has."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    return "sha256=" + base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
