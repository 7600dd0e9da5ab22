"""Kubernetes objects, which envbuild handles as the plain JSON that the API server sends and takes."""

from __future__ import annotations

from typing import Any

Object = dict[str, Any]


def uid_of(resource: Object) -> str:
    """Return the id that the server gave a Job or a pod. Unlike a name, it is never used twice."""
    return str(resource["metadata"]["uid"])
