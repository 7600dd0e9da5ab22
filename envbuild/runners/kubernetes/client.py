"""Talks to the API server that the user's kubeconfig names.

No other module imports the Kubernetes client library, or sees its exceptions.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import Path

import urllib3
import yaml
from kubernetes import client, config
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from envbuild.errors import InputError, MachineError
from envbuild.runners.kubernetes.objects import Object

# All these times are in seconds.
PATIENCE = 300  # for how long a server that has answered before may be away
_SHORT_PATIENCE = 3  # the same for a server that has never answered
_LOG_PATIENCE = 15
_STARTUP_TIME = 15  # a server that is starting refuses everyone until it has read its roles
_CONNECT_TIMEOUT = 10
_READ_TIMEOUT = 60
_WATCH_TIME = 240  # after which the server is asked to end a watch
_WATCH_READ_TIMEOUT = _WATCH_TIME + 30

_API_GROUPS = {"jobs": "apis/batch/v1", "pods": "api/v1", "events": "api/v1"}
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CONNECTION_ERRORS = (urllib3.exceptions.HTTPError, client.ApiException, OSError)
_TEMPORARY_STATUSES = (429, 500, 502, 503, 504)
_HINTS_BY_STATUS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "log in again",
    HTTPStatus.FORBIDDEN: "grant what examples/kubernetes/rbac.yaml lists, or name another namespace",
}


class AwayError(MachineError):
    """The server can't be reached just now."""


class ApiRefusedError(MachineError):
    """The server has refused a request, with this HTTP status."""

    def __init__(self, status: int, what: str, why: str, hint: str = "") -> None:
        super().__init__(what, why, hint)
        self.status = status


class Api:
    """The requests that envbuild makes of one namespace. All but a watch are tried again while the server is away."""

    def __init__(self, context: str | None, namespace: str | None) -> None:
        settings = client.Configuration(retries=0)
        default_namespace = _load_settings(context, settings)
        self.namespace = namespace or default_namespace
        self.host = str(settings.host)
        self._client = client.ApiClient(settings)
        self._has_answered = False
        self._last_away = float("-inf")  # when the server last couldn't be reached

    def list(self, kind: str, **query: str) -> Object:
        """Return a list of "jobs", "pods", "events" or "nodes". The keywords are the API's own parameters."""
        return self._request_json("GET", self._path(kind), query)

    def create_job(self, job: Object) -> Object:
        """Create a Job and return it. One of that name is returned instead, as an earlier try may have gone through."""
        try:
            return self._request_json("POST", self._path("jobs"), {"fieldValidation": "Strict"}, job)
        except ApiRefusedError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            existing = self.list("jobs", fieldSelector=f"metadata.name={job['metadata']['name']}")
            if not existing.get("items"):
                raise
            return dict(existing["items"][0])

    def delete_job(self, name: str, uid: str) -> None:
        """Delete a Job and its pods, unless it is gone already or another Job has taken its name."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        try:
            self._request("DELETE", self._path("jobs", f"/{name}"), {}, options)
        except ApiRefusedError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    def log(self, pod: str, container: str) -> bytes:
        """Return all that one of a pod's containers has printed."""
        path = self._path("pods", f"/{pod}/log")
        return self._request("GET", path, {"container": container}, patience=_LOG_PATIENCE)

    @contextlib.contextmanager
    def watch(self, kind: str, selector: str, version: str) -> Iterator[Iterator[Object]]:
        """Yield the stream of events after a resource version. It lasts until the server ends the watch."""
        query = {
            "watch": "true",
            "labelSelector": selector,
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_TIME),
        }
        with self._response("GET", self._path(kind), query, read_timeout=_WATCH_READ_TIMEOUT) as response:
            yield _json_lines(response)

    def give_up_soon(self) -> None:
        """Wait only briefly for a server that is away, until it next answers. This is for a session that is ending."""
        self._has_answered = False

    def _path(self, kind: str, suffix: str = "") -> str:
        if kind == "nodes":  # these belong to no namespace
            return "/api/v1/nodes"
        return f"/{_API_GROUPS[kind]}/namespaces/{self.namespace}/{kind}{suffix}"

    def _request_json(self, method: str, path: str, query: Mapping[str, object], body: Object | None = None) -> Object:
        try:
            return dict(json.loads(self._request(method, path, query, body)))
        except (ValueError, TypeError):
            raise MachineError(f"{self.host} does not answer as Kubernetes does") from None

    def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: Object | None = None,
        patience: float = PATIENCE,
    ) -> bytes:
        """Return the body of a response. The request is repeated while the server is away, or has only just started."""
        started = time.monotonic()
        while True:
            try:
                with self._response(method, path, query, body) as response:
                    return response.data
            except AwayError:
                limit = patience if self._has_answered else _SHORT_PATIENCE
                if time.monotonic() - started > limit:
                    raise
            except ApiRefusedError as error:
                is_denied = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
                may_be_starting = time.monotonic() - self._last_away <= _STARTUP_TIME
                if not (is_denied and may_be_starting):
                    raise
            time.sleep(1)

    @contextlib.contextmanager
    def _response(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: Object | None = None,
        read_timeout: int = _READ_TIMEOUT,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """Make one request, and yield its unread response. A connection that fails, even later, raises AwayError."""
        headers = {"Accept": "application/json, */*", "Content-Type": "application/json"}
        try:
            request = self._client.param_serialize(
                method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
            )
            response = self._client.call_api(*request, _request_timeout=(_CONNECT_TIMEOUT, read_timeout)).response
            try:
                if response.status >= HTTPStatus.BAD_REQUEST:
                    raise self._error_for(method, path, response.status, response.data)
                self._has_answered = True
                yield response
            finally:
                response.close()
                response.release_conn()
        except _CONNECTION_ERRORS as error:
            self._last_away = time.monotonic()
            why = str(getattr(error, "reason", None) or error)
            raise AwayError(f"can't reach Kubernetes at {self.host}", why, "check `kubectl get jobs`") from error

    def _error_for(self, method: str, path: str, status: int, content: bytes) -> MachineError:
        """Return the exception for a response that has an error status."""
        try:
            why = str(json.loads(content)["message"])
        except (ValueError, KeyError, TypeError):
            why = f"it answered {status} {content[:200].decode(errors='replace')}"
        if status in _TEMPORARY_STATUSES:
            return AwayError(f"Kubernetes at {self.host} can't serve {path}", why)
        return ApiRefusedError(status, f"Kubernetes refused {method} {path}", why, _HINTS_BY_STATUS.get(status, ""))


def _json_lines(response: urllib3.BaseHTTPResponse) -> Iterator[Object]:
    """Yield the document on each line of a response, as soon as that line is complete."""
    unfinished = b""
    for block in response.stream(None):
        *lines, unfinished = (unfinished + block).split(b"\n")
        yield from map(json.loads, lines)


def _load_settings(context: str | None, settings: client.Configuration) -> str:
    """Fill in a context's server and login, and return its namespace.

    Inside a pod that has no kubeconfig, the pod's own service account and namespace are used.
    """
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    has_kubeconfig = any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep))
    try:
        if not has_kubeconfig and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
            return _POD_NAMESPACE_FILE.read_text().strip()
        if not has_kubeconfig:
            raise MachineError(f"there is no kubeconfig at {paths}", hint="set KUBECONFIG")
        config.load_kube_config(paths, context, settings, persist_config=False)
        # `config.list_kube_config_contexts` won't do: it needs a valid current-context, even where another is named.
        loader = KubeConfigLoader(KubeConfigMerger(paths).config, active_context=context)
        return str(loader.current_context["context"].get("namespace") or "default")
    except (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"can't use the kubeconfig {paths}", str(error), "kubectl config get-contexts") from None
