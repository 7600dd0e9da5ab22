"""An index's list of files for one project (the Simple API, as JSON or HTML)."""

from __future__ import annotations

import re
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import url2pathname

from packaging.utils import (
    InvalidSdistFilename,
    InvalidWheelFilename,
    canonicalize_name,
    parse_sdist_filename,
    parse_wheel_filename,
)
from packaging.version import Version

from envbuild.catalog import framework_index_hosts
from envbuild.catalog.platform import AMD64, Platform
from envbuild.net.http import Http
from envbuild.solver.demands import PackageIndex
from envbuild.util.files import sha256_file
from envbuild.util.versions import Ver

_JSON = "application/vnd.pypi.simple.v1+json"
_LEGACY_GLIBC = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}


@dataclass(frozen=True)
class ListedWheel:
    url: str
    size: int | None
    yanked: bool
    python: Ver | None  # None if it serves any
    glibc: Ver


@dataclass(frozen=True)
class ListedFile:
    """A wheel or a source archive. The hash is None where the index gives none."""

    filename: str
    version: Version
    url: str
    sha256: str | None


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.files: list[dict[str, Any]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = dict(attrs)
        if tag == "a" and (href := found.get("href")):
            url, _, fragment = href.partition("#")
            name = unquote(url.partition("?")[0].rpartition("/")[2])
            self.files.append(
                {
                    "url": url,
                    "filename": name,
                    "hashes": dict([fragment.partition("=")[::2]]),
                    "yanked": "data-yanked" in found,
                }
            )


def wheel_glibc(filename: str, platform: Platform = AMD64) -> Ver | None:
    """Return the oldest glibc on which a wheel installs in an image, or None if it is for another platform."""
    minors = []
    for tag in parse_wheel_filename(filename)[3]:
        family = tag.platform.removesuffix(f"_{platform.machine}")
        if tag.platform == "any" or family == "linux":
            minors.append(_LEGACY_GLIBC["manylinux1"])
        elif family in _LEGACY_GLIBC:
            minors.append(_LEGACY_GLIBC[family])
        elif numbered := re.fullmatch(r"manylinux_2_(\d+)", family):
            minors.append(int(numbered[1]))
    return (2, min(minors)) if minors else None


def _files(http: Http, index_url: str, project: str) -> list[dict[str, Any]]:
    return _links(http, f"{index_url}/{project}/")


def _links(http: Http, url: str) -> list[dict[str, Any]]:
    """Return the files that a page or a local folder lists. One that doesn't exist lists none."""
    if url.startswith("file:"):
        return _local_links(Path(url2pathname(urlsplit(url).path)))
    # The frameworks' own indexes are buckets, which answer 403 for a project that they lack.
    absent = [404, 403] if urlsplit(url).netloc in framework_index_hosts() else [404]
    response = http.get(http.remember_login(url), {"Accept": f"{_JSON}, text/html;q=0.1"}, absent)
    if response.status_code in absent:
        return []
    is_json = response.headers.get("Content-Type", "").startswith(_JSON)
    files = response.json()["files"] if is_json else _links_in(response.text)
    return [{**file, "url": urljoin(str(response.url), file["url"])} for file in files]


def _local_links(path: Path) -> list[dict[str, Any]]:
    page = path / "index.html" if path.is_dir() else path
    if not page.is_file():
        return [{"url": file.as_uri(), "filename": file.name} for file in sorted(path.glob("*"))]
    files = _links_in(page.read_text(encoding="utf-8", errors="replace"))
    return [{**file, "url": urljoin(page.as_uri(), file["url"])} for file in files]


def _links_in(html: str) -> list[dict[str, Any]]:
    links = _Links()
    links.feed(html)
    return links.files


def list_files(http: Http, index: PackageIndex, project: str) -> list[ListedFile]:
    """Return every file that an index has of a project."""
    listed = []
    for file in _links(http, index.url) if index.flat else _files(http, index.url, project):
        filename, url = file["filename"], file["url"]
        try:
            name, version, *_ = (parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename)(filename)
        except (InvalidWheelFilename, InvalidSdistFilename):
            continue
        if name == project:
            listed.append(ListedFile(filename, version, url, file.get("hashes", {}).get("sha256")))
    return listed


def sha256_of(file: ListedFile) -> str | None:
    """Return a file's hash, if its index gives it or the file is on this machine."""
    if file.sha256 is None and file.url.startswith("file:"):
        return sha256_file(Path(url2pathname(urlsplit(file.url).path)))
    return file.sha256


def find_file(http: Http, index_url: str, project: str, sha256: str) -> str | None:
    files = _files(http, index_url, canonicalize_name(project))
    return next((str(file["url"]) for file in files if file.get("hashes", {}).get("sha256") == sha256), None)


def list_wheels(
    http: Http, index_url: str, project: str, platform: Platform = AMD64
) -> dict[Version, list[ListedWheel]]:
    """The final releases that have wheels for CPython on this platform, oldest first."""
    releases: dict[Version, list[ListedWheel]] = {}
    for file in _files(http, index_url, project):
        try:
            _, version, _, tags = parse_wheel_filename(file["filename"])
        except InvalidWheelFilename:
            continue
        tag, glibc = next(iter(tags)), wheel_glibc(file["filename"], platform)
        exact = re.fullmatch(r"cp3(\d+)m?", tag.abi)
        if glibc and (exact or tag.abi in ("none", "abi3")) and not (version.is_prerelease or version.local):
            wheel = ListedWheel(
                file["url"], file.get("size"), bool(file.get("yanked")), exact and (3, int(exact[1])), glibc
            )
            releases.setdefault(version, []).append(wheel)
    return dict(sorted(releases.items()))
