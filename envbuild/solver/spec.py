"""Parses a framework as people name it.

Examples are `torch`, `PyTorch 2.8`, `torch==2.8.0+cu128`, `jax[cuda12]>=0.6` and `cupy-cuda12x`.
Two that share an image are joined by a plus: `torch==2.8.0 + jax`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from envbuild.catalog import frameworks
from envbuild.catalog.model import Framework
from envbuild.errors import did_you_mean
from envbuild.util.versions import Ver, parse_version

_SPEC = re.compile(
    r"(?P<name>[a-z]+(?:[-_](?!cuda)[a-z]+)*)(?:[-_]cuda(?P<major>\d+)x)?\s*(?:\[(?P<extras>[\w\s,-]*)\])?"
    r"\s*(?P<versions>[^+]*?)(?:\+(?P<local>[\w.]+))?"
)
# Matches the plus between two frameworks, but not the one that starts a local version such as +cu128.
_PLUS = re.compile(r"\s+\+\s*|\+\s+|\+(?!cu\d|cuda\d|cpu|rocm|xpu)(?=[a-z]+(?![a-z0-9.]))")
_WITHOUT_OPERATOR = re.compile(r"[-=@:]?\s*v?(?P<version>\d[\w.]*?)(?P<wildcard>\.[x*])?")
_LONGEST_TEXT = 200


@dataclass(frozen=True, eq=False)
class FrameworkSpec:
    """A framework with the releases and the build that are asked for, and any second framework in the same image."""

    framework: Framework
    versions: SpecifierSet = field(default_factory=SpecifierSet)
    variant: Ver = ()  # the CUDA of the build that the name asks for
    partner: FrameworkSpec | None = None

    def __str__(self) -> str:
        if self.partner:
            return f"{replace(self, partner=None)} + {self.partner}"
        name = self.framework.name
        if len(self.variant) == 2:
            return f"{name}{self.versions}+cu{self.variant[0]}{self.variant[1]}"
        if self.variant:
            return f"{name}[cuda{self.variant[0]}]{self.versions}"
        return f"{name}{self.versions}"

    def pinned(self, version: Version | str, partner: Version | str | None = None) -> FrameworkSpec:
        """Return this spec held to one release. `partner` is a release for the second framework."""
        partner_spec = self.partner.pinned(partner) if self.partner and partner else self.partner
        return FrameworkSpec(self.framework, SpecifierSet(f"=={version}"), self.variant, partner_spec)

    @functools.cached_property
    def is_versioned(self) -> bool:
        """Tell whether the spec limits the release at all."""
        return bool(self.versions)

    @functools.cached_property
    def exact(self) -> Version | None:
        """Return the one release that the spec names with `==`, if it does."""
        pins = [part.version for part in self.versions if part.operator == "==" and "*" not in part.version]
        return Version(pins[0]) if pins else None

    @property
    def lowest(self) -> Version | None:
        """Return the first release that would match, whether or not it exists. Without a lower bound there is none."""
        bounds = [part.version.removesuffix(".*") for part in self.versions if part.operator in ("==", ">=", "~=")]
        if not bounds:
            return None
        version = max(map(Version, bounds))
        if str(version) == version.base_version:  # A final release is written with three parts: 2.8 is 2.8.0.
            padded = (*version.release, 0, 0)[: max(3, len(version.release))]
            version = Version(".".join(map(str, padded)))
        return version if self.versions.contains(version, prereleases=True) else None


def framework_names(recipes: Sequence[Framework] = ()) -> dict[str, Framework]:
    """Return the built-in frameworks and these recipes, under each of their names and aliases."""
    by_name = {}
    for framework in (*frameworks().values(), *recipes):
        for name in (framework.name, *framework.data.get("aliases", ())):
            by_name[name] = framework
    return by_name


def parse_frameworks(text: str, recipes: Sequence[Framework] = ()) -> FrameworkSpec:
    """Read one framework or a pair. Of a pair, the one that has the most say in CUDA and cuDNN comes first."""
    specs = [parse_framework(part, recipes) for part in _PLUS.split(text.lower())]
    if len(specs) == 1:
        return specs[0]
    if len(specs) > 2 or specs[0].framework is specs[1].framework:
        raise ValueError(f"{text!r} is not a pair; an image holds one framework, or two different ones")
    first, second = sorted(specs, key=_place_in_pair)
    return replace(first, partner=second)


def _place_in_pair(spec: FrameworkSpec) -> tuple[bool, ...]:
    """Return a sort key that is least for the framework that has the most say in CUDA and cuDNN."""
    framework = spec.framework
    return not framework.uses_cuda, not framework.uses_cudnn, bool(framework.recipe), not framework.has_local_versions


def parse_framework(text: str, recipes: Sequence[Framework] = ()) -> FrameworkSpec:
    """Read a single framework. Raise ValueError, with a message for the user, if the text is not one."""
    if _PLUS.search(text.lower()):
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} names two frameworks, and only one can be named here")
    parts = _SPEC.fullmatch(text.strip().lower()) if len(text) < _LONGEST_TEXT else None
    if not parts:
        raise ValueError(f'{text[:_LONGEST_TEXT]!r} is not a framework; write it like "torch==2.8.0" or "jax"')
    framework = _find_framework(parts["name"].replace("_", "-"), recipes)
    variant = _variant(text, parts)
    if variant and framework.recipe:
        raise ValueError(f"{text!r} names a build, and a recipe has none; the cell's CUDA decides")
    return FrameworkSpec(framework, _versions(text, parts["versions"].strip()), variant)


def _find_framework(name: str, recipes: Sequence[Framework]) -> Framework:
    """Return the framework that has this name or alias, or raise ValueError."""
    known = framework_names(recipes)
    if name not in known:
        listed = ", ".join(dict.fromkeys(framework.name for framework in known.values()))
        advice = did_you_mean(name, known) or f"; choose from {listed}, or write a recipe"
        raise ValueError(f"unknown framework {name!r}{advice}")
    return known[name]


def _variant(text: str, parts: re.Match[str]) -> Ver:
    """Return the CUDA that a spec names with `+cu128`, `-cuda12x` or `[cuda12]`. It is empty if there is none."""
    if local := parts["local"]:
        cuda = re.match(r"cu(?:da)?\d+", local)
        if cuda is None:
            raise ValueError(f"{text!r} is not a CUDA build, and envbuild makes CUDA images; drop '+{local}'")
        return parse_version("cuda", cuda[0])
    if parts["major"]:
        return (int(parts["major"]),)
    if extra := re.search(r"cuda(\d+)", parts["extras"] or ""):
        return (int(extra[1]),)
    return ()


def _versions(text: str, typed: str) -> SpecifierSet:
    """Read `typed`, the part of a spec that limits its releases. `text` is the whole spec, for the error."""
    if typed in ("latest", "==latest", "*"):
        typed = ""
    elif bare := _WITHOUT_OPERATOR.fullmatch(typed):
        # Without an operator, "torch 2.8" means that series. PEP 440's "==2.8" stays exactly 2.8.0.
        typed = f"=={bare['version']}"
        if bare["wildcard"] or re.fullmatch(r"\d+(\.\d+)?", bare["version"]):
            typed += ".*"
    try:
        versions = SpecifierSet(re.sub(r"\.x\b", ".*", typed))
        for part in versions:
            Version(part.version.removesuffix(".*"))
    except (InvalidSpecifier, InvalidVersion):
        raise ValueError(f'{text!r} has no valid version; write it like "torch==2.8.0" or "torch>=2.6"') from None
    return versions


def check_requirement(text: str) -> None:
    """Raise ValueError, with a message for the user, unless the text is a requirement that a lock can hold."""
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        requirement = Requirement(text)
    except (InvalidRequirement, RecursionError):
        message = f'{text[:_LONGEST_TEXT]!r} is not a requirement; write it like "pillow" or "numpy<2"'
        raise ValueError(message) from None
    if requirement.url:
        raise ValueError(f"{requirement.name} is named by address, and a lock holds none; serve it from an index")
