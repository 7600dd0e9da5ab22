"""Container registries, spoken to directly and with Docker's logins, so that most jobs need no engine."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from envbuild.config.values import REFERENCE
from envbuild.errors import InputError, MachineError
from envbuild.net.http import Http, raise_if_transient

HUB = "docker.io"
INDEX = "application/vnd.oci.image.index.v1+json"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"
_DOCKER = "application/vnd.docker.distribution.manifest"
_ACCEPT = {"Accept": f"{INDEX}, {MANIFEST}, {_DOCKER}.list.v2+json, {_DOCKER}.v2+json"}
Descriptor = dict[str, Any]


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def describe(media_type: str, content: bytes) -> Descriptor:
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}


@dataclass(frozen=True)
class Reference:
    name: str  # as typed, without tag or digest
    tag: str
    digest: str

    @classmethod
    def parse(cls, text: str) -> Reference:
        if not (found := REFERENCE.fullmatch(text.strip())) or "//" in text:
            raise InputError(f"{text!r} is not an image's name", hint="write it like registry.example/team/images")
        return cls(found["name"], found["tag"] or "", found["digest"] or "")

    @property
    def host(self) -> str:
        first, slash, _ = self.name.partition("/")
        return first if slash and (first == "localhost" or re.search("[.:]", first)) else HUB

    @property
    def path(self) -> str:
        path = self.name.removeprefix(f"{self.host}/")
        return f"library/{path}" if self.host in (HUB, f"index.{HUB}") and "/" not in path else path

    @property
    def api(self) -> str:
        if self.host in (HUB, f"index.{HUB}"):
            return f"https://registry-1.{HUB}/v2/{self.path}"
        # Like Docker, speak plain HTTP to this machine only.
        plain = re.fullmatch(r"(localhost|127\.[0-9.]+)(:\d+)?", self.host)
        return f"{'http' if plain else 'https'}://{self.host}/v2/{self.path}"


@dataclass(frozen=True)
class Manifest:
    content: bytes
    media_type: str

    @property
    def digest(self) -> str:
        return digest_of(self.content)

    @functools.cached_property
    def document(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.content))
        except (ValueError, TypeError):
            raise MachineError("the registry sent a manifest that is not JSON") from None

    @property
    def config_digest(self) -> str | None:
        """None for an index."""
        digest: str | None = self.document.get("config", {}).get("digest")
        return digest


class Registry:
    """One repository."""

    def __init__(self, http: Http, reference: Reference) -> None:
        self.http, self.reference, self.name = http, reference, reference.name
        self._authorization: dict[str, str] = {}

    def digest(self) -> str:
        """The digest of what the reference points at now."""
        tag = self.reference.tag or "latest"
        if manifest := self.manifest(self.reference.digest or tag):
            return manifest.digest
        raise InputError(f"{self.reference.host} has no image {self.name}:{tag}", hint="check its name")

    def manifest(self, tag: str) -> Manifest | None:
        """By tag or digest."""
        response = self.call("GET", f"manifests/{tag}", _ACCEPT, also=[404])
        if response.status_code == 404:
            return None
        content = self._as_named(tag, response.content)
        return Manifest(content, response.headers.get("Content-Type", MANIFEST).partition(";")[0])

    def put_manifest(self, tag: str, manifest: Manifest) -> httpx.Response:
        return self.call("PUT", f"manifests/{tag}", {"Content-Type": manifest.media_type}, lambda: manifest.content)

    def blob(self, digest: str) -> bytes:
        return self._as_named(digest, self.call("GET", f"blobs/{digest}").content)

    def put_bytes(self, media_type: str, content: bytes) -> Descriptor:
        self.put_blob(descriptor := describe(media_type, content), lambda: content)
        return descriptor

    def copy(self, source: Registry, manifest: Manifest, tag: str, advance: Callable[[int], None]) -> None:
        """Take an image from another repository, byte for byte."""
        mount = {"from": source.reference.path} if source.reference.host == self.reference.host else None
        for blob in (manifest.document["config"], *manifest.document["layers"]):
            self.put_blob(blob, functools.partial(source._blocks, blob["digest"]), mount)
            advance(blob["size"])
        self.put_manifest(tag, manifest)

    def pages(self, path: str, also: Collection[int] = (404,)) -> Iterator[dict[str, Any]]:
        """Nothing, if the first answer is among `also`."""
        following: str | None = path
        while following and not (response := self.call("GET", following, also=also)).is_error:
            yield Manifest(response.content, "").document
            link, also = response.links.get("next", {}).get("url"), ()
            following = link and str(response.url.join(link))

    def tags(self) -> list[str]:
        return [tag for page in self.pages("tags/list?n=1000") for tag in page.get("tags") or ()]

    def _as_named(self, name: str, content: bytes) -> bytes:
        if name.startswith("sha256:") and digest_of(content) != name:
            raise MachineError(f"{self.name} sent other content than {name}")
        return content

    def _blocks(self, digest: str) -> Iterator[bytes]:
        self.call("HEAD", f"blobs/{digest}")  # for a fresh token
        with self.http.stream(f"{self.reference.api}/blobs/{digest}", self._authorization) as response:
            yield from response.iter_bytes()

    def has_blob(self, digest: str) -> bool:
        return not self.call("HEAD", f"blobs/{digest}", also=[404]).is_error

    def put_blob(
        self, blob: Descriptor, content: Callable[[], bytes | Iterable[bytes]], mount: Mapping[str, str] | None = None
    ) -> None:
        if self.has_blob(blob["digest"]):
            return
        query = f"?{httpx.QueryParams({'mount': blob['digest'], **mount})}" if mount else ""
        started = self.call("POST", f"blobs/uploads/{query}")
        if started.status_code != 201:  # 201 is a mount that worked
            url = started.url.join(started.headers["Location"]).copy_merge_params({"digest": blob["digest"]})
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob["size"])}
            self.call("PUT", str(url), headers, content)

    def call(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        content: Callable[[], bytes | Iterable[bytes]] | None = None,
        also: Collection[int] = (),
    ) -> httpx.Response:
        """Raises for an error status, unless it is in `also`."""
        url, host = httpx.URL(f"{self.reference.api}/").join(path), self.reference.host
        own = url.netloc == httpx.URL(self.reference.api).netloc
        named = self.name if self.name.startswith(host) else f"{self.name} on {host}"

        def send() -> httpx.Response:
            sent = {**(headers or {}), **(self._authorization if own else {})}
            response = self.http.client.request(method, url, headers=sent, content=content() if content else None)
            raise_if_transient(response)
            return response

        response = self.http.retrying(named, send, 3, "reach")
        if (
            response.status_code == 401
            and own
            and (login := self._answer(response.headers.get("WWW-Authenticate", "")))
        ):
            self._authorization = {"Authorization": login}
            response = self.http.retrying(named, send, 3, "reach")
        if response.is_error and response.status_code not in also:
            what = f"can't {'read' if method in ('GET', 'HEAD') else 'write to'} {self.name}"
            if response.status_code in (401, 403):
                why = f"{host} answered {response.status_code}: it doesn't exist, or needs another login"
                raise MachineError(what, why, f"docker login {host}")
            raise MachineError(what, f"{host} answered {response.status_code} {response.text[:300]}")
        return response

    def _answer(self, challenge: str) -> str | None:
        from envbuild.engine import TOKEN_USER, registry_login

        login = registry_login(self.reference.host)
        basic = login and "Basic " + base64.b64encode(":".join(login).encode()).decode()
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            return basic
        asked = {key: fields[key].split(" ") for key in ("service", "scope") if key in fields}
        url = httpx.URL(fields["realm"]).copy_merge_params(asked)
        if login and login[0] == TOKEN_USER:
            form = {**asked, "grant_type": "refresh_token", "refresh_token": login[1], "client_id": "envbuild"}
            post = functools.partial(self.http.client.post, fields["realm"], data=form, follow_redirects=False)
            response = self.http.retrying(self.name, post, 3, "log in to")
        else:
            response = self.http.get(str(url), {"Authorization": basic} if basic else None, also=[401, 403])
        try:
            return f"Bearer {response.json().get('token') or response.json()['access_token']}"
        except (ValueError, KeyError):
            return None
