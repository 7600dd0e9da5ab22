"""Fetches the sources of build steps on the host, and keeps them in the cache: archives by sha256, and git commits."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from envbuild.errors import MachineError
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.net.simple import find_file
from envbuild.net.uv import Uv
from envbuild.solver.image import Source
from envbuild.util import liveness
from envbuild.util.cache import cache_dir
from envbuild.util.files import read_record, replacing, sha256_file, write_record
from envbuild.util.locks import KeyedLock
from envbuild.util.tar import archive, folder_entries, with_folders

_WORK_TREE = "tree"  # a commit's files lie in this folder, both in the checkout and in its tar file
# With these, the files are as they were committed, whatever the user's git would make of line endings or run as hooks.
_GIT_SETTINGS = ("-c", "core.autocrlf=false", "-c", "core.eol=lf", "-c", f"core.hooksPath={os.devnull}")


class Sources:
    """Gets each source once, however many threads ask for it."""

    def __init__(self, store: DownloadCache, uv: Uv) -> None:
        self._store = store
        self._uv = uv
        self._source_locks = KeyedLock()

    def get(self, source: Source) -> Path:
        """Return the path of a source's archive in the cache. That of a git commit is a tar file of its checkout."""
        with self._source_locks[source.sha256 or source.commit]:
            return self._get_commit(source) if source.git else self._get_archive(source)

    def _get_archive(self, source: Source) -> Path:
        if self._store.has(source.sha256):
            return self._store.path(source.sha256)
        self._refuse_if_offline(source, source.url)
        url = self._store.http.remember_login(self._url_of_archive(source))
        return self._store.fetch(url, source.sha256)

    def _url_of_archive(self, source: Source) -> str:
        """Return the address of an archive, which may be on a package index, at a URL or on this machine."""
        if not source.pypi:
            return Path(source.url).as_uri() if source.url.startswith("/") else source.url
        default_index, *extra_indexes = self._uv.index_urls
        for index_url in (*extra_indexes, default_index):
            if url := find_file(self._store.http, index_url, source.pypi, source.sha256):
                return url
        raise MachineError(f"no file of {source.pypi} on the index has the sha256 of the source {source.name}")

    def _get_commit(self, source: Source) -> Path:
        """Return the tar file of a commit. Its hash is stored beside it, so that a damaged one is made again."""
        path = cache_dir() / "sources" / f"{source.commit}.tar"
        hash_path = path.with_suffix(".json")
        if path.exists() and read_record(hash_path) == sha256_file(path):
            return path
        self._refuse_if_offline(source, source.git)
        if not shutil.which("git"):
            what = f"the source {source.name} needs git, which is not installed"
            raise MachineError(what, hint="sudo apt-get install git")
        with tempfile.TemporaryDirectory(dir=liveness.scratch()) as scratch:
            _check_out(source, Path(scratch))
            with replacing(path) as out:
                entries = folder_entries(Path(scratch, _WORK_TREE), _WORK_TREE)
                out.writelines(archive(with_folders(entries)))
        write_record(hash_path, sha256_file(path))
        return path

    def _refuse_if_offline(self, source: Source, address: str) -> None:
        """Raise if the network is off limits and the address is not on this machine."""
        if self._store.offline and not address.startswith(("/", "file:")):
            what = f"the cache has no sound copy of the source {source.name}"
            raise MachineError(what, hint="run once without --offline")


def _check_out(source: Source, folder: Path) -> None:
    """Fetch a source's commit, and put its files in the work tree under an empty folder."""
    (folder / _WORK_TREE).mkdir()
    _git(folder, "init", "--quiet")
    shallow_fetch = _git(folder, "fetch", "--quiet", "--depth=1", "--", source.git, source.commit)
    if shallow_fetch.returncode:  # not every server hands out a single commit
        full_fetch = _git(folder, "fetch", "--quiet", "--", source.git, "+refs/*:refs/fetched/*")
        if full_fetch.returncode:
            hint = "check its address and the network"
            raise MachineError(f"can't fetch the source {source.name}", full_fetch.stderr, hint)
    checkout = _git(folder, "checkout", "--quiet", "--detach", source.commit)
    if checkout.returncode:
        raise MachineError(f"{source.git} has no commit {source.commit}", checkout.stderr)


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run git on the repository in this folder, without letting it prompt. The caller checks the exit code."""
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    return subprocess.run(
        ["git", "--git-dir=git", f"--work-tree={_WORK_TREE}", *_GIT_SETTINGS, *arguments],
        cwd=folder,
        env={**environment, "GIT_TERMINAL_PROMPT": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
