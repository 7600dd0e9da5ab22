"""What the commands of one program share, and their clean-up."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from envbuild.errors import as_machine_error
from envbuild.pipeline.services import Services
from envbuild.util.cache import Cache, default_cache_dir, using_cache
from envbuild.util.progress import Progress


class Session:
    """Owns the connection to the engine, the HTTP client, the cache and the scratch files.

    Use it in a `with` block, and pass it to each function as `session`. It serves one call at a time.
    A function that is given none makes one for itself.
    """

    def __init__(
        self, *, cache: str | Path | None = None, progress: Callable[[str], object] | Progress | None = None
    ) -> None:
        """`cache` takes the place of ENVBUILD_CACHE. `progress` gets each line about the work, from any thread."""
        self._cache = Cache(Path(cache).expanduser().absolute() if cache else default_cache_dir())
        self._services = Services(progress if isinstance(progress, Progress) else Progress(progress))

    @property
    def cache(self) -> Path:
        """The folder of downloads, layers and bases."""
        return self._cache.folder

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections and remove the scratch files. Images, downloads and results stay."""
        self._services.close()
        if self._cache.presence:
            self._cache.presence.end()
            self._cache.presence = None


@contextlib.contextmanager
def working_in(session: Session | None) -> Iterator[Services]:
    """Do one command's work in a session, or in one of its own. A full disk and its like become MachineError."""
    with contextlib.ExitStack() as stack:
        session = session or stack.enter_context(Session())
        with using_cache(session._cache), as_machine_error():
            yield session._services
