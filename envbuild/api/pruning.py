"""`prune`: frees disk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envbuild.api.arguments import MATRIX, PathLike, Texts, texts
from envbuild.api.session import Session, working_in
from envbuild.config.project import matrix_file
from envbuild.errors import InputError, MachineError
from envbuild.pipeline import unneeded
from envbuild.util.cache import cache_dir


@dataclass(frozen=True, kw_only=True)
class PruneResult:
    """What was removed, or under `dry_run` what would be."""

    dry_run: bool
    images: Sequence[str]
    files: Sequence[Path]
    cache: Path
    cache_bytes: int
    leftovers: int  # containers and images of killed sessions
    kept: Mapping[str, str]  # each image that would have gone, with what holds it
    exit_code = 0

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        return {
            "format": 1,
            "dry_run": self.dry_run,
            "images": list(self.images),
            "files": list(map(str, self.files)),
            "cache_bytes": self.cache_bytes,
            "leftovers": self.leftovers,
            "kept": dict(self.kept),
        }


def prune(
    *,
    only: Texts = None,
    all: bool = False,
    file: PathLike = MATRIX,
    dry_run: bool = False,
    session: Session | None = None,
) -> PruneResult:
    """Remove superseded images, leftovers, and downloads that no image needs. Only what envbuild made is touched."""
    if only and all:
        raise InputError("--only and --all contradict each other")
    with working_in(session) as services:
        try:
            engine = services.engine()
        except MachineError as error:
            if only:
                raise
            engine = None
            services.progress.say(f"Only the cache is looked at: {error.what}.")
        found = unneeded.find_unneeded(engine, all, texts(only), matrix_file(Path(file)))
        if not dry_run:
            unneeded.prune(engine, found)
        return PruneResult(
            dry_run=dry_run,
            images=[tags[0] if tags else image for image, tags in found.images.items()],
            files=[path for path, size in found.files.items() if size],
            cache=cache_dir(),
            cache_bytes=sum(found.files.values()),
            leftovers=len(found.leftovers.containers) + len(found.leftovers.images),
            kept=found.kept,
        )
