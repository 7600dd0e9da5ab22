"""A cell's wheels as a pylock.toml (PEP 751). That format needs addresses, which come from the user's indexes."""

from __future__ import annotations

from collections.abc import Callable

import tomli_w

from envbuild.errors import InputError
from envbuild.lock.file import Lock, LockedFile
from envbuild.solver.model import Cell
from envbuild.util.versions import dotted


def pylock(cell: Cell, lock: Lock, address: Callable[[LockedFile], str]) -> str:
    if asked := lock.cells[cell.id].conda:
        why = f"it takes {', '.join(asked)} from conda-forge, and that format holds only Python's packages"
        raise InputError(f"{cell.id} can't be a pylock.toml", why, "choose other cells with --only")

    def package(file: LockedFile) -> dict[str, object]:
        url = address(file)
        wheel = {"name": file.filename, "url": url, "size": file.size, "hashes": {"sha256": file.sha256}}
        return {"name": file.name, "version": file.version, "wheels": [wheel]}

    document = {
        "lock-version": "1.0",
        "environments": [f"sys_platform == 'linux' and platform_machine == '{cell.chosen.image.platform.machine}'"],
        "requires-python": f"=={dotted(cell.chosen.python[:2])}.*",
        "created-by": "envbuild",
        "packages": list(map(package, lock.wheels_of(cell.id))),
    }
    return f"# The wheels of {cell.id}, without the rest of its image.\n{tomli_w.dumps(document)}"
