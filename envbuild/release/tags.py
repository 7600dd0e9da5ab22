"""The names of a published image, and when a moving one may move."""

from __future__ import annotations

import re
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from envbuild.results.cell import CellResult, Level, Order, order_of
from envbuild.solver.cell_id import CELL_ID_PATTERN
from envbuild.util.text import short_digest
from envbuild.util.versions import ver

_VERIFIED = "-verified"
_IMMUTABLE = re.compile(rf"(?P<id>{CELL_ID_PATTERN})-[0-9a-f]{{12}}(?:{_VERIFIED})?")


def level_of(tag: str) -> Level:
    return "verified" if tag.endswith(_VERIFIED) else "certified"


def at_level(tag: str, level: Level) -> str:
    return tag + _VERIFIED * (level == "verified")


def immutable_tag(row: CellResult, level: Level) -> str:
    return at_level(f"{row.id}-{short_digest(row.config_digest or '')}", level)


def revocation_tag(config_digest: str) -> str:
    """Return the tag of an image's revocation.

    Without the referrers API, a registry lists all attachments under one tag, which a publish could write over.
    """
    return config_digest.replace(":", "-") + ".revoked"


def staged_tag(cell_id: str, recipe: str) -> str:
    """By the recipe, so that a host with another lock finds nothing rather than the wrong image."""
    return f"{cell_id}-{recipe[:12]}-staged"


@dataclass(frozen=True)
class ParsedTag:
    """What an immutable tag says by itself."""

    tag: str
    id: str
    framework: str
    version: str
    variant: str | None
    cuda: str | None
    cudnn: str | None
    python: str

    @property
    def order(self) -> Order:
        return order_of(self.version, self.cuda, self.cudnn, self.python)


def parse_tag(tag: str) -> ParsedTag | None:
    if (found := _IMMUTABLE.fullmatch(tag)) is None:
        return None
    try:
        Version(found["version"])
    except InvalidVersion:
        return None
    return ParsedTag(tag, **found.groupdict())


def moving_tags(cell: CellResult | ParsedTag, level: Level) -> list[str]:
    """A cell with an unusual build, extra axes or no CUDA has its id alone."""
    name, (version, cuda, _, python) = cell.framework, cell.order
    series, tags = f"{name}{version.major}.{version.minor}-cu{cuda[0]}", [cell.id]
    if cell.id.startswith(f"{name}{cell.version}-cu") and cell.id.endswith(f"-py{cell.python}"):
        tags += [f"{series}-py{'.'.join(map(str, python[:2]))}", series, f"{name}-cu{cuda[0]}"]
    return [at_level(tag, level) for tag in tags[: 1 if version.is_prerelease else None]]


def lost_architectures(old: CellResult, new: CellResult, level: Level) -> list[str]:
    """Those that the old image can run on and the new can't, or that only the old one was certified on."""

    def tested(row: CellResult) -> set[str]:
        return {run.capability for run in row.passes("certified") if run.capability and level == "certified"}

    lost = set(old.architectures) - {*new.architectures, *tested(new)} | tested(old) - tested(new)
    return sorted(lost, key=ver)


def objection(holder: CellResult | None, row: CellResult, level: Level) -> str | None:
    """Why a moving tag may not go from its holder to this image."""
    if untested := row.untested(level):
        return f"{row.id} has not passed on {'; '.join(untested)} yet"
    if holder is None:
        return None
    if row.order < holder.order:
        return f"it is on the newer {holder.id}"
    if row.order == holder.order and _first_run(row) < _first_run(holder):
        return f"it is on a later build of {holder.id}"
    if lost := lost_architectures(holder, row, level):
        return f"it would lose compute capability {', '.join(lost)}, which {holder.id} has"
    return None


def _first_run(row: CellResult) -> str:
    return min((run.finished or "" for run in row.runs), default="")
