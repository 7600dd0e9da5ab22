"""Files with which other tools start a cell's image: Apptainer, a dev container and Compose."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import yaml

from envbuild.solver.model import Cell

SHARED_MEMORY = "8g"  # data loaders pass batches through it


def apptainer(cell: Cell, image: str, local: bool) -> str:
    lines = [
        f"# apptainer build {cell.id}.sif Apptainer.def",
        f"Bootstrap: {'docker-daemon' if local else 'docker'}",
        f"From: {image}",
        "",
        "%help",
        f"    apptainer exec {'--nv ' * bool(cell.cuda)}--cleanenv {cell.id}.sif python train.py",
    ]
    return "\n".join(lines) + "\n"


def devcontainer(cell: Cell, image: str, local: bool) -> str:
    """The host's GPU is asked for by name: a request that is only optional could end in a quiet run on the CPU."""
    document: dict[str, Any] = {
        "name": cell.id,
        "image": image,
        "runArgs": [f"--shm-size={SHARED_MEMORY}", *["--gpus=all"] * bool(cell.cuda)],
        "workspaceMount": "source=${localWorkspaceFolder},target=/workspace,type=bind",
        "workspaceFolder": "/workspace",
        "customizations": {"vscode": {"settings": {"python.defaultInterpreterPath": "/opt/env/bin/python"}}},
    }
    return json.dumps(document, indent=2) + "\n"


def compose(cell: Cell, image: str, local: bool) -> str:
    service: dict[str, Any] = {
        "image": image,
        **({"pull_policy": "never"} if local else {}),  # a registry's image of that name would be someone else's
        "user": "${UID:-1000}:${GID:-1000}",
        "shm_size": SHARED_MEMORY,
        "volumes": ["${PWD:-.}:/workspace"],
        "stdin_open": True,
        "tty": True,
    }
    if cell.cuda:
        gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    document = {"name": cell.id.replace(".", "_"), "services": {cell.framework: service}}
    return f"# docker compose run --rm {cell.framework} python train.py\n" + yaml.safe_dump(document, sort_keys=False)


LAUNCHERS: dict[str, tuple[str, Callable[[Cell, str, bool], str]]] = {
    "apptainer": ("Apptainer.def", apptainer),
    "devcontainer": (".devcontainer/devcontainer.json", devcontainer),
    "compose": ("compose.yaml", compose),
}
