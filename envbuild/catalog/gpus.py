"""Finds GPUs by the names that people type, `nvidia-smi` prints and clouds sell.

A name is reduced to a key by dropping the words that never change the chip (brand, bus, memory size, laptop edition),
and the whole key has to match: an A10 is no A100, and four different GPUs are called RTX 6000.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from envbuild.errors import InputError
from envbuild.util.files import tomllib
from envbuild.util.versions import dotted

_DATA = Path(__file__).parent / "data"
_LONGEST_NAME = 200
_MAJOR_LIMIT = 20  # no compute capability is believed to be this high
_LEAST_SIMILARITY = 0.65  # of a name that is suggested for a misspelt one
_MOST_SUGGESTIONS = 5
_FORMS = 'a model ("A100"), a compute capability ("sm_80" or "8.0") or an instance type ("p4d.24xlarge")'

# These words never tell one chip from another.
_FILLER = frozenset(
    """nvidia geforce tesla grid gpu r tm tensor core generation gen edition laptop mobile notebook embedded with maxq
    design workstation ws sff pcie pci sxm nvl nvlink hbm dgxs ls fhhl ac lc active oem lhr mega vws""".split()  # noqa: SIM905
)
# Matches what describes the board and not the chip: a MIG slice, the memory, the bus or a part number.
_BOARD = re.compile(
    r"\bmig[ -]\d.*|(?<![a-z\d])\d+ ?g(?:i?b)?(?![a-z\d])|(?:sxm|nvl|hbm)\d+e?|max.q|pci.e|(?<=-)pg\d+-\d+$"
)
_VGPU_PROFILE = re.compile(r"(?:-\d)?-\d{1,3}(?:[abcq]|cme)$")
_WORD = re.compile(r"[^\W\d_]+|\d+")
_CAPABILITY = re.compile(
    r"(?:(?:sm|compute|cc)[ _-]?(?P<major>\d\d?)\.?|(?P<dotted_major>\d\d?)\.)(?P<minor>\d)[af]?(?:\+ptx)?"
)


@dataclass(frozen=True)
class Gpu:
    """A model of GPU, or a bare compute capability."""

    name: str
    """Canonical, such as "A100" or "GTX 1080 Ti"; "sm_80" for a bare capability."""
    capability: tuple[int, int]
    source: str
    datacenter: bool | None = None
    """Whether it qualifies for forward compatibility; None for a bare capability."""
    count: int = 1
    """How many an instance type has."""
    arm: bool = False
    """Only ever attached to an Arm host."""
    weak: bool = False
    """The capability is unverified."""
    last_driver: int | None = None
    """The last driver branch, where this model stops earlier than its architecture. Unverified."""

    @property
    def is_bare_capability(self) -> bool:
        """Tell whether this stands for any GPU of a compute capability, and not for one model."""
        return self.name.startswith("sm_")


def find_gpu(text: str, extra: Sequence[Gpu] = ()) -> Gpu:
    """Return the GPU that a model name, compute capability or instance type stands for, or raise InputError.

    `extra` holds GPUs that the user has described. They win over the catalog's.
    """
    typed = _normalised(text)
    if not typed or len(typed) > _LONGEST_NAME:
        problem = "too long" if typed else "empty"
        raise InputError(f"the GPU's name is {problem}", hint=f"give {_FORMS}")
    if users_gpu := _find_among(typed, extra):
        return users_gpu
    if match := _CAPABILITY.fullmatch(typed):
        capability = (int(match["major"] or match["dotted_major"]), int(match["minor"]))
        return _bare_capability(text.strip(), capability, extra)
    if model := _find_model(text.strip(), typed):
        return _find_among(model.name.casefold(), extra) or model
    if instance := _instances().get(_instance_key(typed)):
        model = find_gpu(instance.gpu, extra)
        return replace(model, count=instance.gpus, source=f"{model.source}; {instance.source}")
    hint = f"give {_FORMS}"
    if similar := _similar_names(typed, extra):
        hint = f"did you mean {_either(similar)}? Otherwise {hint}"
    reason = "the catalog has no NVIDIA model or instance type of that name"
    raise InputError(f"unknown GPU {text.strip()!r}", reason, hint)


def all_gpus() -> list[Gpu]:
    """List every model in the catalog, oldest architecture first."""
    return list(_models().values())


def _normalised(name: str) -> str:
    """Return a name in lower case, with single spaces."""
    return " ".join(name.casefold().split())


def _find_among(typed: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """Return the one of these GPUs that has this name, or else this name's key. Raise InputError if several have."""
    for gpu in gpus:
        if _normalised(gpu.name) == typed:
            return gpu
    key = _key(typed)
    alike = list(dict.fromkeys(gpu for gpu in gpus if key and _key(gpu.name) == key))
    if len(alike) > 1:
        raise _ambiguous(typed, alike)
    return alike[0] if alike else None


def _bare_capability(text: str, capability: tuple[int, int], extra: Sequence[Gpu]) -> Gpu:
    """Return a Gpu for a compute capability that exists or is newer than the catalog, or else raise InputError."""
    facts = _load("gpus")
    known = [_parse_capability(value) for value in facts["capabilities"]["known"].split()]
    major, minor = capability
    name = f"sm_{major}{minor}"
    if capability in known:
        return Gpu(name, capability, facts["sources"][facts["capabilities"]["source"]])
    for gpu in extra:
        if gpu.capability == capability:
            return Gpu(name, capability, gpu.source)
    newest_major, _ = max(known)
    if newest_major < major < _MAJOR_LIMIT:
        return Gpu(name, capability, "newer than the catalog", weak=True)
    same_major = [other for other in known if other[0] == major]
    suggestions = [dotted(other) for other in same_major or known]
    raise InputError(
        f"unknown GPU {text!r}",
        f"no GPU has compute capability {major}.{minor}, and a compute capability is not a CUDA version",
        f"did you mean {_either(suggestions)}?",
    )


def _find_model(text: str, typed: str) -> Gpu | None:
    """Return the catalog's model of this name, alias or short name. Raise InputError if the name is ambiguous.

    `typed` is the normalised form of `text`, which is only for the error.
    """
    without_profile = _VGPU_PROFILE.sub("", typed)
    key = _key(without_profile)
    if without_profile != typed and key in _other_spellings("virtual"):
        return _other_spellings("virtual")[key]
    # People put "Quadro" before workstation cards that NVIDIA no longer calls so.
    for wanted in dict.fromkeys((key, key.removeprefix("quadro"))):
        if model := _models_by_key().get(wanted) or _other_spellings("aliases").get(wanted):
            return model
        meant = _short_names().meant.get(wanted, [])
        candidates = meant + _short_names().confusable.get(wanted, [])
        if len(candidates) > 1:
            raise _ambiguous(text, candidates)
        if meant:
            return meant[0]
    return None


def _key(name: str) -> str:
    """Reduce a name to the words that tell its chip, so that "NVIDIA A100-SXM4-80GB" is "a100"."""
    words = _WORD.findall(_BOARD.sub(" ", name.casefold().replace("_", " ")))
    return "".join(word for word in words if word not in _FILLER)


def _parse_capability(text: str) -> tuple[int, int]:
    major, minor = text.split(".")
    return int(major), int(minor)


@cache
def _load(name: str) -> dict[str, Any]:
    """Read one of the catalog's TOML files."""
    return tomllib.loads((_DATA / f"{name}.toml").read_text(encoding="utf-8"))


@cache
def _models() -> dict[str, Gpu]:
    """Return the catalog's models by their canonical names."""
    facts = _load("gpus")
    models = {}
    for group in facts["models"]:
        for name in group["names"].split(", "):
            models[name] = Gpu(
                name,
                _parse_capability(group["cc"]),
                facts["sources"][group["source"]],
                datacenter=group.get("datacenter", False),
                arm=group.get("arm", False),
                weak=group.get("weak", False),
                last_driver=group.get("last_driver"),
            )
    return models


@cache
def _models_by_key() -> dict[str, Gpu]:
    return {_key(name): gpu for name, gpu in _models().items()}


@cache
def _other_spellings(table: str) -> dict[str, Gpu]:
    """Return the models by the keys of the other names that one table of gpus.toml gives them."""
    by_key = {}
    for name, spellings in _load("gpus")[table].items():
        for spelling in spellings.split(", "):
            by_key[_key(spelling)] = _models()[name]
    return by_key


class _ShortNames(NamedTuple):
    """The models that go with each shortened key."""

    meant: dict[str, list[Gpu]]  # those that it can mean, as "4090" means an RTX 4090
    confusable: dict[str, list[Gpu]]  # those that it could only be mistaken for, as "RTX 6000" for an RTX A6000


@cache
def _short_names() -> _ShortNames:
    """Index the catalog's models by the shortened names that people use."""
    names = _ShortNames(meant={}, confusable={})
    for key, gpu in _models_by_key().items():
        short_keys = _short_keys(key, gpu)
        for short_key in short_keys:
            names.meant.setdefault(short_key, []).append(gpu)
        for short_key in _mistaken_keys(gpu) - short_keys:
            names.confusable.setdefault(short_key, []).append(gpu)
    return names


def _short_keys(key: str, gpu: Gpu) -> set[str]:
    """Return a model's key with and without its series, its architecture and any part in parentheses."""
    without_parentheses = _key(gpu.name.partition("(")[0])
    forms = {key, without_parentheses, key.removesuffix("ada"), key.replace("blackwell", "")}
    return {short_key for form in forms for short_key in _without_series(form)}


def _mistaken_keys(gpu: Gpu) -> set[str]:
    """Return the keys that people may type for a model although they don't name it."""
    if gpu.name.startswith(("RTX A", "RTX PRO")) and not gpu.datacenter:
        number = next(word for word in _WORD.findall(gpu.name) if word.isdigit())
        return {number, f"rtx{number}"}
    return {"titan"} if "TITAN" in gpu.name else set()


def _without_series(key: str) -> Iterator[str]:
    """Yield a key, and then what is left as each leading series is dropped: quadrortx6000, rtx6000, 6000."""
    yield key
    for series in ("quadro", "jetson", "rtx", "gtx", "gt"):
        if key.startswith(series):
            key = key.removeprefix(series)
            yield key


class _Instance(NamedTuple):
    """A cloud's instance type, with the model and the number of its GPUs."""

    name: str
    gpu: str
    gpus: int
    source: str


def _instance_key(name: str) -> str:
    """Reduce an instance type to a key, without the prefixes and suffixes that don't change the machine."""
    return name.casefold().replace(" ", "_").removeprefix("ml.").removeprefix("standard_").removesuffix("_promo")


@cache
def _instances() -> dict[str, _Instance]:
    """Return the catalog's instance types by their keys."""
    facts = _load("instances")
    instances = {}
    for family in facts["families"]:
        source = facts["sources"][family["source"]]
        for count, sizes in family["gpus"].items():
            for size in sizes.split():
                name = family["type"].replace("*", size)
                instances[_instance_key(name)] = _Instance(name, family["gpu"], int(count), source)
    return instances


def _similar_names(typed: str, extra: Sequence[Gpu]) -> list[str]:
    """List what an unknown name may have meant: the instance types of that family, then the names most like it."""
    import difflib

    model_names = {key: gpus[0].name for key, gpus in _short_names().meant.items() if len(gpus) == 1}
    model_names |= {_key(gpu.name): gpu.name for gpu in extra}
    instance_names = {key: instance.name for key, instance in _instances().items()}
    similarities = []
    for typed_key, names in ((_key(typed), model_names), (_instance_key(typed), instance_names)):
        for key, name in names.items():
            similarities.append((difflib.SequenceMatcher(None, typed_key, key).ratio(), name))
    similarities.sort(key=itemgetter(0), reverse=True)
    similar = [name for similarity, name in similarities if similarity >= _LEAST_SIMILARITY]
    family = [name for key, name in instance_names.items() if re.split("[.-]", key)[0] == _instance_key(typed)]
    return list(dict.fromkeys(family + similar))[:_MOST_SUGGESTIONS]


def _ambiguous(text: str, candidates: Sequence[Gpu]) -> InputError:
    """Return the error for a name that several GPUs could have."""
    choices = []
    for gpu in sorted(candidates, key=lambda gpu: gpu.capability):
        major, minor = gpu.capability
        choices.append(f"{gpu.name} (sm_{major}{minor})")
    return InputError(f"ambiguous GPU {text!r}", f"it could be {_either(choices)}", "give the full name")


def _either(choices: Sequence[str]) -> str:
    """Join choices as in "a, b or c"."""
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last
