"""The same cells from hand-written Dockerfiles. Their base and Pythons are built and pushed before the clock starts."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import uv

from benchmarks.build.rig import Rig, call, timing
from envbuild.catalog.nvidia import component_of
from envbuild.engine import Engine
from envbuild.lock.file import LockedFile
from envbuild.solver.model import Cell
from tests.support.tools import install_tools

# Two of each framework. The first of a pair pays for what is shared; the second costs what the other four would.
PAIRS = [
    ("torch2.8.0-cu12.8-cudnn9.10.2-py3.11", "torch2.8.0-cu12.8-cudnn9.10.2-py3.12"),
    ("jax0.7.2-cu12.8-cudnn9.13.1-py3.11", "jax0.7.2-cu12.8-cudnn9.13.1-py3.12"),
]
_UV = "RUN --mount=source=uv,target=/bin/uv {mount} uv pip install --no-cache --no-deps --python /opt/env/bin/python"
Address = Callable[[Iterable[LockedFile]], str]


def pip_dockerfile(rig: Rig, cell: Cell, address: Address) -> str:
    wheels = address(rig.workspace.lock.wheels_of(cell.id))
    return f"FROM python:{cell.python}\nRUN /opt/env/bin/python -m pip install --no-cache-dir --no-deps {wheels}\n"


def shared_dockerfile(rig: Rig, cell: Cell, address: Address) -> str:
    """One layer for the CUDA wheels that all cells have, one for cuDNN, and one for the rest."""
    lock = rig.workspace.lock
    wheels = lock.wheels_of(cell.id)
    cuda = [it for it in wheels if component_of(it.name) and all(it in lock.files_of(name) for name in lock.cells)]
    cudnn = [it for it in wheels if component_of(it.name) == "cudnn"]
    rest = [it for it in wheels if it not in cuda and it not in cudnn]
    apart = _UV.format(mount="--mount=from=python:3.12,source=/opt/env,target=/opt/env") + " --target /opt/cuda"
    return f"""FROM system AS cuda
{apart} {address(cuda)}
{apart} {address(cudnn)}
FROM cuda
COPY --from=python:{cell.python} /opt/env /opt/env
{_UV.format(mount="")} --compile-bytecode {address(rest)} && \\
    echo /opt/cuda > /opt/env/lib/python{cell.python}/site-packages/cuda.pth
"""


@contextlib.contextmanager
def _serving(rig: Rig) -> Iterator[Address]:
    folder, workspace = rig.folder / "wheels", rig.workspace
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for file in workspace.lock.files.values():
        (folder / file.filename).symlink_to(workspace.store.path(file.sha256))
    command = [sys.executable, "-um", "http.server", "--bind", "127.0.0.1", "--directory", str(folder), "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        assert server.stdout
        port = server.stdout.readline().split(" port ")[1].split()[0]
        try:
            yield lambda files: " ".join(f"http://127.0.0.1:{port}/{file.filename}" for file in files)
        finally:
            server.terminate()


def _build(tag: str, dockerfile: str, context: Path, buildkit: bool) -> None:
    (context / "Dockerfile").write_text(dockerfile)
    call("docker", "build", "--network", "host", "--tag", tag, context, DOCKER_BUILDKIT=str(int(buildkit)))


def _parents(rig: Rig, repository: str, context: Path) -> None:
    compilers = "apt-get update && apt-get install -y --no-install-recommends gcc g++ libc6-dev"
    _build("system", f"FROM plain\nRUN {compilers}\n", context, buildkit=False)
    for version in ("3.11", "3.12"):
        folder = rig.folder / f"python{version}"
        if not folder.exists():
            install_tools(folder / "env", f"python={version}", "pip", prefix="/opt/env")
        _build(f"python:{version}", "FROM system\nCOPY env /opt/env\n", folder, buildkit=False)
        call("docker", "tag", f"python:{version}", f"{repository}:python{version}")
        call("docker", "push", f"{repository}:python{version}")


def measure(rig: Rig, shared: bool) -> dict[str, float]:
    figures: dict[str, float] = {}
    cells, context = {cell.id: cell for cell in rig.workspace.allowed}, rig.folder / "context"
    context.mkdir(exist_ok=True)
    shutil.copy(uv.find_uv_bin(), context / "uv")
    buildkit = shared or Engine().uses_containerd  # a plain `docker build` uses the engine's default
    with rig.repository() as repository, _serving(rig) as address:
        _parents(rig, repository, context)
        names = [name for pair in PAIRS for name in pair]
        for name in names:
            dockerfile = (shared_dockerfile if shared else pip_dockerfile)(rig, cells[name], address)
            with timing(figures, f"build {name}"):
                _build(f"{repository}:{name}", dockerfile, context, buildkit)
            with timing(figures, f"push {name}"):
                call("docker", "push", f"{repository}:{name}")
            if not shared or name == names[-1]:
                call("docker", "rmi", *(f"{repository}:{it}" for it in (names if shared else [name])))
                call("docker", "builder", "prune", "--all", "--force")

    def cost(name: str) -> float:
        return figures[f"build {name}"] + figures[f"push {name}"]

    figures["one cold cell"] = round(cost(PAIRS[0][0]), 1)
    figures["twelve cells, extrapolated"] = round(sum(cost(first) + 5 * cost(second) for first, second in PAIRS))
    return figures
