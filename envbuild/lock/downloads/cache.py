"""The download cache. A file lies under its sha256, and gets there only whole and verified."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from envbuild.errors import MachineError
from envbuild.lock.file import LockedFile
from envbuild.net.http import ATTEMPTS, Http, TransientError
from envbuild.net.uv import Wheel
from envbuild.net.wheelinfo import NoRangesError, WheelInfo, read_local, read_remote
from envbuild.util.cache import cache_dir
from envbuild.util.files import CHUNK, chunks, fingerprint, read_record, sha256_file, write_record
from envbuild.util.progress import Advance


class Store:
    def __init__(self, http: Http, offline: bool = False) -> None:
        self.http, self.offline = http, offline
        self.root = cache_dir()
        self.urls: dict[str, str] = {}  # where files were seen while locking, by sha256
        self._verified: set[str] = set()

    @staticmethod
    def path(sha256: str) -> Path:
        return cache_dir() / "files" / sha256

    def has(self, sha256: str) -> bool:
        """Reads the file once in a run, so that a damaged entry is fetched again and never built in."""
        path = self.path(sha256)
        if sha256 not in self._verified and path.exists():
            if sha256_file(path) == sha256:
                self._verified.add(sha256)
            else:
                path.unlink(missing_ok=True)
        return sha256 in self._verified and path.exists()

    def drop(self, sha256: str) -> None:
        self._verified.discard(sha256)
        self.path(sha256).unlink(missing_ok=True)

    def fetch(
        self, url: str, sha256: str | None, advance: Advance = lambda count: None, attempts: int = ATTEMPTS
    ) -> Path:
        partial = self.root / "partial" / (sha256 or fingerprint(url))
        partial.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{partial}.lock"):
            if not (sha256 and self.has(sha256)):
                if sha256 is None:
                    partial.unlink(missing_ok=True)  # with no hash to check, an old part can't be trusted
                download = _Download(self.http, url, partial, sha256, advance)
                sha256 = self.http.retrying(url, download.attempt, attempts)
                self.path(sha256).parent.mkdir(exist_ok=True)
                partial.replace(self.path(sha256))
                self._verified.add(sha256)
        return self.path(sha256)

    def inspect(self, wheel: Wheel) -> tuple[LockedFile, WheelInfo]:
        """Downloads the wheel only if its index gives no hash, or no way to read a part of it."""
        sha256 = wheel.sha256 or self.fetch(wheel.url, None).name
        self.urls[sha256] = wheel.url
        record = self.root / "wheel-info" / f"{sha256}.json"
        try:
            info = WheelInfo(**read_record(record))
        except TypeError:
            info = self._read(wheel, sha256)
            write_record(record, asdict(info))
        unpacked = sum(size for _, size in info.files.values())
        names = {"filename": wheel.filename, "name": wheel.name, "version": wheel.version, "index": wheel.index}
        return LockedFile(**names, size=info.size, sha256=sha256, unpacked=unpacked), info

    def _read(self, wheel: Wheel, sha256: str) -> WheelInfo:
        if not wheel.url.startswith("file:") and not self.path(sha256).exists():
            try:
                return read_remote(self.http, wheel.url, wheel.size)
            except NoRangesError:
                pass
        return read_local(self.fetch(wheel.url, sha256))


class _Download:
    """Each attempt carries on from the bytes that the last one left."""

    def __init__(self, http: Http, url: str, partial: Path, sha256: str | None, advance: Advance) -> None:
        self.http, self.url, self.partial, self.sha256, self.advance = http, url, partial, sha256, advance
        self.reported = 0

    def attempt(self) -> str:
        digest, size = hashlib.sha256(), 0
        self.partial.touch()
        for block in chunks(self.partial):
            digest.update(block)
            size += len(block)
        if digest.hexdigest() == self.sha256:
            return self.sha256
        with self.partial.open("r+b") as out:
            for offset, block in self._blocks(size):
                if self.http.stopped.is_set():
                    raise MachineError("the download was stopped")
                if offset != size:
                    digest, size = hashlib.sha256(), 0
                    out.truncate(0)
                out.seek(size)
                out.write(block)
                digest.update(block)
                size += len(block)
                self.advance(max(0, size - self.reported))
                self.reported = max(size, self.reported)
        if self.sha256 and digest.hexdigest() != self.sha256:
            self.partial.unlink()
            raise TransientError(f"its sha256 is {digest.hexdigest()}, not the expected {self.sha256}")
        return digest.hexdigest()

    def _blocks(self, have: int) -> Iterator[tuple[int, bytes]]:
        if self.url.startswith("file:"):
            source = Path(url2pathname(urlsplit(self.url).path))
            yield from ((place * CHUNK, block) for place, block in enumerate(chunks(source)))
            return
        headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={have}-"} if have else {})}
        with self.http.stream(self.url, headers, also=[416]) as response:
            if response.status_code == 416:  # the part on disk is as long as the file, yet has the wrong hash
                return
            offset = have if response.status_code == 206 else 0
            for block in response.iter_raw():
                yield offset, block
                offset += len(block)
