"""Decides which of a cell's files share a layer, and in what order the layers lie.

An engine shares a layer between images only if all the layers below it are equal too, so the order decides disk use.
"""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from envbuild.catalog.nvidia import component_of
from envbuild.lock.file import PYTHON_LAYER, TOOLCHAIN_LAYER, LockedFile

OWN_LAYER_FROM = 8_000_000  # the size in bytes from which a wheel gets a layer of its own
CONDA_LAYER_FROM = 100_000_000  # the same for a conda package
MOST_OWN_LAYERS = 80  # an image holds about 125 layers, and the base and the user's steps need some


class Volatility(enum.IntEnum):
    """How likely a cell that is added later is to differ in a layer. Layers of a lower rank lie further down."""

    LARGE_LIBRARY = 0  # a CUDA library's wheel, or a conda package with a layer of its own
    CUDNN = 1
    TOOLCHAIN = 2
    OTHER_WHEEL_FOR_ANY_PYTHON = 2
    SEVERAL_WHEELS_FOR_ANY_PYTHON = 3
    PYTHON = 4
    WHEELS_FOR_ONE_PYTHON = 5


@dataclass(frozen=True)
class Unit:
    """The files that make up one layer."""

    filenames: tuple[str, ...]
    size: int = field(compare=False)
    volatility: Volatility = field(compare=False)
    group: str = ""  # PYTHON_LAYER or TOOLCHAIN_LAYER, if it is one of those

    @property
    def lock_entry(self) -> list[str]:
        """The layer as a locked cell lists it."""
        return [self.group] if self.group else list(self.filenames)


def unit_of(files: Sequence[LockedFile], name: str = "") -> Unit:
    """Return the unit of these files. The name matters only if it is that of Python's layer or the toolchain's."""
    group = name if name in (PYTHON_LAYER, TOOLCHAIN_LAYER) else ""
    return Unit(
        filenames=tuple(sorted(file.filename for file in files)),
        size=sum(file.size for file in files),
        volatility=_volatility_of_wheels(files) if files[0].is_wheel else _volatility_of_conda_packages(group),
        group=group,
    )


def _volatility_of_conda_packages(group: str) -> Volatility:
    if group == PYTHON_LAYER:
        return Volatility.PYTHON
    if group == TOOLCHAIN_LAYER:
        return Volatility.TOOLCHAIN
    return Volatility.LARGE_LIBRARY


def _volatility_of_wheels(wheels: Sequence[LockedFile]) -> Volatility:
    if not all(_is_for_any_python(wheel) for wheel in wheels):
        return Volatility.WHEELS_FOR_ONE_PYTHON
    if len(wheels) > 1:
        return Volatility.SEVERAL_WHEELS_FOR_ANY_PYTHON
    component = component_of(wheels[0].name)
    if component is None:
        return Volatility.OTHER_WHEEL_FOR_ANY_PYTHON
    return Volatility.CUDNN if component == "cudnn" else Volatility.LARGE_LIBRARY


def _is_for_any_python(wheel: LockedFile) -> bool:
    """Tell whether a wheel is tied to no Python ABI."""
    try:
        *_, tags = parse_wheel_filename(wheel.filename)
    except InvalidWheelFilename:  # a lock that was edited by hand may have any name
        return False
    return all(tag.abi == "none" for tag in tags)


def units_of(files: Iterable[LockedFile], toolchain: Sequence[LockedFile] = ()) -> set[Unit]:
    """Group a cell's files into layers. Large files get one each, and small ones share a layer with their kind."""
    layers: dict[str, list[LockedFile]] = defaultdict(list)
    if toolchain:
        layers[TOOLCHAIN_LAYER] = list(toolchain)
    largest_wheels_first = sorted(files, key=lambda file: (not file.is_wheel, -file.size, file.filename))
    for rank, file in enumerate(largest_wheels_first):
        layers[_layer_name(file, rank)].append(file)
    return {unit_of(members, name) for name, members in layers.items()}


def _layer_name(file: LockedFile, rank: int) -> str:
    """Return a name that the files of one layer have in common. A wheel's rank is 0 if it is the cell's largest."""
    if not file.is_wheel:
        # A noarch package may need Python in order to be installed, so it stays in Python's layer.
        has_own_layer = file.size >= CONDA_LAYER_FROM and file.subdir != "noarch"
        return file.filename if has_own_layer else PYTHON_LAYER
    if file.size >= OWN_LAYER_FROM and rank < MOST_OWN_LAYERS:
        return file.filename
    return "any Python" if _is_for_any_python(file) else "one Python"


def order_layers(new: Mapping[str, set[Unit]], settled: Iterable[Sequence[Unit]]) -> dict[str, list[Unit]]:
    """Return the layers of each new cell, from the bottom up.

    `settled` has the orders of the cells that are locked already, which never change. A new cell starts with the
    bottom layers of the one with which it can share the most bytes.
    """
    settled = list(settled)
    cells_by_prefix: dict[tuple[Unit, ...], dict[str, set[Unit]]] = defaultdict(dict)
    for cell_id, units in new.items():
        prefixes = [_usable_prefix(order, units) for order in settled]
        prefix = max(prefixes, key=_total_size, default=())
        cells_by_prefix[prefix][cell_id] = units - set(prefix)

    orders = {}
    for prefix, cells in cells_by_prefix.items():
        for cell_id, upper_layers in _order_greedily(cells).items():
            orders[cell_id] = [*prefix, *upper_layers]
    return orders


def _usable_prefix(order: Sequence[Unit], units: set[Unit]) -> tuple[Unit, ...]:
    """Return the bottom layers of an order, up to the first that is not among these units."""
    return tuple(itertools.takewhile(lambda unit: unit in units, order))


def _total_size(units: Iterable[Unit]) -> int:
    return sum(unit.size for unit in units)


def _order_greedily(cells: Mapping[str, set[Unit]]) -> dict[str, list[Unit]]:
    """Return the layers of each cell, from the bottom up.

    What all the cells share goes first. Then the group of cells whose shared layers save the most bytes is split off
    and ordered in the same way, until no cell is left.
    """
    common = set.intersection(*cells.values())
    bottom = sorted(common, key=lambda unit: (unit.volatility, -unit.size, unit.filenames))
    orders = {cell_id: list(bottom) for cell_id, units in cells.items() if units == common}
    unordered = {cell_id: units - common for cell_id, units in cells.items() if units != common}
    while unordered:
        group = {cell_id: unordered.pop(cell_id) for cell_id in _group_that_saves_most(unordered)}
        for cell_id, upper_layers in _order_greedily(group).items():
            orders[cell_id] = bottom + upper_layers
    return orders


def _group_that_saves_most(cells: Mapping[str, set[Unit]]) -> tuple[str, ...]:
    """Return the ids of the cells that save the most bytes by sharing the layers that only they have."""
    holders: dict[Unit, list[str]] = defaultdict(list)
    for cell_id in sorted(cells):
        for unit in cells[cell_id]:
            holders[unit].append(cell_id)
    bytes_saved: dict[tuple[str, ...], int] = defaultdict(int)
    for unit, cell_ids in holders.items():
        bytes_saved[tuple(cell_ids)] += unit.size * (len(cell_ids) - 1)
    return max(bytes_saved, key=lambda group: (bytes_saved[group], group))
