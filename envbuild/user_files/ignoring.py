"""The patterns of .dockerignore and .gitignore files."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pathspec

from envbuild.errors import InputError
from envbuild.util.text import read_text

DOCKERIGNORE, GITIGNORE = ".dockerignore", ".gitignore"


@dataclass(frozen=True)
class IgnoreFile:
    """One file's patterns, which are about the paths under its folder."""

    path: Path
    patterns: tuple[pathspec.Pattern, ...]

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """Return whether a path is ignored, or None if no pattern is about it. The last pattern that matches wins."""
        matching = self._matching(path, is_folder)
        return matching[-1].include if matching else None

    def _matching(self, path: Path, is_folder: bool) -> list[pathspec.Pattern]:
        if self.path.parent not in path.parents:
            return []
        name = path.relative_to(self.path.parent).as_posix()
        matches = [(pattern, pattern.match_file(f"{name}/" if is_folder else name)) for pattern in self.patterns]
        if self.path.name == DOCKERIGNORE:
            return [pattern for pattern, match in matches if match]
        # To git, a pattern that matches a folder says nothing more about the paths inside it.
        return [pattern for pattern, match in matches if match and _matches_itself(pattern, name, is_folder)]

    @property
    def may_take_back(self) -> bool:
        """Tell whether a file inside an ignored folder can still be included. Docker allows that, and git doesn't."""
        return self.path.name == DOCKERIGNORE and any(pattern.include is False for pattern in self.patterns)

    def sparing(self, folder: Path) -> IgnoreFile:
        """Return the patterns that still apply inside a folder which the user has named although it is ignored."""
        parents = [parent for parent in (folder, *folder.parents) if self.path.parent in parent.parents]
        if not any(self.verdict(parent, is_folder=True) for parent in parents):
            return self
        about_it = [pattern for parent in parents for pattern in self._matching(parent, is_folder=True)]
        return replace(self, patterns=tuple(pattern for pattern in self.patterns if pattern not in about_it))


def _matches_itself(pattern: pathspec.Pattern, name: str, is_folder: bool) -> bool:
    """Tell whether a pattern that takes in a path would do so even if it didn't take in the path's folder."""
    parent, _, last = name.rpartition("/")
    if not parent or not pattern.match_file(f"{parent}/") or pattern.include:
        return True
    return pattern.match_file(f"{last}/" if is_folder else last) is not None


def read_ignore_file(path: Path) -> list[IgnoreFile]:
    """Return the file's patterns as a list of one, or an empty list if there is no such file."""
    if not path.is_file():
        return []
    lines = read_text(path).split("\n")
    try:
        patterns = pathspec.PathSpec.from_lines("gitignore", _anchored(lines) if path.name == DOCKERIGNORE else lines)
    except (ValueError, re.error) as error:
        raise InputError(f"{path} has a pattern that can't be read", str(error)) from None
    return [IgnoreFile(path, tuple(pattern for pattern in patterns.patterns if pattern.include is not None))]


def _anchored(lines: Iterable[str]) -> list[str]:
    """Write Docker's patterns as git's. Docker's all start at the top folder, and match files and folders alike."""
    patterns = []
    for line in lines:
        if line.startswith("#") or not line.strip():
            continue
        sign = "!" if line.strip().startswith("!") else ""
        pattern = posixpath.normpath(line.strip().removeprefix("!").strip()).lstrip("/")
        pattern = re.sub(r"(^|/)\*\*(?=[^/*])", r"\1**/*", pattern)  # as in **.log
        if pattern != ".":
            patterns.append(f"{sign}/{pattern}")
    return patterns


def ignore_files_for(top: Path, named: Path) -> list[IgnoreFile]:
    """Return the ignore files that bear on a named folder from above, the weakest first.

    That is the .dockerignore in `top`, the matrix's folder. Where there is none, it is what git would read.
    """
    found = read_ignore_file(top / DOCKERIGNORE)
    if not found:
        repository = next((folder for folder in (top, *top.parents) if (folder / ".git").exists()), top)
        private = read_ignore_file(repository / ".git/info/exclude")
        found = [replace(file, path=repository / GITIGNORE) for file in private]
        above = [folder for folder in reversed(named.parents) if folder.is_relative_to(repository)]
        found += [file for folder in above for file in read_ignore_file(folder / GITIGNORE)]
    if named != top:
        found += read_ignore_file(named / DOCKERIGNORE)
    return [file.sparing(named) for file in found]


def ignored_by(files: Sequence[IgnoreFile], path: Path, is_folder: bool) -> IgnoreFile | None:
    """Return the file that ignores a path, if one does. A later file overrules an earlier one."""
    for file in reversed(files):
        verdict = file.verdict(path, is_folder)
        if verdict is not None:
            return file if verdict else None
    return None
