"""Finds what envbuild made and no longer needs, by the cache's own records and never by a name or label alone."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from envbuild.engine import Engine, ImageInfo
from envbuild.engine.cleanup import Leftovers, find_leftovers, remove_path
from envbuild.errors import MachineError
from envbuild.images.base import BASES
from envbuild.images.blueprint import blueprints_folder, find_blueprint
from envbuild.images.claims import Claims, read_claims
from envbuild.images.loader import Loader
from envbuild.results.cell import selects
from envbuild.suite import cifar
from envbuild.util import liveness
from envbuild.util.cache import cache_dir
from envbuild.util.files import read_record

_OTHER_TAGS = r"envbuild-base:[0-9a-f]{12}|envbuild-(bootstrap|stage):.*"
_HASH = "[0-9a-f]{64}"
# The names that envbuild gives in each of its folders. The cache may have been put among other files.
_HEAVY = {
    "files": _HASH,
    "partial": rf"{_HASH}(\.lock)?",
    "layers": rf"{_HASH}\.tar\.gz",
    "bootstrap": r"[\w.-]+\.tar",
    "sources": r"[0-9a-f]{40}\.(tar|json)",
}
_LIGHT = {
    "layers": rf"{_HASH}\.json|empty\.(json|tar\.gz)",
    "bootstrap": r"[\w.-]+\.json",
    "blueprints": rf"(base-|cell-)?{_HASH}\.json",
    "budgets": rf"{_HASH}\.json",
    "wheel-info": rf"{_HASH}\.json",
    "repodata": r"[0-9a-f]{8}\.(info\.json|json|lock|shards-cache-v\d+)|shards-v\d+",
}
_UNFINISHED = r"\..+\.[0-9a-f]{8}\.partial"


@dataclass
class Pruning:
    leftovers: Leftovers
    images: dict[str, list[str]] = field(default_factory=dict)  # by id, with the tags that go
    records: dict[Path, str | None] = field(default_factory=dict)  # the cache's notes on those, with the id
    files: dict[Path, int] = field(default_factory=dict)  # with their sizes
    kept: dict[str, str] = field(default_factory=dict)  # images that were meant, with what holds them


def find_unneeded(engine: Engine | None, everything: bool, only: Sequence[str], matrix: Path) -> Pruning:
    """Find what can go. `only` names cells of the project in `matrix` whose present images go too.

    Bases stay unless `everything` goes: what apt gave on that day can't be had again.
    """
    if liveness.others():
        raise MachineError("another envbuild is using this cache", hint="run again when it has ended")
    pruning = Pruning(find_leftovers(engine) if engine else Leftovers([], [], liveness.abandoned()))
    own = Loader(engine).folder if engine else None
    staying = [it.stem for it in blueprints_folder().glob("base-*.json")]
    staying += [it.stem for it in (cache_dir() / "images").glob("*/*.json") if it.parent != own]
    claims = read_claims()
    for record, image in _images(engine, own) if engine and own else ():
        ours = _own_tags(image, claims) if image else []
        users = [it.matrix for it in claims if f"sha256:{record.stem}" in it.images and it.matrix.exists()]
        others = [] if everything else [user for user in users if user != matrix.resolve()]
        if image and not everything and _is_current(image, ours, only, is_claimed=bool(users)):
            staying.append(record.stem)
        elif image and engine and (holder := _holder(engine, image, ours, others)):
            pruning.kept[(*ours, image.id)[0]] = holder
            staying.append(record.stem)
        else:
            pruning.records[record] = image.id if image else None
            pruning.images |= {image.id: ours} if image else {}
    needed = set() if everything else _parts_of(staying)
    for folder, pattern in [*_HEAVY.items(), *(_LIGHT.items() if everything else ())]:
        for path in sorted((cache_dir() / folder).glob("*")):
            if re.fullmatch(f"{pattern}|{_UNFINISHED}", path.name) and path.name.partition(".")[0] not in needed:
                pruning.files[path] = _size(path)
    return pruning


def _images(engine: Engine, folder: Path) -> Iterator[tuple[Path, ImageInfo | None]]:
    for record in sorted(folder.glob("*.json")):
        noted = read_record(record)
        yield record, engine.image(noted["id"]) if noted else None


def _own_tags(image: ImageInfo, claims: Sequence[Claims]) -> list[str]:
    """Return the tags that envbuild gave an image, as against any that its user gave it."""
    cell = (image.config.get("Labels") or {}).get("org.envbuild.cell")
    pattern = rf"envbuild(-bisect)?:{re.escape(cell)}(-[0-9a-f]{{12}})?" if cell else _OTHER_TAGS
    of_projects = {f"{name}:{cell}" for project in claims for name in project.names}
    return [tag for tag in image.tags if re.fullmatch(pattern, tag) or tag in of_projects]


def _is_current(image: ImageInfo, tags: Sequence[str], only: Sequence[str], is_claimed: bool) -> bool:
    """Tell whether an image is in use: a project has claimed it, or a tag that moves with its cell is still on it.

    The tag of a project with no name doesn't count, since that names a folder which may be gone.
    """
    labels = image.config.get("Labels") or {}
    if not (cell := labels.get("org.envbuild.cell")):
        return any(tag.startswith(f"{BASES}:") for tag in tags)
    if only and selects(only, cell, labels.get("org.envbuild.framework", "")):
        return False
    return is_claimed or any(tag.endswith(f":{cell}") and not tag.startswith("envbuild-") for tag in tags)


def _holder(engine: Engine, image: ImageInfo, ours: Sequence[str], other_projects: Sequence[Path]) -> str | None:
    """Say what keeps an image that would otherwise go, if anything does."""
    if other_projects:
        return f"{other_projects[0]} uses it"
    if others := [tag for tag in image.tags if tag not in ours]:
        return f"it is also named {others[0]}"
    return "a container uses it" if engine.has_others_containers(image.id) else None


def _parts_of(names: Sequence[str]) -> set[str]:
    needed = {cifar.SHA256}
    for blueprint in filter(None, map(find_blueprint, names)):
        for layer in blueprint.layers:
            needed |= {layer.key, *layer.sources}
    return needed


def _size(path: Path) -> int:
    return sum(it.lstat().st_size for it in (path.rglob("*") if path.is_dir() else [path]))


def prune(engine: Engine | None, pruning: Pruning) -> None:
    if engine:
        pruning.leftovers.remove(engine)
        for image, tags in list(pruning.images.items()):
            try:
                for name in tags or [image]:
                    engine.remove(name)
            except MachineError as error:
                pruning.kept[(*pruning.images.pop(image), image)[0]] = error.why
                pruning.records = {path: it for path, it in pruning.records.items() if it != image}
    for path in (*pruning.leftovers.paths, *pruning.records, *pruning.files):
        remove_path(path)
