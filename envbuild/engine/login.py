"""The registry logins that Docker keeps."""

from __future__ import annotations

import contextlib

from docker import auth, errors

TOKEN_USER = "<token>"  # what Docker calls the user of a login that is an OAuth refresh token


def registry_login(host: str) -> tuple[str, str] | None:
    """What `docker login` stored for a registry."""
    with contextlib.suppress(errors.DockerException, OSError):
        found = {key.lower(): value for key, value in (auth.load_config().resolve_authconfig(host) or {}).items()}
        if found.get("identitytoken"):
            return TOKEN_USER, found["identitytoken"]
        if found.get("username"):
            return found["username"], found.get("password", "")
    return None
