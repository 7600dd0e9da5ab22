"""`catalog`: shows the solver's facts and rules, and learns new releases."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from envbuild.api.session import Session, working_in
from envbuild.catalog import SHIPPED, Catalog, frameworks, merge_learned, overlay_path, read_learned
from envbuild.catalog.gpus import all_gpus
from envbuild.errors import InputError
from envbuild.solver.judge import all_rules
from envbuild.solver.rules import Rule
from envbuild.solver.spec import parse_framework
from envbuild.util.versions import dotted, driver_text

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class CatalogRows:
    """A table of facts. Its columns depend on the topic."""

    rows: Rows
    exit_code = 0

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        return {"format": 1, "rows": self.rows}


@dataclass(frozen=True)
class CatalogRules:
    """The solver's rules."""

    rules: Sequence[Rule]
    exit_code = 0

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        rules = [{"name": rule.name, "axis": rule.axis, "summary": rule.summary} for rule in self.rules]
        return {"format": 1, "rules": rules}


@dataclass(frozen=True)
class CatalogUpdate:
    """What the index has that the catalog lacked, and the file that it was written to, if any."""

    changes: Sequence[str]
    file: Path | None
    exit_code = 0

    def json(self) -> dict[str, Any]:
        """Return the command's JSON document."""
        return {"format": 1, "changes": list(self.changes), "file": str(self.file) if self.file else None}


def catalog_show(topic: str | None = None) -> CatalogRows:
    """List what the catalog knows of a framework, "cuda", "cudnn" or "gpus". With no topic, give an overview."""
    tables = {"": _frameworks, "cuda": _cudas, "cudnn": _cudnns, "gpus": _gpus, "gpu": _gpus}
    name = (topic or "").lower()
    return CatalogRows(tables[name](Catalog()) if name in tables else _builds(Catalog(), name))


def catalog_rules() -> CatalogRules:
    """List the rules, by the names that `ignore_rule` takes."""
    return CatalogRules(all_rules())


def catalog_update(*, dry_run: bool = False, shipped: bool = False, session: Session | None = None) -> CatalogUpdate:
    """Learn new releases from the package index's metadata, without downloading wheels."""
    from envbuild.api.learn import Learner, describe, difference, write_learned
    from envbuild.net.uv import Uv

    with working_in(session) as services:
        http, own = services.http(), read_learned(SHIPPED)
        known: Mapping[str, Any] = own if shipped else Catalog().learned
        with services.progress.step("read the index"):
            learned = merge_learned(known, Learner(http, Uv(http, Path.cwd()).index_urls[0], known).learn())
        changes = describe(known, learned)
        if dry_run or not changes:
            return CatalogUpdate(changes, None)
        path = SHIPPED if shipped else overlay_path()
        write_learned(path, learned if shipped else difference(own, learned))
        return CatalogUpdate(changes, path)


def _frameworks(catalog: Catalog) -> Rows:
    rows = []
    for name in frameworks():
        builds = catalog.builds(name)
        releases = [version for version, _ in groupby(build.version for build in builds)]
        span = {"oldest": str(releases[-1]), "newest": str(releases[0])}
        rows.append({"framework": name, "releases": len(releases), "builds": len(builds), **span})
    return rows


def _builds(catalog: Catalog, name: str) -> Rows:
    try:
        spec = parse_framework(name)
    except ValueError as error:
        raise InputError(str(error), hint="the other topics are cuda, cudnn and gpus") from None
    rows = [
        {
            "release": f"{build.version}{' (yanked)' * build.yanked}",
            "cuda": dotted(build.cuda) + "+" * build.ranges,
            "cudnn": dotted(build.cudnn[:3]),
            "python": f"{dotted(build.pythons[0])}-{dotted(build.pythons[-1])}",
            "index": build.index.name if build.index else "pypi",
            "cubins": " ".join(build.cubins),
            "ptx": dotted(build.ptx or ()),
            "sources": dict(build.sources),
        }
        for build in catalog.builds(spec.framework.name)
        if spec.versions.contains(build.version)
    ]
    if not rows:
        raise InputError(f"the catalog has no release of {spec}", hint="envbuild catalog update")
    return rows


def _cudas(catalog: Catalog) -> Rows:
    return [
        {
            "cuda": str(cuda),
            "driver": driver_text(cuda.driver or ()),
            "oldest-driver": driver_text(catalog.driver_floor(cuda) or ()),
            "capabilities": "-".join(dotted(end(catalog.targets_of(cuda.version))) for end in (min, max)),
            "wheels": cuda.toolkit,
            "sources": catalog.cuda_data["sources"],
        }
        for cuda in map(catalog.cuda, catalog.cuda_minors)
    ]


def _cudnns(catalog: Catalog) -> Rows:
    return [
        {
            "cudnn": dotted(cudnn.version),
            "lowest-capability": cudnn.series and dotted(cudnn.series.lowest),
            "wheels-for-cuda": " ".join(map(str, sorted(cudnn.wheels))),
            "sources": {"series": cudnn.series.source} if cudnn.series else {},
        }
        for cudnn in map(catalog.cudnn, catalog.cudnn_releases)
    ]


def _gpus(_: Catalog) -> Rows:
    gpus = sorted(all_gpus(), key=lambda gpu: (gpu.capability, gpu.name))
    return [{"gpu": it.name, "capability": dotted(it.capability), "sources": {"capability": it.source}} for it in gpus]
