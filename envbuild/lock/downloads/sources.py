"""The sources of build steps, fetched on the host and kept in the cache: archives by sha256, and git commits."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from envbuild.errors import MachineError
from envbuild.lock.downloads.cache import Store
from envbuild.net.simple import find_file
from envbuild.net.uv import Uv
from envbuild.solver.image import Source
from envbuild.util import liveness
from envbuild.util.cache import cache_dir
from envbuild.util.files import read_record, replacing, sha256_file, write_record
from envbuild.util.locks import KeyedLock
from envbuild.util.tar import archive, folder_entries, with_folders


class Sources:
    def __init__(self, store: Store, uv: Uv) -> None:
        self.store, self.uv, self._turns = store, uv, KeyedLock()

    def get(self, source: Source) -> Path:
        with self._turns[source.sha256 or source.commit]:
            return self._commit(source) if source.git else self._archive(source)

    def _require_network(self, source: Source, address: str) -> None:
        if self.store.offline and not address.startswith(("/", "file:")):
            raise MachineError(
                f"the cache has no sound copy of the source {source.name}", hint="run once without --offline"
            )

    def _archive(self, source: Source) -> Path:
        if self.store.has(source.sha256):
            return self.store.path(source.sha256)
        self._require_network(source, source.url)
        if source.pypi:
            default, *others = self.uv.index_urls
            found = (find_file(self.store.http, index, source.pypi, source.sha256) for index in (*others, default))
            if not (url := next(filter(None, found), None)):
                raise MachineError(f"no file of {source.pypi} on the index has the sha256 of the source {source.name}")
        else:
            url = Path(source.url).as_uri() if source.url.startswith("/") else source.url
        return self.store.fetch(self.store.http.remember_login(url), source.sha256)

    def _commit(self, source: Source) -> Path:
        path = cache_dir() / "sources" / f"{source.commit}.tar"
        if path.exists() and read_record(path.with_suffix(".json")) == sha256_file(path):
            return path
        self._require_network(source, source.git)
        if not shutil.which("git"):
            raise MachineError(
                f"the source {source.name} needs git, which is not installed", hint="sudo apt-get install git"
            )
        with tempfile.TemporaryDirectory(dir=liveness.scratch()) as scratch:
            _check_out(source, Path(scratch))
            with replacing(path) as out:
                out.writelines(archive(with_folders(folder_entries(Path(scratch, "tree"), "tree"))))
        write_record(path.with_suffix(".json"), sha256_file(path))
        return path


def _check_out(source: Source, folder: Path) -> None:
    """The files as they were committed, whatever this user's git would make of line endings."""
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}

    def git(*arguments: str) -> subprocess.CompletedProcess[str]:
        command = ["git", "--git-dir=git", "--work-tree=tree", "-c", "core.autocrlf=false", "-c", "core.eol=lf"]
        return subprocess.run(
            [*command, "-c", f"core.hooksPath={os.devnull}", *arguments],
            cwd=folder,
            env={**environment, "GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )

    (folder / "tree").mkdir()
    git("init", "--quiet")
    if git("fetch", "--quiet", "--depth=1", "--", source.git, source.commit).returncode:  # not every server allows that
        whole = git("fetch", "--quiet", "--", source.git, "+refs/*:refs/fetched/*")
        if whole.returncode:
            raise MachineError(
                f"can't fetch the source {source.name}", whole.stderr, "check its address and the network"
            )
    if (done := git("checkout", "--quiet", "--detach", source.commit)).returncode:
        raise MachineError(f"{source.git} has no commit {source.commit}", done.stderr)
