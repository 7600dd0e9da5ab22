"""A framework's builds: what was learned from its wheels, with the written facts laid over it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.catalog.model import Build, Framework, Index
from envbuild.catalog.nvidia import TOOLKIT, Need, is_exact, lower_bound
from envbuild.catalog.recipe import Release
from envbuild.util.versions import Ver, starts_with, ver

Row = Mapping[str, Any]
_specifier = functools.cache(SpecifierSet)
_VERSION_FACTS = ("cuda", "cudnn", "default-cuda", "default-cudnn", "ptx", "lowest", "highest")
_PLAIN_FACTS = ("ranges", "bundled", "jit", "numpy-abi")


def make_builds(framework: Framework, learned: Row, facts: Sequence[Row]) -> list[Build]:
    """Newest release first, and within a release PyPI's builds first."""
    builds = []
    for text, release in learned.items():
        version = Version(text)
        rows = [row for row in facts if version in _specifier(row.get("releases", ""))]
        for build in _release_builds(framework, version, release):
            build = _with_facts(build, rows)
            if build.cuda:
                builds.append(build)
    builds.sort(key=lambda build: (build.version, build.index is None, build.cuda), reverse=True)
    return [build if build.cubins or build.jit else _with_assumed_cubins(build, builds) for build in builds]


def _with_assumed_cubins(build: Build, builds: Sequence[Build]) -> Build:
    """Not knowing must not count as serving every GPU: borrow, weakly, from the nearest release for that CUDA major."""
    known = [other for other in builds if other.cubins and other.cuda[0] == build.cuda[0]]
    model = next((other for other in known if other.version <= build.version), known[-1] if known else None)
    if model is None:
        return build
    sources = {**build.sources, "cubins": f"assumed from {model.label}"}
    return replace(
        build, cubins=model.cubins, ptx=model.ptx, weak=build.weak | {"cubins"}, sources=sources, assumed=True
    )


def as_assumed(build: Build) -> Build:
    """Mark a build that was learned after the facts were written. Those that cover it are only carried forward."""
    return replace(build, assumed=True, weak=build.weak | {"cubins"})


def _release_builds(framework: Framework, version: Version, release: Row) -> Iterator[Build]:
    common = Build(
        framework,
        version,
        cuda=(),
        requirements=(),
        extras=(),
        yanked=release.get("yanked", False),
        pythons=tuple(map(ver, release["pythons"].split())),
        glibc=ver(release["glibc"]),
        numpy=release.get("numpy", ""),
        sources={"metadata": f"the metadata and file list of {framework.name} {version} on PyPI"},
    )
    for wheel in release["builds"]:
        needs = {name: Need(specifier, wheel.get("hard", False)) for name, specifier in wheel["needs"].items()}
        runtime = wheel["needs"].get("cuda-runtime") or wheel["needs"].get(TOOLKIT, "")
        cuda = lower_bound(runtime) or ((wheel["major"],) if "major" in wheel else ())
        yield replace(
            common,
            cuda=(*cuda, 0)[:2] if cuda else (),
            requirements=_fill(framework.data["requirements"], version, cuda, plugin=wheel.get("plugin", version)),
            extras=_fill(framework.data.get("extras", ()), version, cuda),
            needs=needs,
            ranges=bool(runtime) and not is_exact(runtime),
            cudnn=lower_bound(wheel["needs"].get("cudnn", "")) or (),
            pythons=tuple(map(ver, wheel["pythons"].split())) if "pythons" in wheel else common.pythons,
        )
    index = framework.data.get("index", {})
    for releases, cuda_text, cudnn, *local in index.get("builds", ()):
        if version in _specifier(releases):
            sources = {**common.sources, "cuda": index["source"], "cudnn": index["source"]}
            yield replace(on_own_index(common, ver(cuda_text), *local), cudnn=ver(cudnn), sources=sources)


def on_own_index(build: Build, cuda: Ver, local: str = "") -> Build:
    data = build.framework.data
    index = data["index"]
    name, url = _fill([index["name"], index["url"]], build.version, cuda)
    return replace(
        build,
        cuda=cuda,
        needs={},
        index=Index(name, url, tuple(index["projects"]), index.get("flat", False)),
        requirements=_fill(index["requirements"], build.version, cuda, local=local),
        extras=_fill(data.get("extras", ()), build.version, cuda),
    )


def recipe_build(framework: Framework, release: Release, pythons: Sequence[Ver], cuda: Ver) -> Build:
    """It counts as made for the CUDA of its cell. Whether the release allows that one is for a rule to say."""
    assert framework.recipe
    allowed = tuple(python for python in pythons if release.python is None or python in release.python)
    return Build(
        framework,
        Version(release.version),
        cuda,
        requirements=(),
        extras=(),
        pythons=allowed or tuple(pythons),
        ranges=True,
        jit=True,
        sources={"metadata": framework.recipe.path.name},
        limits=release,
    )


def guess_build(model: Build, version: Version, cuda: Ver) -> Build:
    """A build that the catalog lacks, modelled on a known one."""
    data = model.framework.data
    build = replace(model, version=version, known=False, yanked=False, cudnn=(), default_cudnn=(), bundled=False)
    if cuda and cuda[0] != model.cuda[0]:
        build = replace(build, cuda=(*cuda, 0)[:2], default_cuda=(), needs={}, index=None)
    if build.index and "local" in data["index"]:
        return on_own_index(build, build.cuda)
    return replace(
        build,
        index=None,
        requirements=_fill(data["requirements"], version, build.cuda, plugin=version),
        extras=_fill(data.get("extras", ()), version, build.cuda),
    )


def _fill(templates: Sequence[str], version: Version, cuda: Ver, **more: object) -> tuple[str, ...]:
    major, minor = (*cuda, 0, 0)[:2]
    return tuple(template.format(version=version, major=major, minor=minor, **more) for template in templates)


def _with_facts(build: Build, rows: Sequence[Row]) -> Build:
    changes: dict[str, Any] = {}
    sources, weak = dict(build.sources), set(build.weak)
    for row in rows:
        cuda = changes.get("cuda", build.cuda)
        if row.get("variant") and not any(starts_with(cuda, ver(variant)) for variant in row["variant"]):
            continue
        stated: dict[str, Any] = {key: ver(row[key]) for key in _VERSION_FACTS if key in row}
        stated |= {key: row[key] for key in _PLAIN_FACTS if key in row}
        if "cubins" in row:
            stated["cubins"] = tuple(row["cubins"].split())
        if "pythons" in row:
            stated["pythons"] = tuple(sorted(map(ver, row["pythons"].split())))
        weak = weak - set(stated) | set(row.get("weak", ()))
        sources |= dict.fromkeys([*stated, *row.get("weak", ())], row["source"])
        changes |= {key.replace("-", "_"): value for key, value in stated.items()}
    return replace(build, **changes, sources=sources, weak=frozenset(weak))
