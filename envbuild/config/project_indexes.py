"""Reads the package indexes that a pyproject.toml names, and which packages it sends to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from envbuild.config import pdm, poetry
from envbuild.config.uv_workspace import all_uv_settings
from envbuild.errors import InputError
from envbuild.solver.demands import Origin, PackageIndex
from envbuild.solver.spec import check_requirement

Table = Mapping[str, Any]


def read_indexes(path: Path, document: Table) -> list[PackageIndex]:
    """Return the indexes in which the project looks for any package, under uv, Poetry, PDM, Rye or pixi."""
    indexes = []
    for settings in all_uv_settings(path, document):
        folder = settings.folder
        uv = settings.table
        indexes += [_named_index(row, folder) for row in uv.get("index", ()) if not row.get("explicit")]
        indexes += _pip_style_indexes(uv, folder)
        indexes += _pip_style_indexes(uv.get("pip", {}), folder)
    folder, tool = path.absolute().parent, document.get("tool", {})
    sources = [
        *poetry.searched_sources(tool.get("poetry", {})),
        *pdm.searched_sources(tool.get("pdm", {})),
        *(source for source in tool.get("rye", {}).get("sources", ()) if "url" in source),
    ]
    indexes += [_source_index(source, folder) for source in sources]
    return indexes + _pip_style_indexes(tool.get("pixi", {}).get("pypi-options", {}), folder)


def read_origins(path: Path, document: Table, extras: Sequence[str]) -> list[Origin]:
    """Return what [tool.uv.sources] says, in the project and in its workspace, for these extras or groups."""
    tables = [(settings.folder, settings.table) for settings in all_uv_settings(path, document)]
    indexes: dict[str, PackageIndex] = {}
    sources: dict[str, Any] = {}
    for folder, uv in reversed(tables):
        indexes |= {row["name"]: _named_index(row, folder) for row in uv.get("index", ()) if "name" in row}
        sources |= {canonicalize_name(name): rows for name, rows in uv.get("sources", {}).items()}
    asked = set(map(canonicalize_name, extras))
    origins = []
    for package, rows in sources.items():
        for row in rows if isinstance(rows, list) else [rows]:
            needed_group = row.get("extra") or row.get("group")
            if needed_group and canonicalize_name(needed_group) not in asked:
                continue
            if "index" in row and row["index"] not in indexes:
                what = f"{path} takes {package} from the index {row['index']!r}"
                raise InputError(what, "no [[tool.uv.index]] there has that name")
            requirement = f"{package}; {row['marker']}" if "marker" in row else package
            try:
                check_requirement(requirement)
            except ValueError as error:
                raise InputError(f"the source of {package} in {path} can't be used", str(error)) from None
            origins.append(Origin(requirement, indexes[row["index"]] if "index" in row else None))
    return origins


def read_poetry_and_pdm_origins(path: Path, document: Table) -> list[Origin]:
    """Return the origins of the packages that Poetry or PDM ties to one source."""
    tool = document.get("tool", {})
    tied = [*poetry.tied_packages(path, tool.get("poetry", {})), *pdm.tied_packages(path, tool.get("pdm", {}))]
    origins = []
    for requirement, source in tied:
        try:
            check_requirement(requirement)
        except ValueError as error:
            raise InputError(f"the source of {requirement} in {path} can't be used", str(error)) from None
        origins.append(Origin(requirement, _source_index(source, path.absolute().parent, source.get("name", ""))))
    return origins


def _source_index(source: Table, folder: Path, name: str = "") -> PackageIndex:
    """Return the index that a source of Poetry, PDM or Rye describes."""
    is_flat = source.get("type") in ("find_links", "find-links")
    return PackageIndex(_address(source["url"], folder), name, flat=is_flat)


def _named_index(row: Table, folder: Path) -> PackageIndex:
    is_flat = row.get("format") == "flat"
    return PackageIndex(_address(row["url"], folder), row.get("name", ""), is_flat, bool(row.get("default")))


def _pip_style_indexes(table: Table, folder: Path) -> list[PackageIndex]:
    extra_urls = [*table.get("extra-index-url", ()), *table.get("extra-index-urls", ())]
    indexes = [PackageIndex(_address(url, folder)) for url in extra_urls]
    for link in table.get("find-links", ()):
        place = link if isinstance(link, str) else link.get("url") or link["path"]
        indexes.append(PackageIndex(_address(place, folder), flat=True))
    if "index-url" in table:
        indexes.append(PackageIndex(_address(table["index-url"], folder), default=True))
    return indexes


def _address(place: str, folder: Path) -> str:
    return place.rstrip("/") if "://" in place else (folder / place).resolve().as_uri()
