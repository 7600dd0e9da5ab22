"""Says what goes into a cell's *additions*: the build steps and Dockerfile instructions on top of its packages.

`build_steps` and `instructions` make their layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from envbuild.images import render
from envbuild.images.layers import Layer
from envbuild.solver.image import ImageSettings
from envbuild.solver.model import Cell
from envbuild.user_files.collect import Collected, for_image
from envbuild.user_files.hashes import content_hash
from envbuild.util.shell import strict_script
from envbuild.util.tar import MTIME, Entry


def collect_files(image: ImageSettings) -> Collected:
    """Return the user's files for an image's steps and Dockerfile, with what was left out of their folders."""
    collected = Collected()
    for folder, name in image.files:
        collected.add(for_image(folder, name))
    return collected


def user_files(image: ImageSettings) -> dict[str, Path]:
    """Return the user's files by their paths in the steps' working folder."""
    return collect_files(image).files


def additions_of(cell: Cell) -> list[object]:
    """Return, for fingerprints, all that decides a cell's additions apart from the Dockerfile's text.

    The list has one item, or none if the cell has no additions.
    """
    image = cell.chosen.image
    if not (image.steps or render.is_customised(image)):
        return []
    steps = [step._replace(run=strict_script(step.run)) for step in image.steps]
    return [[steps, file_versions(image), source_pins(image)]]


def file_versions(image: ImageSettings) -> dict[str, list[object]]:
    """Return the hash and the mode of each of the user's files."""
    return {name: [content_hash(path), Entry.of_file(name, path).mode] for name, path in user_files(image).items()}


def source_pins(image: ImageSettings) -> list[tuple[str, str]]:
    """Return the name of each source of the steps, with its hash or its commit."""
    return [(source.name, source.sha256 or source.commit) for source in image.sources]


def contents_of(layers: Sequence[Layer]) -> list[str]:
    """Return what stands for each layer's content. A key may name only its inputs, from which apt gave something."""
    return [digests.digest if (digests := layer.digests) else layer.key for layer in layers]


def step_variables(cell: Cell) -> dict[str, str]:
    """Return the environment variables of a cell's build steps."""
    return {
        "ENVBUILD_VERSION": cell.version or "",
        "ENVBUILD_CUDA": cell.cuda or "",
        "ENVBUILD_CUDNN": cell.cudnn or "",
        "ENVBUILD_PYTHON": cell.python or "",
        **{f"ENVBUILD_AXIS_{name.upper()}": value or "" for name, value in cell.axes.items()},
        "HOME": "/root",
        "SOURCE_DATE_EPOCH": str(MTIME),
        "PIP_ROOT_USER_ACTION": "ignore",
    }
