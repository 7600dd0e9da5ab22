"""Finds the Python and the frameworks of an image or an environment that envbuild knows nothing about."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from envbuild.catalog import frameworks
from envbuild.engine import Engine, ImageInfo, Launch
from envbuild.errors import InputError
from envbuild.suite.plan import ROOT
from envbuild.util.files import shipped
from envbuild.util.tar import archive, folder_entries, with_folders

# PATH comes first, since it is the Python that the image's users get.
_SEARCH = f"""
for python in "$@" python python3 /opt/*/bin/python /opt/*/envs/*/bin/python /opt/*/.venv/bin/python \\
    /*/bin/python /*/.venv/bin/python /root/*/bin/python /root/*/envs/*/bin/python /home/*/*/bin/python \\
    /home/*/.venv/bin/python /usr/local/bin/python3 /usr/bin/python3 /usr/bin/python3.[0-9] /usr/bin/python3.[0-9][0-9]
do
  path=$(command -v "$python") && found=$("$path" {ROOT}/smoke --list-frameworks 2>/dev/null) && echo "$path $found"
  [ $# -gt 0 ] && break
done
exit 0
"""


@dataclass(frozen=True)
class Found:
    python: str
    frameworks: Mapping[str, str]  # name -> version


def _parse(python: str, said: str) -> Found | None:
    try:
        listed = json.loads(said)["frameworks"]
        return Found(python, {name: str(listed[name]) for name in listed if name in frameworks()})
    except (ValueError, KeyError, TypeError):
        return None


def _choose(pythons: list[Found], framework: str | None, where: str) -> Found:
    if not pythons:
        raise InputError(f"found no Python 3.7 or later in {where}", hint="name one with --python")
    for found in pythons:
        if wanted := {name: version for name, version in found.frameworks.items() if framework in (None, name)}:
            return Found(found.python, wanted)
    looked = ", ".join(dict.fromkeys(found.python for found in pythons))
    what = f"{where} has " + (f"no {framework}" if framework else f"none of {', '.join(frameworks())}")
    raise InputError(what, f"looked in {looked}", "name the right Python with --python")


def find_in_image(engine: Engine, image: ImageInfo, name: str, python: str | None, framework: str | None) -> Found:
    """As root, so that a Python which other users can't read is found, and then fails for that."""
    files = archive(with_folders(folder_entries(shipped("smoke"), f"{ROOT[1:]}/smoke", follow_links=True)))
    command = ["/bin/sh", "-c", _SEARCH, "sh", *([python] if python else [])]
    if python and python.startswith("/"):  # needs no shell
        _, said = engine.output(Launch(image.id, [python, f"{ROOT}/smoke", "--list-frameworks"]), files=files)
        lines = [f"{python} {line}" for line in said.splitlines()]
    else:
        lines = engine.output(Launch(image.id, command), files=files)[1].splitlines()
    pythons = [found for line in lines if (found := _parse(*line.partition(" ")[::2]))]
    return _choose(pythons, framework, name)


def find_here(pythons: list[str], framework: str | None) -> Found:
    found = []
    for python in dict.fromkeys(pythons):
        try:
            done = subprocess.run([python, shipped("smoke"), "--list-frameworks"], capture_output=True, text=True)
        except OSError as error:
            raise InputError(f"can't run {python}", error.strerror or str(error)) from None
        found += [it for line in done.stdout.splitlines() if (it := _parse(python, line))]
    return _choose(found, framework, "this environment")
