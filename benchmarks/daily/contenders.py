"""The two ways to get a project's image: envbuild, and a Dockerfile with uv on the same cell."""

from __future__ import annotations

import json
import shutil
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import uv

from benchmarks.build.rig import call
from benchmarks.daily.scenario import Scenario

# BuildKit keeps uv's cache between builds. The packages are one layer, and the code is another.
# CONTENDER keeps one Dockerfile from using another's steps.
_DOCKERFILE = """FROM {cell}
USER root
ARG UV_DEFAULT_INDEX UV_INDEX CONTENDER={cache}
{apt}
COPY requirements.txt /tmp/
RUN --mount=from=benchmark-tools,target=/tools --mount=type=cache,id={cache},target=/cache \\
    SSL_CERT_FILE=/tools/certificates.pem /tools/uv pip install --cache-dir /cache --link-mode copy \\
    --python /opt/env/bin/python {options} --requirement /tmp/requirements.txt
COPY tuning /workspace/tuning
"""


@dataclass(frozen=True)
class Envbuild:
    """Builds with `envbuild matrix --build --no-smoke`, as a whole process."""

    command: Sequence[str]
    scenario: Scenario

    def __call__(self, folder: Path, *arguments: str) -> str:
        """Run any command on the project in a folder, and return what it printed."""
        return call(*self.command, *arguments, cwd=folder)

    def build(self, folder: Path, has_apt: bool = False) -> str:
        """Build the project in a folder, and return the name of its image."""
        self.scenario.write_matrix(folder, has_apt=has_apt)
        return self.build_as_it_is(folder)

    def build_as_it_is(self, folder: Path) -> str:
        """Build whatever matrix a folder has, and return the name of its one image."""
        (cell,) = json.loads(self(folder, "matrix", "--build", "--no-smoke", "--json"))["cells"]
        return str(cell["image"])

    def push(self, folder: Path, repository: str) -> None:
        """Push the image that was last built."""
        self(folder, "matrix", "--build", "--no-smoke", "--stage", repository)


@dataclass(frozen=True, kw_only=True)
class Dockerfile:
    """Builds with BuildKit, on envbuild's image of the bare cell."""

    name: str  # of its images and of its cache
    cell: str
    scenario: Scenario
    compiles_bytecode: bool  # envbuild always does, and uv only if it is asked to

    def build(self, folder: Path, has_apt: bool = False) -> str:
        """Build the project in a folder, and return the name of its image."""
        options = ["--compile-bytecode"] if self.compiles_bytecode else []
        if self.scenario.as_of:
            options += ["--exclude-newer", self.scenario.as_of]
        apt = f"RUN apt-get update && apt-get install -y --no-install-recommends {self.scenario.apt}" if has_apt else ""
        dockerfile = folder.parent / f"{self.name}.Dockerfile"
        dockerfile.write_text(_DOCKERFILE.format(cell=self.cell, apt=apt, cache=self.name, options=" ".join(options)))
        tag = f"{self.name}:{folder.name}"
        indexes = [f"--build-arg={name}" for name in ("UV_DEFAULT_INDEX", "UV_INDEX")]
        call("docker", "build", "--network=host", *indexes, "-f", dockerfile, "-t", tag, folder, DOCKER_BUILDKIT="1")
        return tag

    def push(self, folder: Path, repository: str) -> None:
        """Push the image that was last built."""
        remote_name = f"{repository}:{self.name}"
        call("docker", "tag", f"{self.name}:{folder.name}", remote_name)
        call("docker", "push", remote_name)
        call("docker", "rmi", remote_name)


def make_tools_image(folder: Path) -> None:
    """Make the image from which the Dockerfile mounts uv, with the certificates that this host trusts."""
    folder.mkdir(exist_ok=True)
    shutil.copy(uv.find_uv_bin(), folder / "uv")
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "certificates.pem")
    (folder / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
    call("docker", "build", "--tag", "benchmark-tools", folder, DOCKER_BUILDKIT="1")
