"""`envbuild prune`: free disk."""

from __future__ import annotations

from typing import Annotated

from envbuild.cli import options as shared
from envbuild.cli.options import flag, text
from envbuild.cli.output import emit, plural, say
from envbuild.errors import InputError, MachineError


def prune(
    only: Annotated[list[str] | None, text("--only", "GLOB", "Also this project's images of these cells.")] = None,
    everything: Annotated[bool, flag("--all", "Every image, base and download.")] = False,
    file: shared.File = shared.MATRIX,
    dry_run: Annotated[bool, flag("--dry-run", "Say what would go, and remove nothing.")] = False,
    json: shared.Json = False,
) -> None:
    """Remove superseded images, leftovers, and downloads that no image needs. Only what envbuild made."""
    from envbuild import prune as job
    from envbuild.config.project import matrix_file
    from envbuild.engine import Engine
    from envbuild.files import cache_dir, human_size
    from envbuild.progress import Progress

    if only and everything:
        raise InputError("--only and --all contradict each other")
    try:
        engine = Engine()
    except MachineError as error:
        if only:
            raise
        engine = None
        Progress().say(f"Only the cache is looked at: {error.what}.")
    pruning = job.find_unneeded(engine, everything, only or (), matrix_file(file))
    if not dry_run:
        job.prune(engine, pruning)
    images = [(*tags, image)[0] for image, tags in pruning.images.items()]
    files, size = [path for path, size in pruning.files.items() if size], sum(pruning.files.values())
    leftovers = len(pruning.leftovers.containers) + len(pruning.leftovers.images)
    if json:
        listed = {"images": images, "files": list(map(str, files)), "cache_bytes": size, "leftovers": leftovers}
        emit({"dry_run": dry_run, **listed, "kept": pruning.kept})
        return
    for name in images:
        say(name, "  ")
    for name, why in pruning.kept.items():
        say(f"{name}: {why}", "kept ")
    left = f", {plural(leftovers, 'leftover')} of killed runs" * bool(leftovers)
    say(
        f"{'Would remove' if dry_run else 'Removed'} {plural(len(images), 'image')}{left} and "
        f"{plural(len(files), 'file')} ({human_size(size)}) of {cache_dir()}."
    )
