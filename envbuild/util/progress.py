"""How library code tells its caller what is going on. It prints nothing itself."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

Advance = Callable[[int], None]


class Progress:
    """Passes each line to a callback, one at a time and from any thread. With no callback it is silent."""

    def __init__(self, on_line: Callable[[str], object] | None = None) -> None:
        self._on_line = on_line
        self._writing = threading.Lock()

    def say(self, text: str) -> None:
        """Report one line."""
        if self._on_line:
            with self._writing:
                self._on_line(text)

    @contextlib.contextmanager
    def step(self, title: str, total: int | None = None, quiet: bool = False) -> Iterator[Advance]:
        """Report a piece of work, and yield a function that counts towards its `total`.

        A quiet step is worth a progress bar, but no line in a log.
        """
        started = time.monotonic()
        if not quiet:
            self.say(f"{title} ...")
        yield lambda count: None
        seconds = time.monotonic() - started
        if not quiet and seconds >= 10:
            self.say(f"{title}: {seconds:.0f} s")
