"""Shows on stderr what a command is doing."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from envbuild.api.session import Session
from envbuild.util.progress import Advance, Progress

if TYPE_CHECKING:
    import rich.progress


class TerminalProgress(Progress):
    """Draws bars at a terminal, and prints plain lines anywhere else. The bars last as long as its `with` block."""

    def __init__(self) -> None:
        super().__init__(self._print)
        self._bars: rich.progress.Progress | None = None

    def __enter__(self) -> TerminalProgress:
        if sys.stderr.isatty() and not os.environ.get("CI") and os.environ.get("TERM") != "dumb":
            from rich import progress
            from rich.console import Console
            from rich.table import Column

            self._bars = progress.Progress(
                progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
                progress.BarColumn(bar_width=14),
                progress.TaskProgressColumn(),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                expand=True,
                redirect_stdout=False,
                refresh_per_second=4,
            )
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars:
            self._bars.stop()
            self._bars = None

    def _print(self, text: str) -> None:
        """Print a line on stderr, above any bars."""
        if self._bars:
            self._bars.console.print(text, markup=False, highlight=False, emoji=False)
        else:
            print(text, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def step(self, title: str, total: int | None = None, quiet: bool = False) -> Iterator[Advance]:
        """Show a bar for as long as a piece of work lasts, or else report it in plain lines."""
        bars = self._bars
        if bars is None:
            with super().step(title, total, quiet) as advance:
                yield advance
            return
        task = bars.add_task(title, total=total)
        try:
            yield lambda count: bars.advance(task, count)
        finally:
            bars.remove_task(task)


@contextlib.contextmanager
def terminal_session() -> Iterator[Session]:
    """Yield a session that shows its progress on stderr. The bars are gone before the command prints its result."""
    with TerminalProgress() as progress, Session(progress=progress) as session:
        yield session
