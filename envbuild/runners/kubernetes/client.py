"""The API server of the user's kubeconfig. No other module imports the Kubernetes client, or sees its exceptions."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config

from envbuild.errors import InputError, MachineError

Object = dict[str, Any]
PATIENCE = 300  # seconds for which a server that has answered before may be away
_GROUPS = {"jobs": "apis/batch/v1", "pods": "api/v1", "events": "api/v1"}
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_WATCH_SECONDS = 240
_FAULTS = (urllib3.exceptions.HTTPError, client.ApiException, OSError)


class AwayError(MachineError):
    """The server can't be reached just now."""


class ApiRefusedError(MachineError):
    def __init__(self, status: int, what: str, why: str, hint: str = "") -> None:
        super().__init__(what, why, hint)
        self.status = status


class Api:
    def __init__(self, context: str | None, namespace: str | None) -> None:
        settings = client.Configuration(retries=0)
        usual = _load(context, settings)
        self.namespace, self.host = namespace or usual, str(settings.host)
        self._client, self._has_answered = client.ApiClient(settings), False
        self._away = float("-inf")  # when the server last couldn't be reached

    def _path(self, kind: str, rest: str = "") -> str:
        return "/api/v1/nodes" if kind == "nodes" else f"/{_GROUPS[kind]}/namespaces/{self.namespace}/{kind}{rest}"

    @contextlib.contextmanager
    def _response(
        self, method: str, path: str, query: Mapping[str, object], body: Object | None = None, seconds: int = 60
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        headers = {"Accept": "application/json, */*", "Content-Type": "application/json"}
        try:
            request = self._client.param_serialize(
                method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
            )
            response = self._client.call_api(*request, _request_timeout=(10, seconds)).response
            try:
                if response.status >= 400:
                    raise self._refusal(method, path, response.status, response.data)
                self._has_answered = True
                yield response
            finally:
                response.close()
                response.release_conn()
        except _FAULTS as error:
            self._away = time.monotonic()
            why = str(getattr(error, "reason", None) or error)
            raise AwayError(f"can't reach Kubernetes at {self.host}", why, "check `kubectl get jobs`") from error

    def _refusal(self, method: str, path: str, status: int, content: bytes) -> MachineError:
        try:
            why = str(json.loads(content)["message"])
        except (ValueError, KeyError, TypeError):
            why = f"it answered {status} {content[:200].decode(errors='replace')}"
        if status in (429, 500, 502, 503, 504):
            return AwayError(f"Kubernetes at {self.host} can't serve {path}", why)
        hints = {401: "log in again", 403: "grant what examples/kubernetes/rbac.yaml lists, or name another namespace"}
        return ApiRefusedError(status, f"Kubernetes refused {method} {path}", why, hints.get(status, ""))

    def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: Object | None = None,
        patience: float = PATIENCE,
    ) -> bytes:
        """A server that is starting refuses everyone until it has read its roles."""
        started = time.monotonic()
        while True:
            try:
                with self._response(method, path, query, body) as response:
                    return response.data
            except AwayError:
                if time.monotonic() - started > (patience if self._has_answered else 3):
                    raise
            except ApiRefusedError as error:
                if error.status not in (401, 403) or time.monotonic() - self._away > 15:
                    raise
            time.sleep(1)

    def _json(self, method: str, path: str, query: Mapping[str, object], body: Object | None = None) -> Object:
        try:
            return dict(json.loads(self._call(method, path, query, body)))
        except (ValueError, TypeError):
            raise MachineError(f"{self.host} does not answer as Kubernetes does") from None

    def list(self, kind: str, **selectors: str) -> Object:
        return self._json("GET", self._path(kind), selectors)

    def create_job(self, job: Object) -> Object:
        """The Job of that name, if there is one already: an earlier try may have gone through."""
        try:
            return self._json("POST", self._path("jobs"), {"fieldValidation": "Strict"}, job)
        except ApiRefusedError as error:
            found = (
                self.list("jobs", fieldSelector=f"metadata.name={job['metadata']['name']}")
                if error.status == 409
                else {}
            )
            if not found.get("items"):
                raise
            return dict(found["items"][0])

    def delete_job(self, name: str, uid: str) -> None:
        try:
            options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
            self._call("DELETE", self._path("jobs", f"/{name}"), {}, options)
        except ApiRefusedError as error:
            if error.status not in (404, 409):
                raise

    def give_up_soon(self) -> None:
        """For a run that is ending, and shouldn't wait for a server that is away."""
        self._has_answered = False

    def log(self, pod: str, container: str) -> bytes:
        return self._call("GET", self._path("pods", f"/{pod}/log"), {"container": container}, patience=15)

    @contextlib.contextmanager
    def watch(self, kind: str, selector: str, version: str) -> Iterator[Iterator[Object]]:
        """Events after that version, until the server ends the watch."""
        query = {"watch": "true", "labelSelector": selector, "resourceVersion": version}
        query |= {"allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        with self._response("GET", self._path(kind), query, seconds=_WATCH_SECONDS + 30) as response:
            yield _documents(response)


def _documents(response: urllib3.BaseHTTPResponse) -> Iterator[Object]:
    pending = b""
    for block in response.stream(None):
        *lines, pending = (pending + block).split(b"\n")
        yield from map(json.loads, lines)


def _load(context: str | None, settings: client.Configuration) -> str:
    """Returns the context's namespace. Inside a pod, with no kubeconfig, it is the pod's own account that is used."""
    named = os.environ.get("KUBECONFIG") or "~/.kube/config"
    present = any(Path(path).expanduser().is_file() for path in named.split(os.pathsep))
    try:
        if not present and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
            return _OWN_NAMESPACE.read_text().strip()
        if not present:
            raise MachineError(f"there is no kubeconfig at {named}", hint="set KUBECONFIG")
        config.load_kube_config(named, context, settings, persist_config=False)
        loader = config.kube_config._get_kube_config_loader(named, active_context=context)
        return str(loader.current_context["context"].get("namespace") or "default")
    except (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"can't use the kubeconfig {named}", str(error), "kubectl config get-contexts") from None
