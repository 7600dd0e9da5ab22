"""envbuild itself, as a whole process, and the floor: inflating and writing each distinct file once."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.build.baselines import PAIRS
from benchmarks.build.rig import Rig, blobs_in, call, timing
from envbuild.engine import Engine
from envbuild.images.builder import Builder
from envbuild.images.wheel import wheel_entries
from envbuild.lock.downloads.cache import Store
from envbuild.lock.file import LockedFile
from envbuild.util.cache import cache_dir
from envbuild.util.progress import Progress


def _envbuild(rig: Rig, *arguments: str, file: str = "matrix.toml") -> tuple[list[dict[str, str]], int]:
    """Returns the cells, and the peak memory of envbuild's own process in MB."""
    command = [sys.executable, "-m", "envbuild", "matrix", "--build", "--json", "-f", str(rig.folder / file)]
    with tempfile.TemporaryFile() as out, (rig.folder / "envbuild.log").open("ab") as log:
        process, peak = subprocess.Popen([*command, *arguments], stdout=out, stderr=log), 0
        while process.poll() is None:
            rows = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            peak = max(peak, int(rows.get("VmHWM", "0 kB").split()[0]) * 1024 // 10**6)
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit(f"envbuild exited with {process.returncode}; see {log.name}")
        out.seek(0)
        return json.load(out)["cells"], peak


def _start_afresh(rig: Rig) -> None:
    """Only the downloads and the base stay."""
    images = call("docker", "images", "--format", "{{.Repository}}:{{.Tag}}", "envbuild").split()
    if images:
        call("docker", "rmi", *images)
    shutil.rmtree(rig.folder / ".envbuild", ignore_errors=True)
    builder = Builder(Engine(), rig.workspace.lock, lambda files: None, Progress())
    with open(os.devnull, "wb") as log:
        base, _ = builder.bases.get(rig.workspace.allowed[0].chosen.image, log)
    for path in [*cache_dir().glob("layers/*"), *cache_dir().glob("blueprints/cell-*")]:
        if path.name.partition(".")[0] not in {layer.key for layer in base.layers}:
            path.unlink()


def measure(rig: Rig) -> dict[str, float]:
    figures: dict[str, float] = {}
    os.environ.setdefault("ENVBUILD_CIFAR10", "generated")
    _start_afresh(rig)
    with rig.repository() as repository, timing(figures, "one cold cell"):
        _envbuild(rig, "--no-smoke", "--stage", repository, "--only", PAIRS[0][0])
    _start_afresh(rig)
    with rig.repository() as repository:
        with timing(figures, "twelve cells"):
            _, figures["peak MB, building"] = _envbuild(rig, "--no-smoke", "--stage", repository)
        blobs = blobs_in(repository)
        figures["registry GB"] = round(sum(blobs.values()) / 1e9, 3)
        figures["distinct files GB"] = round(sum(file.size for file in rig.workspace.lock.files.values()) / 1e9, 3)
        print(f"  {figures}", flush=True)
        with timing(figures, "the suite in all twelve"):
            cells, figures["peak MB, testing"] = _envbuild(rig, "--device", "cpu")
        for attempt in range(3):
            with timing(figures, f"unchanged run {attempt + 1}"):
                _envbuild(rig, "--device", "cpu")
        (rig.folder / "images.json").write_text(json.dumps(sorted(cell["image"] for cell in cells), indent=1))
        figures |= _another_cudnn(rig, repository, blobs)
    _start_afresh(rig)
    return figures


def _another_cudnn(rig: Rig, repository: str, before: dict[str, int]) -> dict[str, float]:
    """For one cell of each framework, on a copy of the matrix and its lock."""
    text = (rig.folder / "matrix.toml").read_text().replace('"9.13"', '"9.13", "9.14"')
    (rig.folder / "more.toml").write_text(text)
    shutil.copy(rig.folder / "envbuild.lock", rig.folder / "envbuild.more.lock")
    files = set(cache_dir().glob("files/*"))
    _, peak = _envbuild(rig, "--no-smoke", "--stage", repository, "--only", "*cudnn9.14*-py3.12", file="more.toml")
    new = {path: path.stat().st_size for path in set(cache_dir().glob("files/*")) - files}
    for path in new:
        path.unlink()
    pushed = sum(size for digest, size in blobs_in(repository).items() if digest not in before)
    return {
        "another cuDNN: files downloaded": len(new),
        "another cuDNN: MB downloaded": round(sum(new.values()) / 1e6, 1),
        "another cuDNN: MB pushed": round(pushed / 1e6, 1),
        "peak MB, locking and building": peak,
    }


def floor(rig: Rig) -> dict[str, float]:
    """On every core, into one plain file for each wheel."""
    figures: dict[str, float] = {}
    wheels = sorted((file for file in rig.workspace.lock.files.values() if file.is_wheel), key=lambda it: -it.size)
    with tempfile.TemporaryDirectory(dir=rig.folder) as folder:

        def write(file: LockedFile) -> int:
            with open(Path(folder, file.filename), "wb") as out:
                for entry in wheel_entries(Store.path(file.sha256), file.filename):
                    out.writelines(entry.read() if entry.read else ())
                return out.tell()

        with timing(figures, "inflate and write"), ThreadPoolExecutor(os.cpu_count()) as pool:
            figures["GB written"] = round(sum(pool.map(write, wheels)) / 1e9, 1)
    return figures
