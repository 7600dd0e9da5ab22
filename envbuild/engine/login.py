"""Reads the registry logins that Docker keeps."""

from __future__ import annotations

import contextlib

from docker import auth, errors

TOKEN_USER = "<token>"  # This is what Docker calls the user of a login that is an OAuth refresh token.


def registry_login(host: str) -> tuple[str, str] | None:
    """Return the user and secret that `docker login` stored for a registry, or None if none can be read."""
    with contextlib.suppress(errors.DockerException, OSError):
        stored = auth.load_config().resolve_authconfig(host) or {}
        # The keys are capitalised if they come from a credential helper, and mostly not if from config.json.
        login = {key.lower(): value for key, value in stored.items()}
        if login.get("identitytoken"):
            return TOKEN_USER, login["identitytoken"]
        if login.get("username"):
            return login["username"], login.get("password", "")
    return None
