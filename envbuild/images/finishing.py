"""The steps that need the image's own programs, and so a container: checking glibc, bytecode and the last touches."""

from __future__ import annotations

import functools
import io
import json
import re
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from envbuild.catalog.nvidia import component_of
from envbuild.engine import STOPPED, Engine, Launch
from envbuild.errors import BuildError, MachineError
from envbuild.images import PYTHON, render
from envbuild.images.layers import LAYOUT, Layer, keep
from envbuild.images.loader import Built
from envbuild.images.packages import layer_key
from envbuild.lock.file import Lock, LockedFile
from envbuild.net.simple import wheel_glibc
from envbuild.solver.model import Cell
from envbuild.util import liveness
from envbuild.util.files import fingerprint, fingerprint_folder, shipped
from envbuild.util.locks import KeyedLock
from envbuild.util.tar import Entry, archive, file_mode, folder_entries, with_folders
from envbuild.util.versions import dotted, ver

_WORK = "/envbuild-build"


@functools.cache
def scripts_version() -> str:
    return fingerprint_folder(shipped("dockerfiles") / "scripts")


class Finisher:
    def __init__(self, engine: Engine, lock: Lock) -> None:
        self.engine, self.lock = engine, lock
        self._turns = KeyedLock()
        self._glibc: dict[str, str] = {}

    def check_glibc(self, name: str, base: Built, wheels: Sequence[LockedFile]) -> None:
        with self._turns[base.id]:
            if base.id not in self._glibc:
                command = ["/bin/sh", "-c", "getconf GNU_LIBC_VERSION || ldd --version"]
                code, said = self.engine.output(Launch(base.id, command))
                if code in STOPPED:
                    raise MachineError("a container was stopped from outside", hint="run again")
                self._glibc[base.id] = said
        if not (found := re.search(r"(?:glibc|GNU libc\)|GLIBC.*\)) (\d+\.\d+)", self._glibc[base.id])):
            raise BuildError(f"{name} has no glibc", "CUDA's libraries need it", "use a Debian, Ubuntu or Rocky base")
        needed, filename = max((wheel_glibc(it.filename) or (), it.filename) for it in wheels) if wheels else ((), "")
        if ver(found[1]) < needed:
            why = f"{filename} needs {dotted(needed)}"
            raise BuildError(f"{name} has glibc {found[1]}", why, f'set glibc = "{found[1]}" under [image]')

    def layers(self, cell: Cell, stack: Built, log: IO[bytes]) -> list[Layer]:
        settings = render.finish_settings(cell, self.lock)
        with_code = [file for file in self.lock.files_of(cell.id) if not component_of(file.name)]
        layers = {
            "bytecode": Layer(fingerprint(layer_key(with_code), render.script("bytecode.py"))),
            "finish": Layer(fingerprint(LAYOUT, stack.layers, scripts_version(), settings)),
        }
        for name, layer in layers.items():
            with self._turns[layer]:
                if not layer.is_kept():
                    self._run_script(name, layer.key, settings, stack, log)
        return list(layers.values())

    def _run_script(self, name: str, key: str, settings: Mapping[str, object], stack: Built, log: IO[bytes]) -> None:
        files = [
            *folder_entries(shipped("dockerfiles") / "scripts", _WORK[1:], follow_links=True),
            Entry.of_bytes(f"{_WORK[1:]}/finish.json", json.dumps(settings).encode()),
        ]
        command = [PYTHON, "-BS", f"{_WORK}/{name}.py", f"{_WORK}/out"]
        environment = {
            "PYTHONHASHSEED": "0",
            "PYTHONHOME": "",
            "PYTHONPATH": "",
            "PYTHONOPTIMIZE": "",
            "LC_ALL": "C.UTF-8",
        }
        said = io.BytesIO()
        with self.engine.container(Launch(stack.id, command, environment=environment)) as container:
            container.put(archive(with_folders(files)))
            container.start()
            ending = container.follow(3600, said.write, said)
            log.write(said.getvalue())
            if ending.code:
                container.require_room()
                why = "\n".join(said.getvalue().decode(errors="replace").splitlines()[-3:])
                kind = MachineError if ending.code in STOPPED or b"No space left" in said.getvalue() else BuildError
                raise kind(f"{name}.py exited with {ending.code} in the image", why)
            with tempfile.TemporaryFile(dir=liveness.scratch()) as raw:
                container.get(f"{_WORK}/out", raw)
                raw.seek(0)
                with tarfile.open(fileobj=raw) as tar:
                    keep(key, _entries_in(tar))


def _entries_in(tar: tarfile.TarFile) -> Iterator[Entry]:
    def read(member: tarfile.TarInfo) -> list[bytes]:
        return [stream.read()] if (stream := tar.extractfile(member)) else []

    for member in tar:
        path = member.name.partition("/")[2]
        if member.issym():
            yield Entry(path, link=member.linkname)
        elif member.isreg():
            yield Entry(path, member.size, functools.partial(read, member), file_mode(member.mode))
