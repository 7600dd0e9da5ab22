"""Tells which files a build step changed, and writes those as a layer.

`changes.py list FILE` notes how the file system is. `changes.py since FILE LAYER` writes what has changed since.
"""

from __future__ import annotations

import json
import os
import stat
import sys
import tarfile
from typing import Collection, Iterator

OWN = ("/envbuild-build", "/proc", "/sys", "/dev", "/.dockerenv", "/etc/mtab", "/var/cache/ldconfig/aux-cache")


def mounts() -> set[str]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as lines:
        return {line.split()[4].replace("\\040", " ") for line in lines} - {"/"}


def walk(folder: str, skipped: Collection[str]) -> Iterator[tuple[str, list[int]]]:
    for entry in os.scandir(folder):
        if entry.path not in skipped:
            it = entry.stat(follow_symlinks=False)
            is_folder = stat.S_ISDIR(it.st_mode)
            content = [] if is_folder else [it.st_size, it.st_mtime_ns]
            target = list(os.fsencode(os.readlink(entry.path))) if entry.is_symlink() else []
            yield entry.path, [it.st_mode, it.st_uid, it.st_gid, *content, *target]
            if is_folder:
                yield from walk(entry.path, skipped)


def listing(left_out: Collection[str] = ()) -> dict[str, list[int]]:
    return dict(walk("/", {*OWN, *mounts(), *left_out}))


def write_layer(before: dict[str, list[int]], after: dict[str, list[int]], layer: str) -> None:
    def is_folder(path: str) -> bool:
        return path == "/" or (path in after and stat.S_ISDIR(after[path][0]))

    gone = {path for path in before if path not in after and is_folder(os.path.dirname(path))}
    gone = {path for path in gone if not os.path.lexists(path)}
    paths = gone | {path for path, it in after.items() if before.get(path) != it and not stat.S_ISSOCK(it[0])}
    for path in list(paths):
        while path != "/":
            paths.add(path)
            path = os.path.dirname(path)
    with tarfile.open(layer, "w", format=tarfile.PAX_FORMAT) as tar:
        for path in sorted(paths, key=lambda path: path.split("/")):
            folder, name = os.path.split(path)
            if name.startswith(".wh."):
                sys.exit(f"error: {path} can't be in an image, where that name means a deleted file")
            if path in gone:
                tar.addfile(tarfile.TarInfo(os.path.join(folder, f".wh.{name}")[1:]))
            else:
                tar.add(path, path[1:], recursive=False, filter=nameless)


def nameless(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uname = member.gname = ""
    return member


def main(task: str, path: str, layer: str = "") -> None:
    if task == "list":
        with open(path, "w") as out:
            json.dump(listing(), out)
    else:
        with open(path) as noted:
            write_layer(json.load(noted), listing(), layer)


if __name__ == "__main__":
    main(*sys.argv[1:])
