"""A framework as people name it: `torch`, `PyTorch 2.8`, `torch==2.8.0+cu128`, `jax[cuda12]>=0.6`, `cupy-cuda12x`.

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
_PLUS = re.compile(r"\s+\+\s*|\+\s+|\+(?!cu\d|cuda\d|cpu|rocm|xpu)(?=[a-z]+(?![a-z0-9.]))")


@dataclass(frozen=True, eq=False)
class FrameworkSpec:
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
        return f"{name}[cuda{self.variant[0]}]{self.versions}" if self.variant else f"{name}{self.versions}"

    def pinned(self, version: Version | str, partner: Version | str | None = None) -> FrameworkSpec:
        other = self.partner.pinned(partner) if self.partner and partner else self.partner
        return FrameworkSpec(self.framework, SpecifierSet(f"=={version}"), self.variant, other)

    @functools.cached_property
    def is_versioned(self) -> bool:
        return bool(self.versions)

    @functools.cached_property
    def exact(self) -> Version | None:
        pins = [part.version for part in self.versions if part.operator == "==" and "*" not in part.version]
        return Version(pins[0]) if pins else None

    @property
    def lowest(self) -> Version | None:
        """The first release that would match, for a range that the catalog knows nothing in."""
        bounds = [part.version.removesuffix(".*") for part in self.versions if part.operator in ("==", ">=", "~=")]
        if not bounds:
            return None
        version = max(map(Version, bounds))
        if str(version) == version.base_version:
            version = Version(".".join(map(str, (*version.release, 0, 0)[: max(3, len(version.release))])))
        return version if self.versions.contains(version, prereleases=True) else None


def framework_names(recipes: Sequence[Framework] = ()) -> dict[str, Framework]:
    return {alias: it for it in (*frameworks().values(), *recipes) for alias in (it.name, *it.data.get("aliases", ()))}


def parse_frameworks(text: str, recipes: Sequence[Framework] = ()) -> FrameworkSpec:
    """One, or a pair. Of a pair, the one that has the most say in CUDA and cuDNN comes first."""
    specs = [parse_framework(part, recipes) for part in _PLUS.split(text.lower())]
    if len(specs) == 1:
        return specs[0]
    if len(specs) > 2 or specs[0].framework is specs[1].framework:
        raise ValueError(f"{text!r} is not a pair; an image holds one framework, or two different ones")

    def rank(spec: FrameworkSpec) -> tuple[bool, ...]:
        it = spec.framework
        return not it.uses_cuda, not it.uses_cudnn, bool(it.recipe), "local" not in it.data.get("index", {})

    first, second = sorted(specs, key=rank)
    return replace(first, partner=second)


def parse_framework(text: str, recipes: Sequence[Framework] = ()) -> FrameworkSpec:
    """Raises ValueError with a message for the user."""
    if _PLUS.search(text.lower()):
        raise ValueError(f"{text[:200]!r} names two frameworks, and only one can be named here")
    known = framework_names(recipes)
    found = _SPEC.fullmatch(text.strip().lower()) if len(text) < 200 else None
    if not found:
        raise ValueError(f'{text[:200]!r} is not a framework; write it like "torch==2.8.0" or "jax"')
    name = found["name"].replace("_", "-")
    if name not in known:
        listed = ", ".join(dict.fromkeys(it.name for it in known.values()))
        raise ValueError(
            f"unknown framework {name!r}{did_you_mean(name, known) or f'; choose from {listed}, or write a recipe'}"
        )
    extra = re.search(r"cuda(\d+)", found["extras"] or "")
    major = found["major"] or (extra and extra[1])
    variant: Ver = (int(major),) if major else ()
    if local := found["local"]:
        if not (cuda := re.match(r"cu(?:da)?\d+", local)):
            raise ValueError(f"{text!r} is not a CUDA build, and envbuild makes CUDA images; drop '+{local}'")
        variant = parse_version("cuda", cuda[0])
    if variant and known[name].recipe:
        raise ValueError(f"{text!r} names a build, and a recipe has none; the cell's CUDA decides")
    return FrameworkSpec(known[name], _versions(text, found["versions"].strip()), variant)


def _versions(text: str, typed: str) -> SpecifierSet:
    if typed in ("latest", "==latest", "*"):
        typed = ""
    elif bare := re.fullmatch(r"[-=@:]?\s*v?(\d[\w.]*?)(\.[x*])?", typed):
        # Without an operator, "torch 2.8" means that series. PEP 440's "==2.8" stays exactly 2.8.0.
        typed = f"=={bare[1]}" + (".*" if bare[2] or re.fullmatch(r"\d+(\.\d+)?", bare[1]) else "")
    try:
        versions = SpecifierSet(re.sub(r"\.x\b", ".*", typed))
        for part in versions:
            Version(part.version.removesuffix(".*"))
    except (InvalidSpecifier, InvalidVersion):
        raise ValueError(f'{text!r} has no valid version; write it like "torch==2.8.0" or "torch>=2.6"') from None
    return versions


def check_requirement(text: str) -> None:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        requirement = Requirement(text)
    except (InvalidRequirement, RecursionError):
        raise ValueError(f'{text[:200]!r} is not a requirement; write it like "pillow" or "numpy<2"') from None
    if requirement.url:
        raise ValueError(f"{requirement.name} is named by address, and a lock holds none; serve it from an index")
