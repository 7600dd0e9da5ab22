"""Which files share a layer, and in what order. An engine shares only equal prefixes, so order decides disk use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from envbuild.catalog.nvidia import component_of
from envbuild.lock.file import PYTHON_LAYER, TOOLCHAIN_LAYER, LockedFile

OWN_LAYER_FROM = 8_000_000
CONDA_LAYER_FROM = 100_000_000
MOST_OWN_LAYERS = 80  # an image holds about 125 layers, and the base and the user's steps need some


@dataclass(frozen=True)
class Unit:
    """One layer's worth of files."""

    filenames: tuple[str, ...]
    size: int = field(compare=False)
    volatility: int = field(compare=False)  # how likely a cell added later is to differ in it
    group: str = ""  # its name in the lock, if it is of several conda packages

    @property
    def listed(self) -> list[str]:
        return [self.group] if self.group else list(self.filenames)


def unit_of(files: Sequence[LockedFile], name: str = "") -> Unit:
    group = name if name in (PYTHON_LAYER, TOOLCHAIN_LAYER) else ""
    if not files[0].is_wheel:
        volatility = {PYTHON_LAYER: 4, TOOLCHAIN_LAYER: 2}.get(group, 0)
    elif any("-none-" not in file.filename for file in files):
        volatility = 5
    elif len(files) > 1:
        volatility = 3
    else:
        volatility = {None: 2, "cudnn": 1}.get(component_of(files[0].name), 0)
    return Unit(tuple(sorted(file.filename for file in files)), sum(file.size for file in files), volatility, group)


def units_of(files: Iterable[LockedFile], toolchain: Sequence[LockedFile] = ()) -> set[Unit]:
    groups: dict[str, list[LockedFile]] = defaultdict(list, {TOOLCHAIN_LAYER: list(toolchain)} if toolchain else {})
    for place, file in enumerate(sorted(files, key=lambda file: (not file.is_wheel, -file.size, file.filename))):
        if not file.is_wheel:
            alone = file.size >= CONDA_LAYER_FROM and file.subdir != "noarch"  # a noarch one may need Python to install
            groups[file.filename if alone else PYTHON_LAYER].append(file)
        elif file.size >= OWN_LAYER_FROM and place < MOST_OWN_LAYERS:
            groups[file.filename].append(file)
        else:
            groups["any Python" if "-none-" in file.filename else "one Python"].append(file)
    return set(map(unit_of, groups.values(), groups))


def order_layers(new: Mapping[str, set[Unit]], settled: Iterable[Sequence[Unit]]) -> dict[str, list[Unit]]:
    """Orders for the new cells. Settled orders are followed as far as they help, and never changed."""
    settled = list(settled)
    by_prefix: dict[tuple[Unit, ...], dict[str, set[Unit]]] = defaultdict(dict)
    for name, units in new.items():
        prefixes = [_usable_prefix(order, units) for order in settled]
        prefix = max(prefixes, key=lambda prefix: sum(unit.size for unit in prefix), default=())
        by_prefix[prefix][name] = units - set(prefix)
    return {name: [*prefix, *rest] for prefix, cells in by_prefix.items() for name, rest in _greedy(cells).items()}


def _usable_prefix(order: Sequence[Unit], units: set[Unit]) -> tuple[Unit, ...]:
    length = next((place for place, unit in enumerate(order) if unit not in units), len(order))
    return tuple(order[:length])


def _greedy(cells: Mapping[str, set[Unit]]) -> dict[str, list[Unit]]:
    """What all share goes first. Then split off the cells whose shared layers save the most bytes."""
    common = set.intersection(*cells.values())
    head = sorted(common, key=lambda unit: (unit.volatility, -unit.size, unit.filenames))
    rest = {name: units - common for name, units in cells.items()}
    orders = {name: list(head) for name, units in rest.items() if not units}
    while rest := {name: units for name, units in rest.items() if name not in orders}:
        holders: dict[Unit, list[str]] = defaultdict(list)
        for name in sorted(rest):
            for unit in rest[name]:
                holders[unit].append(name)
        saved: dict[tuple[str, ...], int] = defaultdict(int)
        for unit, names in holders.items():
            saved[tuple(names)] += unit.size * (len(names) - 1)
        group = max(saved, key=lambda names: (saved[names], names))
        orders |= {name: head + tail for name, tail in _greedy({name: rest[name] for name in group}).items()}
    return orders
