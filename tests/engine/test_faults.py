"""A run is hurt in some way, and the next must finish as if it had not been. CI takes a few moments of each kind."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

from envbuild.images.blueprint import find_blueprint
from envbuild.util.cache import cache_dir
from tests.support.engine import private_engine

pytestmark = [pytest.mark.engine, pytest.mark.network]
BUILD = ["matrix", "--build", "--json", "--device", "cpu"]
GOOD, BROKEN = (f"torch2.8.0-cu12.8-cudnn{cudnn}-py3.12" for cudnn in ("9.10.2", "9.12.0"))
STATUSES = {GOOD: "verified", BROKEN: "failed"}
UNHURT = {}


def heavy(*values):
    return [pytest.param(value, marks=pytest.mark.heavy) for value in values]


def stored():
    path = Path(".envbuild/results.json")
    return json.loads(path.read_text())["cells"] if path.exists() else []


class Trial:
    """One good cell and one broken one, with nothing but their base and their downloads at hand."""

    def __init__(self, start, engine, repo):
        self.start, self.engine, self.arguments = start, engine, [*BUILD, "--stage", repo]

    def begin(self):
        return self.start(*self.arguments)

    def forget(self):
        self.engine.remove_cells()
        shutil.rmtree(".envbuild", ignore_errors=True)
        bases = filter(None, (find_blueprint(path.stem) for path in cache_dir().glob("blueprints/base-*")))
        kept = {layer.key for base in bases for layer in base.layers}
        for path in cache_dir().glob("layers/*"):
            if path.name.partition(".")[0] not in kept:
                path.unlink()

    def killed_after(self, share):
        """Kill a run once that share of its time has passed. One that finishes first is no trial, so it is repeated."""
        seconds, repo = UNHURT["seconds"], self.arguments[-1]
        for attempt in range(4):
            began, process = time.monotonic(), self.begin()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(seconds * share)
            process.popen.kill()
            seconds = 0.9 * (time.monotonic() - began)
            hurt = process.end(-signal.SIGKILL, 1)
            if hurt.code == -signal.SIGKILL and not hurt.out:
                return hurt
            self.judge(hurt)
            self.forget()
            self.arguments[-1] = f"{repo}-{attempt}"  # an empty one, so that there is something to push
        pytest.fail("every run finished before the kill")

    def recovers(self, hurt):
        finished = {cell["id"]: cell["runs"][0] for cell in stored() if cell["status"] in ("verified", "failed")}
        assert {name: run["status"] for name, run in finished.items()}.items() <= STATUSES.items(), hurt
        assert {name for name, status in STATUSES.items() if f"{name}: {status}" in hurt.err} <= set(finished)
        said = self.begin().end(1)
        self.judge(said)
        for name, run in finished.items():
            is_run_again = any(finding["cause"] == "disk-full" for finding in run["diagnosis"])
            assert is_run_again or said.cells[name]["runs"] == [run]

    def judge(self, said):
        assert said.statuses == STATUSES, said.err
        assert {name: cell["image"] for name, cell in said.cells.items()} == UNHURT["images"]
        assert said.cells[GOOD]["staged"].partition("@")[2] == UNHURT["manifest"]
        assert self.engine.scaffolding() == []
        assert [path for path in cache_dir().glob("running/*") if path.is_dir()] == []


@pytest.fixture
def trial(matrix, start, engine, repo):
    matrix(cudnn='["auto", "9.12"]')
    trial = Trial(start, engine, f"{repo}-hurt")
    if not UNHURT:
        start(*BUILD, "--no-smoke").end(0)
        trial.forget()
        began, said = time.monotonic(), start(*BUILD, "--stage", repo).end(1)
        UNHURT.update(seconds=time.monotonic() - began, lock=Path("envbuild.lock").read_bytes())
        UNHURT.update(images={name: cell["image"] for name, cell in said.cells.items()})
        UNHURT.update(manifest=said.cells[GOOD]["staged"].partition("@")[2])
    Path("envbuild.lock").write_bytes(UNHURT["lock"])
    trial.forget()
    return trial


@pytest.mark.parametrize("moment", heavy(*range(20)))
def test_kill_9_at_a_random_moment(trial, moment):
    """One in each twentieth of the run. Only envbuild itself is killed."""
    trial.recovers(trial.killed_after((moment + random.Random(moment).random()) / 20))


@pytest.mark.parametrize("step", ["test", *heavy("lock", "download", "build the base", "load", "finish", "push")])
def test_ctrl_c_leaves_nothing_behind(trial, mocks, step):
    asked, released = threading.Event(), threading.Event()
    if step == "lock":
        Path("envbuild.lock").unlink()
    elif step == "download":
        (name,) = (name for name in mocks.files if name.startswith("torch-2.8.0"))
        (cache_dir() / "files" / mocks.sha256(name)).unlink()
        mocks.faults[name] = [lambda: (asked.set(), released.wait(60))] * 9
    elif step == "build the base":
        for path in [*cache_dir().glob("blueprints/base-*"), *cache_dir().glob("bootstrap/*")]:
            path.unlink()
    process = trial.begin()
    assert asked.wait(60) if step == "download" else process.until(f"{step} ")
    time.sleep(0.2 if step in ("lock", "push") else 1)
    hurt = process.send(signal.SIGINT).end(130)
    released.set(), mocks.faults.clear()
    assert "Interrupted" in hurt.err and not trial.engine.client.containers.list(filters={"name": "envbuild-"})
    trial.recovers(hurt)


@pytest.fixture
def small(trial, monkeypatch):
    """The trial on an engine of its own, which shares 5 GB with the cache and the project."""
    with private_engine(size="5g") as engine, monkeypatch.context() as patch:
        cache = shutil.copytree(cache_dir(), engine.folder / "cache", ignore=shutil.ignore_patterns("repodata"))
        patch.chdir(shutil.copytree(".", engine.folder / "project"))
        patch.setenv("DOCKER_HOST", engine.url)
        patch.setenv("ENVBUILD_CACHE", str(cache))
        trial.engine = engine
        yield trial


@pytest.mark.parametrize("step", heavy("to download", "load ", "finish ", "test "))
def test_a_disk_that_fills(small, step):
    ballast, process = small.engine.folder / "ballast", small.begin().until(step)
    process.send(signal.SIGSTOP)  # Filling takes seconds, in which the run could finish.
    with ballast.open("wb", buffering=0) as out:
        while process.popen.poll() is None:  # room that the run frees is taken too
            try:  # A request for all the room would fail as a whole whenever the run has just taken some.
                half = max(4096, shutil.disk_usage(ballast).free // 2)
                os.posix_fallocate(out.fileno(), ballast.stat().st_size, half)
            except OSError:
                process.send(signal.SIGCONT)
                time.sleep(0.01)
    hurt = process.end(3)
    assert "space" in hurt.text.lower()
    ballast.unlink()
    small.recovers(hurt)


def test_checks_that_fail_for_lack_of_disk_are_an_error_and_are_run_again(build, adapter):
    adapter.write_text(f"{adapter.read_text()}\nTorch.trainer = lambda *_: open('/dev/full', 'wb', 0).write(b'x')\n")
    assert "disk filled up" in build(code=3).run["error"]
    assert "\ntest " in build(code=3).err
    adapter.write_text(f"{adapter.read_text()}\nTorch.compile_kernel = lambda *_: 1 / 0\n")
    assert "clean-env" in build(code=1).failures  # the disk excuses no other failure
    assert "\ntest " in build(code=1).err


@pytest.mark.parametrize("step", heavy("load ", "finish ", "test "))
def test_an_engine_that_dies(small, step):
    process = small.begin().until(step)
    time.sleep(0.7)
    small.engine.stop("KILL")
    hurt = process.end(3)
    small.engine.start()
    small.recovers(hurt)


@pytest.mark.parametrize("fault", heavy("truncate", "corrupt", 429))
def test_a_download_that_keeps_failing(trial, mocks, fault):
    (name,) = (name for name in mocks.files if "9.10.2" in name)
    (cache_dir() / "files" / mocks.sha256(name)).unlink()
    mocks.faults[name] = [fault] * 99
    try:
        hurt = trial.begin().end(1)
    finally:
        mocks.faults.clear()
    assert hurt.statuses == {GOOD: "error", BROKEN: "failed"}
    trial.recovers(hurt)


@pytest.mark.parametrize(
    "entries",
    heavy("files/* layers/*", "layers/*.tar.gz", "blueprints/cell-* images/*/*", "bootstrap/* blueprints/*"),
)
def test_a_damaged_cache(trial, entries):
    hurt = trial.start(*BUILD, "--no-smoke").end(0)
    trial.engine.remove_cells()
    paths = [path for pattern in entries.split() for path in cache_dir().glob(pattern)]
    assert len(paths) > 1
    for path in paths:
        with path.open("r+b") as file:
            file.seek(middle := path.stat().st_size // 2)
            byte = file.read(1)[0]
            file.seek(middle)
            file.write(bytes([byte ^ 1]))
    trial.recovers(hurt)
    trial.engine.remove_cells()
    (staged,) = (cell["staged"] for cell in stored() if cell["id"] == GOOD)
    trial.engine.client.images.pull(staged)  # the engine holds each layer against its digest
    trial.engine.client.images.remove(staged)


@pytest.mark.parametrize("projects", heavy(1, 2))
def test_two_runs_at_once(trial, projects, tmp_path_factory):
    other = shutil.copytree(".", tmp_path_factory.mktemp("other") / "project") if projects == 2 else "."
    processes = [trial.begin(), trial.start(*trial.arguments, cwd=other)]
    endings = [process.end(1) for process in processes]
    for said in endings:
        trial.judge(said)
    begun = [line.split()[:2] for said in endings for line in said.err.splitlines() if line.endswith("...")]
    assert (begun.count(["load", GOOD]), begun.count(["test", GOOD])) == (1, projects)
