"""What each axis of a request could stand for, most wanted first. No rule is applied here."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import groupby

from envbuild.catalog import Catalog
from envbuild.catalog.builds import guess_build, on_own_index
from envbuild.catalog.model import NO_CUDA, Build, Cuda, Cudnn
from envbuild.solver.spec import FrameworkSpec
from envbuild.util.versions import Ver, starts_with


class AxisCandidates:
    def __init__(self, catalog: Catalog, pypi_only: bool) -> None:
        self.catalog, self.pypi_only = catalog, pypi_only
        self.builds = functools.cache(self._builds)
        self.cudas = functools.cache(self._cudas)
        self.cudnns = functools.cache(self._cudnns)
        self.pythons = functools.cache(self._pythons)
        self.partners = functools.cache(self._partners)
        self.releases = functools.cache(self._releases)

    def _releases(self, spec: FrameworkSpec) -> list[list[Build]]:
        """The builds of each matching release, newest release first."""
        builds = self.catalog.builds(spec.framework.name)
        releases = [list(group) for _, group in groupby(builds, lambda build: build.version)]
        if self.pypi_only:
            releases = [[build for build in release if build.index is None] for release in releases]
        return [it for it in releases if it and spec.versions.contains(it[0].version, prereleases=True)]

    def _builds(self, spec: FrameworkSpec, cuda: Ver) -> Sequence[Build]:
        if spec.framework.recipe:
            return self._recipe_builds(spec, cuda)
        releases = self.releases(spec) or self._guessed(spec, cuda)
        if spec.variant:
            named = [[build for build in it if starts_with(build.cuda, spec.variant)] for it in releases]
            releases = [it for it in named if it] or self._guessed_variant(spec, releases)
        if len(cuda) < 2:
            builds = [build for release in releases for build in release]
            return [build for build in builds if starts_with(build.cuda, cuda)] or [it[0] for it in releases]
        # One build per release, and releases compiled for this very CUDA before those that only tolerate it.
        nearest = [nearest_build(release, cuda) for release in releases]
        return sorted(nearest, key=lambda build: not (build.ranges or build.cuda == cuda[:2]))

    def _recipe_builds(self, spec: FrameworkSpec, cuda: Ver) -> list[Build]:
        builds = []
        for release in self.releases(spec):
            if not spec.framework.uses_cuda:
                builds += release
            elif len(cuda) < 2 and (fitting := [it for it in release if starts_with(it.cuda, cuda)]):
                builds += fitting
            else:
                assert release[0].limits
                builds.append(self.catalog.recipe_build(spec.framework, release[0].limits, (*cuda, 0)[:2]))
        return builds

    def _partners(self, spec: FrameworkSpec, cuda: Ver) -> list[Build]:
        """Only the first framework can come from an index of its own."""
        return [build for build in self.builds(spec, cuda[:2]) if build.index is None]

    def _guessed(self, spec: FrameworkSpec, cuda: Ver) -> list[list[Build]]:
        builds = self.catalog.builds(spec.framework.name)
        version = spec.lowest
        if version is None or any(spec.versions.contains(build.version) for build in builds):
            return []
        on_pypi = [build for build in builds if build.index is None]
        before = next((build.version for build in on_pypi if build.version < version), on_pypi[-1].version)
        models = [build for build in on_pypi if build.version == before]
        wanted = spec.variant or cuda
        return [[guess_build(nearest_build(models, wanted) if wanted else models[0], version, wanted)]]

    def _guessed_variant(self, spec: FrameworkSpec, releases: list[list[Build]]) -> list[list[Build]]:
        """`torch==2.16.0+cu134` may well exist although the catalog has not heard of it."""
        if (
            not releases
            or self.pypi_only
            or len(spec.variant) < 2
            or "local" not in spec.framework.data.get("index", {})
        ):
            return []
        model = releases[0][0]
        if model.known and spec.variant < max(build.cuda for build in releases[0]):
            return []
        return [[on_own_index(guess_build(model, model.version, spec.variant), spec.variant)]]

    def _cudas(self, build: Build, typed: Ver, paired: bool = False) -> Sequence[Cuda]:
        if not build.framework.uses_cuda:
            return [NO_CUDA]
        if len(typed) >= 2 or build.limits:
            return [self.catalog.cuda(typed if len(typed) >= 2 else build.cuda)]
        major = (typed or build.cuda)[0]
        minors = [minor for minor in self.catalog.cuda_minors if minor[0] == major]
        if major != build.cuda[0]:
            return [self.catalog.cuda(minors[-1] if minors else (major, 0))]
        default = build.default_cuda or build.cuda
        others = [minor for minor in minors if minor >= build.cuda and minor != default]
        if not (build.ranges or paired):  # another minor only helps where the build's own has no wheels
            others = [minor for minor in others if self.catalog.cuda(minor).toolkit][:1]
            others = [] if self.catalog.cuda(default).toolkit or build.needs or build.bundled else others
        others.sort(key=lambda minor: (minor > default, abs(minor[1] - default[1])))
        return [self.catalog.cuda(minor) for minor in (default, *others)]

    def _cudnns(self, build: Build, cuda_major: int, typed: Ver) -> Sequence[Cudnn | None]:
        if not build.framework.uses_cudnn:
            return [None]
        if build.limits and len(typed) < 2:
            return self._recipe_cudnns(build, cuda_major, typed)
        wanted = build.default_cudnn or build.cudnn
        default = self.catalog.find_cudnn(wanted, cuda_major) if wanted else None
        if len(typed) >= 2:
            own = default and starts_with(default.version, typed) and not build.ranges
            return [default if own else self.catalog.find_cudnn(typed, cuda_major)]
        if default is None or not starts_with(default.version, typed):
            return [self.catalog.find_cudnn(typed, cuda_major) if typed else None]
        newest_patches = {
            version[:2]: version
            for version, wheels in self.catalog.cudnn_releases.items()
            if cuda_major in wheels and version[0] == build.cudnn[0] and version[:2] >= build.cudnn[:2]
        }
        others = [version for version in newest_patches.values() if version != default.version]
        others.sort(key=lambda version: (version < default.version, abs(version[1] - default.version[1])))
        return [default, *([] if build.bundled else map(self.catalog.cudnn, others))]

    def _recipe_cudnns(self, build: Build, cuda_major: int, typed: Ver) -> list[Cudnn]:
        """The newest of each minor that the release allows, newest first."""
        assert build.limits and build.limits.cudnn
        named = [version for version in self.catalog.cudnn_releases if starts_with(version, typed)]
        allowed = [self.catalog.cudnn(version) for version in named if version in build.limits.cudnn]
        ordered = sorted(allowed, key=lambda it: (cuda_major in it.wheels or it.on_conda, it.version))
        newest = sorted({it.version[:2]: it for it in ordered}.values(), key=lambda it: it.version, reverse=True)
        return newest or [self.catalog.find_cudnn(typed, cuda_major)]

    def _pythons(self, build: Build, typed: Ver) -> Sequence[Ver]:
        if len(typed) >= 2:
            return [typed]
        preferred = self.catalog.preferred_python
        usable = [python for python in build.pythons if starts_with(python, typed)] or [(*typed, 0)]
        return sorted(usable, key=lambda python: (python > preferred, abs(python[1] - preferred[1])))


def nearest_build(release: Sequence[Build], cuda: Ver) -> Build:
    """The build for this CUDA, else the newest that runs on it, else the one that misses by least."""
    same_major = [build for build in release if build.cuda[0] == cuda[0]]
    if runs := [build for build in same_major if build.cuda <= cuda[:2]]:
        return max(runs, key=lambda build: build.cuda)
    return min(same_major or release, key=lambda build: (abs(build.cuda[0] - cuda[0]), build.cuda))
