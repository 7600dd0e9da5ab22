"""An index's list of files for one project (the Simple API, as JSON or HTML)."""

from __future__ import annotations

import re
from dataclasses import dataclass
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from envbuild.net.http import Http, NotFoundError
from envbuild.versions import Ver

_JSON = "application/vnd.pypi.simple.v1+json"
_LEGACY_GLIBC = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}


@dataclass(frozen=True)
class ListedWheel:
    url: str
    size: int | None
    yanked: bool
    python: Ver | None  # None if it serves any
    glibc: Ver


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


def wheel_glibc(filename: str) -> Ver | None:
    """The oldest glibc on which a wheel installs in an image, or None if it is for another platform."""
    minors = []
    for platform in filename.removesuffix(".whl").rpartition("-")[2].split("."):
        if platform in ("any", "linux_x86_64"):
            minors.append(5)
        elif found := re.fullmatch(r"(manylinux_2_(\d+)|manylinux\d+)_x86_64", platform):
            minors.append(int(found[2]) if found[2] else _LEGACY_GLIBC.get(found[1], 17))
    return (2, min(minors)) if minors else None


def _files(http: Http, index_url: str, project: str) -> list[dict[str, Any]]:
    try:
        response = http.get(f"{index_url}/{project}/", {"Accept": f"{_JSON}, text/html;q=0.1"})
    except NotFoundError:
        return []
    if response.headers.get("Content-Type", "").startswith(_JSON):
        files = response.json()["files"]
    else:
        links = _Links()
        links.feed(response.text)
        files = links.files
    return [{**file, "url": urljoin(str(response.url), file["url"])} for file in files]


def find_file(http: Http, index_url: str, project: str, sha256: str) -> str | None:
    files = _files(http, index_url, canonicalize_name(project))
    return next((str(file["url"]) for file in files if file.get("hashes", {}).get("sha256") == sha256), None)


def list_wheels(http: Http, index_url: str, project: str) -> dict[Version, list[ListedWheel]]:
    """The final releases that have wheels for CPython on Linux x86-64, oldest first."""
    releases: dict[Version, list[ListedWheel]] = {}
    for file in _files(http, index_url, project):
        try:
            _, version, _, tags = parse_wheel_filename(file["filename"])
        except InvalidWheelFilename:
            continue
        tag, glibc = next(iter(tags)), wheel_glibc(file["filename"])
        exact = re.fullmatch(r"cp3(\d+)m?", tag.abi)
        if glibc and (exact or tag.abi in ("none", "abi3")) and not (version.is_prerelease or version.local):
            wheel = ListedWheel(
                file["url"], file.get("size"), bool(file.get("yanked")), exact and (3, int(exact[1])), glibc
            )
            releases.setdefault(version, []).append(wheel)
    return dict(sorted(releases.items()))
