"""Copies a command's output to the log, and remembers how it ended."""

from __future__ import annotations

import contextlib
import os
import threading

_KEPT_BYTES = 4096
_STDERR = 2


class Relay:
    """A pipe to the log. It keeps the end of what is written to `fd`, which mostly says why a command failed."""

    def __init__(self) -> None:
        reading, self.fd = os.pipe()
        self._end = b""
        self._thread = threading.Thread(target=self._pass_on, args=(reading,), daemon=True)
        self._thread.start()

    def __enter__(self) -> Relay:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self.fd)
        self._thread.join(1)  # something that the command left running may hold the pipe open

    def _pass_on(self, reading: int) -> None:
        """Copy the pipe to stderr until every writer has closed it."""
        with open(reading, "rb", buffering=0) as pipe:
            for chunk in iter(lambda: pipe.read(65536), b""):
                self._end = (self._end + chunk)[-_KEPT_BYTES:]
                with contextlib.suppress(OSError):
                    while chunk:  # not through sys.stderr, whose lock a daemon thread must not hold at exit
                        chunk = chunk[os.write(_STDERR, chunk) :]

    def last_words(self) -> str:
        """Return a sentence that quotes the last line, with a leading space, or "" if nothing was written."""
        lines = self._end.decode(errors="replace").strip().splitlines()
        return f" Its last line was: {lines[-1].strip()[:300]}" if lines else ""
