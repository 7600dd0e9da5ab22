"""Unpacks the sources and runs the build steps of steps.json, then writes what those changed as a layer."""

from __future__ import annotations

import json
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).parent
WORK = HERE / "work"
SCRATCH = ("/tmp", "/var/tmp", "/root/.cache", "/root/.nv")


def require_inside(name: str, folder: Path) -> None:
    if os.path.commonpath([os.path.realpath(folder / name), folder]) != str(folder):
        sys.exit(f"error: a source has the path {name!r}, which leads outside its folder")


def extract(file: Path, folder: Path) -> bool:
    if tarfile.is_tarfile(file):
        with tarfile.open(file) as tar:
            tar.extraction_filter = lambda member, path: member
            for member in tar:
                for name in (member.name, *([member.linkname] if member.islnk() else [])):
                    require_inside(name, folder)
                member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
                member.mode = member.mode & 0o755 | 0o444
                tar.extract(member, folder)
    elif zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                require_inside(entry.filename, folder)
                path = archive.extract(entry, folder)
                if entry.external_attr >> 16 & 0o111:
                    os.chmod(path, 0o755)
    else:
        return False
    return True


def unpack(file: Path, target: Path) -> None:
    """An archive's one top folder is left out. A file that is no archive takes the source's name."""
    folder = Path(tempfile.mkdtemp(dir=HERE))
    folder.chmod(0o755)
    if not extract(file, folder):
        folder = file
    elif len(os.listdir(folder)) == 1 and not next(folder.iterdir()).is_symlink() and next(folder.iterdir()).is_dir():
        folder = next(folder.iterdir())
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_dir() and not os.listdir(target):
        target.rmdir()
    if os.path.lexists(target):
        sys.exit(f"error: the source {target.relative_to(WORK)} would replace a file or folder of that name")
    shutil.move(str(folder), str(target))


def main() -> None:
    plan, changes = json.loads((HERE / "steps.json").read_text()), runpy.run_path(str(HERE / "changes.py"))
    os.umask(0o022)
    WORK.mkdir(exist_ok=True)
    for number, name in enumerate(plan["sources"]):
        unpack(HERE / "sources" / str(number), WORK / name)
    before = changes["listing"](SCRATCH)
    for number, script in plan["steps"]:
        print(f"envbuild: step {number}", flush=True)
        code = subprocess.run(["/bin/sh", "-ec", script], cwd=WORK, stderr=subprocess.STDOUT).returncode
        if code:
            print(f"envbuild: step {number} exited with code {code}", flush=True)
            sys.exit(1)
    changes["write_layer"](before, changes["listing"](SCRATCH), str(HERE / "layer.tar"))


if __name__ == "__main__":
    main()
