"""`envbuild prune`: free disk."""

from __future__ import annotations

from typing import Annotated

from envbuild import api
from envbuild.api.arguments import MATRIX
from envbuild.cli import options as shared
from envbuild.cli.options import flag, text
from envbuild.cli.output import finish, say
from envbuild.cli.progress import terminal_session
from envbuild.util.files import human_size
from envbuild.util.text import plural


def prune(
    only: Annotated[list[str] | None, text("--only", "GLOB", "Also this project's images of these cells.")] = None,
    everything: Annotated[bool, flag("--all", "Every image, base and download.")] = False,
    file: shared.File = MATRIX,
    dry_run: Annotated[bool, flag("--dry-run", "Say what would go, and remove nothing.")] = False,
    json: shared.Json = False,
) -> None:
    """Remove superseded images, leftovers, and downloads that no image needs. Only what envbuild made."""
    with terminal_session() as session:
        result = api.prune(only=only, all=everything, file=file, dry_run=dry_run, session=session)
    finish(result, json, _show)


def _show(result: api.PruneResult) -> None:
    for name in result.images:
        say(name, "  ")
    for name, why in result.kept.items():
        say(f"{name}: {why}", "kept ")
    leftovers = f", {plural(result.leftovers, 'leftover')} of killed runs" if result.leftovers else ""
    verb = "Would remove" if result.dry_run else "Removed"
    files = f"{plural(len(result.files), 'file')} ({human_size(result.cache_bytes)})"
    say(f"{verb} {plural(len(result.images), 'image')}{leftovers} and {files} of {result.cache}.")
