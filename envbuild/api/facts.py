"""`catalog`: shows the solver's facts and rules, and learns new releases."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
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
from envbuild.util.versions import Ver, dotted, driver_text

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
    if name in tables:
        return CatalogRows(tables[name](Catalog()))
    return CatalogRows(_builds(Catalog(), name))


def catalog_rules() -> CatalogRules:
    """List the rules, by the names that `ignore_rule` takes."""
    return CatalogRules(all_rules())


def catalog_update(*, dry_run: bool = False, shipped: bool = False, session: Session | None = None) -> CatalogUpdate:
    """Learn new releases from the package index's metadata, without downloading wheels."""
    from envbuild.api.learn import Learner
    from envbuild.api.learned_changes import describe, difference, write_learned
    from envbuild.net.uv import Uv

    with working_in(session) as services:
        http = services.http()
        shipped_facts = read_learned(SHIPPED)
        known: Mapping[str, Any] = shipped_facts if shipped else Catalog().learned
        with services.progress.step("read the index"):
            index_url = Uv(http, Path.cwd()).index_urls[0]
            learned = merge_learned(known, Learner(http, index_url, known).learn())
        changes = describe(known, learned)
        if dry_run or not changes:
            return CatalogUpdate(changes, None)
        path = SHIPPED if shipped else overlay_path()
        write_learned(path, learned if shipped else difference(shipped_facts, learned))
        return CatalogUpdate(changes, path)


def _frameworks(catalog: Catalog) -> Rows:
    """Return a row for each framework, with the span of its releases."""
    rows = []
    for name in frameworks():
        builds = catalog.builds(name)
        releases = [version for version, _ in groupby(build.version for build in builds)]
        rows.append(
            {
                "framework": name,
                "releases": len(releases),
                "builds": len(builds),
                "oldest": str(releases[-1]),
                "newest": str(releases[0]),
            }
        )
    return rows


def _builds(catalog: Catalog, name: str) -> Rows:
    """Return a row for each build of the releases that a text such as "torch" or "torch>=2.6" names."""
    try:
        spec = parse_framework(name)
    except ValueError as error:
        raise InputError(str(error), hint="the other topics are cuda, cudnn and gpus") from None
    rows = [
        {
            "release": f"{build.version} (yanked)" if build.yanked else str(build.version),
            "cuda": f"{dotted(build.cuda)}+" if build.ranges else dotted(build.cuda),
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
    """Return a row for each minor version of CUDA."""
    return [
        {
            "cuda": str(cuda),
            "driver": driver_text(cuda.driver or ()),
            "oldest-driver": driver_text(catalog.driver_floor(cuda) or ()),
            "capabilities": _span(catalog.targets_of(cuda.version)),
            "wheels": cuda.toolkit,
            "sources": catalog.cuda_data["sources"],
        }
        for cuda in map(catalog.cuda, catalog.cuda_minors)
    ]


def _span(versions: Collection[Ver]) -> str:
    return f"{dotted(min(versions))}-{dotted(max(versions))}"


def _cudnns(catalog: Catalog) -> Rows:
    """Return a row for each release of cuDNN."""
    return [
        {
            "cudnn": dotted(cudnn.version),
            "lowest-capability": dotted(cudnn.series.lowest) if cudnn.series else None,
            "wheels-for-cuda": " ".join(map(str, sorted(cudnn.wheels))),
            "sources": {"series": cudnn.series.source} if cudnn.series else {},
        }
        for cudnn in map(catalog.cudnn, catalog.cudnn_releases)
    ]


def _gpus(_: Catalog) -> Rows:
    """Return a row for each GPU model, by compute capability."""
    gpus = sorted(all_gpus(), key=lambda gpu: (gpu.capability, gpu.name))
    return [
        {"gpu": gpu.name, "capability": dotted(gpu.capability), "sources": {"capability": gpu.source}} for gpu in gpus
    ]
