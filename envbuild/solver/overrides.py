"""Which settings apply to a stack. Equal ones give the same ImageSettings, since the rules cache by its identity."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from envbuild.catalog.model import Build, Cuda, Cudnn
from envbuild.catalog.recipe import Axis, Settings
from envbuild.solver.image import ImageSettings, filled, has_placeholders, layered
from envbuild.solver.selector import Selector
from envbuild.util.versions import Ver

Parts = tuple[Build, Cuda, Cudnn | None, Ver]
Values = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Override:
    when: Selector
    settings: Settings


class SettingsByStack:
    def __init__(self, image: ImageSettings, overrides: Sequence[Override], axes: Mapping[str, Axis]) -> None:
        self._settings, self._overrides, self._axes = image.settings, overrides, axes
        layers = [self._settings, *(override.settings for override in overrides)]
        self._fills = any(map(has_placeholders, layers))
        self.vary = bool(overrides) or self._fills  # with a build's CUDA, cuDNN or Python
        self._tests = [
            [functools.cache(override.when.test(name)) for name in ("build", "cuda", "cudnn", "python")]
            for override in overrides
        ]
        self._made = functools.cache(self._make)
        self._plain = layered([self._settings])

    def of(self, parts: Parts, axes: Values, partner: Build | None) -> ImageSettings:
        build, cuda, cudnn, python = parts
        particular = self._fills or axes or partner or build.limits
        if not (particular or self._overrides):
            return self._plain
        matches = [
            (builds(build) or builds(partner))
            and cudas(cuda)
            and cudnns(cudnn)
            and pythons(python)
            and (not override.when.axes or override.when.takes_axes(dict(axes)))
            for override, (builds, cudas, cudnns, pythons) in zip(self._overrides, self._tests, strict=True)
        ]
        return self._made(tuple(matches), axes, partner, *((build, cuda) if particular else ()))

    def _make(
        self,
        matches: tuple[bool, ...],
        axes: Values,
        partner: Build | None,
        build: Build | None = None,
        cuda: Cuda | None = None,
    ) -> ImageSettings:
        """Recipes first, so that the matrix can change them. The axes last, since the cell's id names them."""
        major, minor = (*(cuda.version if cuda else ()), 0, 0)[:2]

        def fill(settings: Settings, about: Build | None, **more: str) -> Settings:
            return filled(
                settings, {"version": about and about.version, "cuda_major": major, "cuda_minor": minor, **more}
            )

        layers = [fill(part, it) for it in (build, partner) if it and it.limits for part in it.limits.settings]
        layers.append(fill(self._settings, build))
        layers += [fill(it.settings, build) for it, matched in zip(self._overrides, matches, strict=True) if matched]
        layers += [fill(self._axes[name].settings, build, value=value) for name, value in axes]
        return layered(
            [*layers, {"axes": tuple((self._axes[name], value) for name, value in axes), "partner": partner}]
        )
