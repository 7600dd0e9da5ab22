"""The folder that holds downloads, layers and bases, and which such folder the present call is using."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class SignOfLife(Protocol):
    """What shows to other processes that a session is using a cache. `util.liveness` makes these."""

    name: str
    scratch: Path

    def end(self) -> None:
        """Remove the sign, and the session's scratch folder."""


@dataclass(eq=False)
class Cache:
    """One session's use of a cache folder."""

    folder: Path
    presence: SignOfLife | None = None  # set once the session has made something that others could remove


_active: ContextVar[Cache] = ContextVar("cache")
_outside_a_session = functools.cache(Cache)


def default_cache_dir() -> Path:
    """Return the folder that the environment names."""
    if named := os.environ.get("ENVBUILD_CACHE"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envbuild"


def active_cache() -> Cache:
    """Return the cache of the session that is making this call."""
    return _active.get(None) or _outside_a_session(default_cache_dir())


def cache_dir() -> Path:
    """Return the folder of the active cache."""
    return active_cache().folder


@contextlib.contextmanager
def using_cache(cache: Cache) -> Iterator[None]:
    """Make a cache the active one inside the block, on this thread alone."""
    token = _active.set(cache)
    try:
        yield
    finally:
        _active.reset(token)


def use_on_this_thread(cache: Cache) -> None:
    """Make a cache the active one for the whole life of a worker thread."""
    _active.set(cache)
