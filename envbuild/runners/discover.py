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

# This script prints a line for each Python that it finds: its path, a space, and its frameworks as JSON.
# Given a name, it tries only that. PATH comes first, since it has the Python that the image's users get.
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
class FoundPython:
    """A Python that can run the suite, with the frameworks that it has."""

    python: str
    frameworks: Mapping[str, str]  # their versions, by name


def find_in_image(
    engine: Engine, image: ImageInfo, name: str, python: str | None, framework: str | None
) -> FoundPython:
    """Return an image's first Python that has the framework, or any framework. Raises InputError if none has.

    The search runs as root, so that a Python which other users can't read is found, and then fails for that.
    """
    suite = archive(with_folders(folder_entries(shipped("smoke"), f"{ROOT[1:]}/smoke", follow_links=True)))
    if python and python.startswith("/"):  # this needs no shell, which the image may lack
        _, output = engine.output(Launch(image.id, [python, f"{ROOT}/smoke", "--list-frameworks"]), files=suite)
        lines = [f"{python} {line}" for line in output.splitlines()]
    else:
        command = ["/bin/sh", "-c", _SEARCH, "sh"]
        if python:
            command.append(python)
        _, output = engine.output(Launch(image.id, command), files=suite)
        lines = output.splitlines()
    pythons = []
    for line in lines:
        path, _, listing = line.partition(" ")
        if found := _parse_listing(path, listing):
            pythons.append(found)
    return _choose(pythons, framework, name)


def find_here(paths: list[str], framework: str | None) -> FoundPython:
    """Return the first of these Pythons that has the framework, or any framework. Raises InputError if none has."""
    pythons = []
    for path in dict.fromkeys(paths):
        try:
            process = subprocess.run([path, shipped("smoke"), "--list-frameworks"], capture_output=True, text=True)
        except OSError as error:
            raise InputError(f"can't run {path}", error.strerror or str(error)) from None
        for line in process.stdout.splitlines():
            if found := _parse_listing(path, line):
                pythons.append(found)
    return _choose(pythons, framework, "this environment")


def _parse_listing(python: str, line: str) -> FoundPython | None:
    """Read the line that the suite prints for --list-frameworks. Any other line gives None."""
    try:
        versions = json.loads(line)["frameworks"]
        return FoundPython(python, {name: str(versions[name]) for name in versions if name in frameworks()})
    except (ValueError, KeyError, TypeError):
        return None


def _choose(pythons: list[FoundPython], framework: str | None, where: str) -> FoundPython:
    """Return the first Python that has a wanted framework, with only the wanted ones listed."""
    if not pythons:
        raise InputError(f"found no Python 3.7 or later in {where}", hint="name one with --python")
    for found in pythons:
        wanted = {name: version for name, version in found.frameworks.items() if framework in (None, name)}
        if wanted:
            return FoundPython(found.python, wanted)
    searched = ", ".join(dict.fromkeys(found.python for found in pythons))
    lacking = f"no {framework}" if framework else f"none of {', '.join(frameworks())}"
    raise InputError(f"{where} has {lacking}", f"looked in {searched}", "name the right Python with --python")
