"""GPUs by the names that people type, `nvidia-smi` prints and clouds sell.

A name is reduced to a key by dropping the words that never change the chip (brand, bus, memory size, laptop edition),
and the whole key has to match: an A10 is no A100, and four different GPUs are called RTX 6000.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from envbuild.errors import InputError
from envbuild.util.files import tomllib

_DATA = Path(__file__).parent / "data"
_LONGEST_NAME = 200
_MAJOR_LIMIT = 20
_FORMS = 'a model ("A100"), a compute capability ("sm_80" or "8.0") or an instance type ("p4d.24xlarge")'

_FILLER = frozenset(
    """nvidia geforce tesla grid gpu r tm tensor core generation gen edition laptop mobile notebook embedded with maxq
    design workstation ws sff pcie pci sxm nvl nvlink hbm dgxs ls fhhl ac lc active oem lhr mega vws""".split()  # noqa: SIM905
)
_BOARD = re.compile(
    r"\bmig[ -]\d.*|(?<![a-z\d])\d+ ?g(?:i?b)?(?![a-z\d])|(?:sxm|nvl|hbm)\d+e?|max.q|pci.e|(?<=-)pg\d+-\d+$"
)
_VGPU_PROFILE = re.compile(r"(?:-\d)?-\d{1,3}(?:[abcq]|cme)$")
_WORD = re.compile(r"[^\W\d_]+|\d+")
_CAPABILITY = re.compile(r"(?:(?:sm|compute|cc)[ _-]?(\d\d?)\.?|(\d\d?)\.)(\d)[af]?(?:\+ptx)?")


@dataclass(frozen=True)
class Gpu:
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


def find_gpu(text: str, extra: Sequence[Gpu] = ()) -> Gpu:
    """The GPU that a model name, compute capability or instance type stands for. Those in `extra` win."""
    typed = " ".join(text.casefold().split())
    if not typed or len(typed) > _LONGEST_NAME:
        raise InputError("the GPU's name is " + ("too long" if typed else "empty"), hint=f"give {_FORMS}")
    if own := _own(typed, extra):
        return own
    if match := _CAPABILITY.fullmatch(typed):
        return _bare(text.strip(), (int(match[1] or match[2]), int(match[3])), extra)
    if model := _model(text.strip(), typed):
        return _own(model.name.casefold(), extra) or model
    if instance := _instances().get(_instance_key(typed)):
        model = find_gpu(instance.gpu, extra)
        return replace(model, count=instance.gpus, source=f"{model.source}; {instance.source}")
    near = _near(typed, extra)
    raise InputError(
        f"unknown GPU {text.strip()!r}",
        "the catalog has no NVIDIA model or instance type of that name",
        (f"did you mean {_either(near)}? Otherwise " if near else "") + f"give {_FORMS}",
    )


def all_gpus() -> list[Gpu]:
    """Every model in the catalog, oldest architecture first."""
    return list(_models().values())


def _own(typed: str, extra: Sequence[Gpu]) -> Gpu | None:
    for gpu in extra:
        if " ".join(gpu.name.casefold().split()) == typed:
            return gpu
    key = _key(typed)
    alike = list(dict.fromkeys(gpu for gpu in extra if key and _key(gpu.name) == key))
    if len(alike) > 1:
        raise _ambiguous(typed, alike)
    return alike[0] if alike else None


def _bare(text: str, capability: tuple[int, int], extra: Sequence[Gpu]) -> Gpu:
    facts = _load("gpus")
    known = [_pair(value) for value in facts["capabilities"]["known"].split()]
    name = "sm_{}{}".format(*capability)
    if capability in known:
        return Gpu(name, capability, facts["sources"][facts["capabilities"]["source"]])
    for gpu in extra:
        if gpu.capability == capability:
            return Gpu(name, capability, gpu.source)
    if max(known)[0] < capability[0] < _MAJOR_LIMIT:
        return Gpu(name, capability, "newer than the catalog", weak=True)
    near = [pair for pair in known if pair[0] == capability[0]] or known
    raise InputError(
        f"unknown GPU {text!r}",
        "no GPU has compute capability {}.{}, and a compute capability is not a CUDA version".format(*capability),
        f"did you mean {_either([f'{major}.{minor}' for major, minor in near])}?",
    )


def _model(text: str, typed: str) -> Gpu | None:
    board = _VGPU_PROFILE.sub("", typed)
    key = _key(board)
    if board != typed and (virtual := _spellings("virtual").get(key)):
        return virtual
    # People put "Quadro" before workstation cards that NVIDIA no longer calls so.
    for wanted in dict.fromkeys((key, key.removeprefix("quadro"))):
        if found := _by_key().get(wanted) or _spellings("aliases").get(wanted):
            return found
        meant, confusable = _short_names()
        if len(candidates := meant.get(wanted, []) + confusable.get(wanted, [])) > 1:
            raise _ambiguous(text, candidates)
        if wanted in meant:
            return meant[wanted][0]
    return None


def _key(name: str) -> str:
    words = _WORD.findall(_BOARD.sub(" ", name.casefold().replace("_", " ")))
    return "".join(word for word in words if word not in _FILLER)


def _pair(capability: str) -> tuple[int, int]:
    major, minor = capability.split(".")
    return int(major), int(minor)


@cache
def _load(name: str) -> dict[str, Any]:
    return tomllib.loads((_DATA / f"{name}.toml").read_text(encoding="utf-8"))


@cache
def _models() -> dict[str, Gpu]:
    facts = _load("gpus")
    return {
        name: Gpu(
            name,
            _pair(group["cc"]),
            facts["sources"][group["source"]],
            datacenter=group.get("datacenter", False),
            arm=group.get("arm", False),
            weak=group.get("weak", False),
            last_driver=group.get("last_driver"),
        )
        for group in facts["models"]
        for name in group["names"].split(", ")
    }


@cache
def _by_key() -> dict[str, Gpu]:
    return {_key(name): gpu for name, gpu in _models().items()}


@cache
def _spellings(table: str) -> dict[str, Gpu]:
    spellings = _load("gpus")[table]
    return {_key(other): _models()[name] for name, others in spellings.items() for other in others.split(", ")}


@cache
def _short_names() -> tuple[dict[str, list[Gpu]], dict[str, list[Gpu]]]:
    """What a shortened name can mean ("4090"), and what it only could be mistaken for ("RTX 6000": an RTX A6000)."""
    meant: dict[str, list[Gpu]] = {}
    confusable: dict[str, list[Gpu]] = {}
    for key, gpu in _by_key().items():
        plain = _key(gpu.name.partition("(")[0]) if "(" in gpu.name else key
        endings = {key, plain, key.removesuffix("ada"), key.replace("blackwell", "")}
        shorts = {short for ending in endings for short in _without_series(ending)}
        for short in shorts:
            meant.setdefault(short, []).append(gpu)
        if gpu.name.startswith(("RTX A", "RTX PRO")) and not gpu.datacenter:
            number = next(word for word in _WORD.findall(gpu.name) if word.isdigit())
            mistaken = {number, f"rtx{number}"}
        else:
            mistaken = {"titan"} if "TITAN" in gpu.name else set()
        for short in mistaken - shorts:
            confusable.setdefault(short, []).append(gpu)
    return meant, confusable


def _without_series(key: str) -> Iterator[str]:
    yield key
    for series in ("quadro", "jetson", "rtx", "gtx", "gt"):
        if key.startswith(series):
            key = key.removeprefix(series)
            yield key


class _Instance(NamedTuple):
    name: str
    gpu: str
    gpus: int
    source: str


def _instance_key(name: str) -> str:
    return name.casefold().replace(" ", "_").removeprefix("ml.").removeprefix("standard_").removesuffix("_promo")


@cache
def _instances() -> dict[str, _Instance]:
    facts = _load("instances")
    instances = (
        _Instance(family["type"].replace("*", size), family["gpu"], int(count), facts["sources"][family["source"]])
        for family in facts["families"]
        for count, sizes in family["gpus"].items()
        for size in sizes.split()
    )
    return {_instance_key(instance.name): instance for instance in instances}


def _near(typed: str, extra: Sequence[Gpu]) -> list[str]:
    import difflib

    names = {key: gpus[0].name for key, gpus in _short_names()[0].items() if len(gpus) == 1}
    names |= {_key(gpu.name): gpu.name for gpu in extra}
    instances = {key: instance.name for key, instance in _instances().items()}
    scored = [
        (difflib.SequenceMatcher(None, wanted, key).ratio(), name)
        for wanted, table in ((_key(typed), names), (_instance_key(typed), instances))
        for key, name in table.items()
    ]
    close = [name for score, name in sorted(scored, key=lambda pair: -pair[0]) if score >= 0.65]
    family = [name for key, name in instances.items() if re.split("[.-]", key)[0] == _instance_key(typed)]
    return list(dict.fromkeys(family + close))[:5]


def _ambiguous(text: str, candidates: Sequence[Gpu]) -> InputError:
    choices = [
        "{} (sm_{}{})".format(gpu.name, *gpu.capability) for gpu in sorted(candidates, key=lambda g: g.capability)
    ]
    return InputError(f"ambiguous GPU {text!r}", f"it could be {_either(choices)}", "give the full name")


def _either(choices: Sequence[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}" if len(choices) > 1 else choices[0]
