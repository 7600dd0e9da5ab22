"""Times the changes that people make all day, with envbuild and with a Dockerfile that uses uv, on one engine.

It needs root or sudo, a `docker` command that has BuildKit, 25 GB and a quarter of an hour.
ENVBUILD_TEST_CONTAINERD chooses the containerd store, as it does for the tests.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.build.rig import Figures, blob_sizes, call
from benchmarks.daily.contenders import Dockerfile, Envbuild, make_tools_image
from benchmarks.daily.scenario import Scenario
from benchmarks.support import ENVBUILD, compile_envbuild, engine_with_registry_image, use_engines_own_client
from envbuild.engine import Engine
from envbuild.images.blueprint import find_blueprint
from envbuild.util.cache import cache_dir
from tests.support.registry import running_registry

Contender = Envbuild | Dockerfile
_CODE_CHANGES = 3
_SECOND_PROJECTS = 3
_REPEATS = 5  # of a command that changes nothing


def seconds(work: Callable[[], object]) -> float:
    """Return the time that some work takes."""
    os.sync()  # earlier work's unwritten pages are not this step's cost
    started = time.monotonic()
    work()
    return round(time.monotonic() - started, 2)


def measure_changes(contender: Contender, folder: Path, cell: str, repository: str | None) -> Iterator[Figures]:
    """Build a project from empty caches and change it in each way. After every step, yield the figures that are new.

    `cell` is the image of the bare cell. With a repository, the first change of a package is also pushed.
    """
    scenario = contender.scenario
    project = folder / "first"
    scenario.write_project(project)
    build = functools.partial(contender.build, project)
    yield {"a new project, nothing of it cached": seconds(build)}

    if repository:
        contender.push(project, repository)
    times: list[float] = []
    for release in scenario.releases[1:]:
        yield {}
        scenario.write_requirements(project, release)
        times.append(seconds(build))
        if len(times) == 1:
            yield {"one package, the first time": times[0]}
            yield {"one package: bytes pushed": _bytes_pushed(contender, project, repository)} if repository else {}
    yield {"one package, median": statistics.median(times)}

    times = []
    for number in range(1, _CODE_CHANGES + 1):
        scenario.write_line(project, number)
        times.append(seconds(build))
    yield {"one line of code, median": statistics.median(times)}

    yield {"a new apt package": seconds(lambda: build(has_apt=True))}
    yield {"a new apt package: CUDA layers loaded": _cuda_layers_not_shared(cell, build(has_apt=True))}


def measure_second_project(contender: Contender, folder: Path, cell: str) -> Iterator[Figures]:
    """Build the project anew several times, on an engine that has only the bare cell. Yield after each time."""
    second = folder / "second"
    times = []
    for number in range(_SECOND_PROJECTS):
        yield {}
        _remove_images_but(cell)
        shutil.rmtree(second, ignore_errors=True)
        contender.scenario.write_project(second)
        requirements = second / "requirements.txt"
        requirements.write_text(f"# project {number}\n{requirements.read_text()}")
        times.append(seconds(lambda: contender.build(second)))
        cuda_layers = _cuda_layers_not_shared(cell, contender.build(second))
    yield {
        "a second project, its packages cached, median": statistics.median(times),
        "a second project: CUDA layers loaded": cuda_layers,
    }


def _bytes_pushed(contender: Contender, project: Path, repository: str) -> int:
    """Push the image that was last built, and return how much the repository grew."""
    before = blob_sizes(repository)
    contender.push(project, repository)
    return sum(size for digest, size in blob_sizes(repository).items() if digest not in before)


def measure_starts(envbuild: Envbuild, project: Path) -> Figures:
    """Time the commands that find nothing to build, in a project that is built. The first of them runs the suite."""
    image = envbuild.build(project)
    figures = {"the suite": seconds(lambda: envbuild(project, "matrix", "--build", "--device", "cpu"))}
    commands: dict[str, Callable[[], object]] = {
        "an unchanged matrix --build": lambda: envbuild(project, "matrix", "--build", "--device", "cpu"),
        "envbuild run": lambda: envbuild(project, "run", "--device", "cpu", "--", "true"),
        "docker run": lambda: call("docker", "run", "--rm", "--pull", "never", "--network", "none", image, "true"),
    }
    for name, command in commands.items():
        command()  # The first `run` after a build or a test looks at everything, and notes what it saw.
        figures[f"{name}, median"] = statistics.median(seconds(command) for _ in range(_REPEATS))
    return figures


def _cuda_layers_not_shared(cell: str, image: str) -> int:
    """Count the cell's layers with NVIDIA's wheels that an image doesn't have in the same place on the same layers."""
    engine = Engine()
    of_cell = engine.existing(cell)
    record = next(cache_dir().glob(f"blueprints/{cell.rpartition('-')[2]}*.json"))
    blueprint = find_blueprint(record.stem)
    assert blueprint
    of_image = engine.existing(image).layers
    return sum(
        of_image[:height] != of_cell.layers[:height]
        for height, layer in enumerate(blueprint.layers, 1)
        if any(filename.startswith("nvidia") for _, filename in layer.wheels)
    )


def _remove_images_but(cell: str) -> None:
    """Remove every image that is built on the cell. The caches of envbuild and of uv stay."""
    engine = Engine()
    bare = engine.existing(cell)
    for image in map(engine.existing, engine.image_ids()):
        is_on_a_cell = "org.envbuild.cell" in (image.config.get("Labels") or {})
        if is_on_a_cell and image.id != bare.id:
            call("docker", "rmi", "--force", *(image.tags or [image.id]))


def _in_turn(steps: Mapping[str, Iterator[Figures]]) -> dict[str, Figures]:
    """Let each contender take one step after another's, as a shared machine's speed drifts within minutes."""
    figures: dict[str, Figures] = {name: {} for name in steps}
    for new_figures in zip(*steps.values(), strict=True):
        for name, new in zip(steps, new_figures, strict=True):
            figures[name] |= new
            if new:
                print(f"{name}: {new}", flush=True)
    return figures


def compete(folder: Path, scenario: Scenario, command: Sequence[str], registry: str) -> dict[str, Figures]:
    """Build the bare cell, and return the figures of each contender on it."""
    envbuild = Envbuild(command, scenario)
    scenario.write_matrix(folder / "bare", is_bare=True)
    cell = envbuild.build_as_it_is(folder / "bare")
    files_of_cell = {*cache_dir().glob("files/*"), *cache_dir().glob("bytecode/*")}
    make_tools_image(folder / "tools")
    repository = f"{registry}/images"
    contenders: dict[str, Contender] = {
        "envbuild": envbuild,
        "uv": Dockerfile(name="uv", cell=cell, scenario=scenario, compiles_bytecode=False),
        "uv-bytecode": Dockerfile(name="uv-bytecode", cell=cell, scenario=scenario, compiles_bytecode=True),
    }
    steps = {}
    for name, contender in contenders.items():
        shutil.rmtree(folder / name, ignore_errors=True)
        steps[name] = itertools.chain(
            measure_changes(contender, folder / name, cell, None if name == "uv-bytecode" else repository),
            measure_second_project(contender, folder / name, cell),
        )
    figures = _in_turn(steps)
    figures["envbuild"] |= measure_starts(envbuild, folder / "envbuild" / "second")
    _remove_images_but(cell)
    call("docker", "builder", "prune", "--all", "--force")
    for path in {*cache_dir().glob("files/*"), *cache_dir().glob("bytecode/*")} - files_of_cell:
        path.unlink()  # a later benchmark in this folder has to get them too
    return figures


def main() -> None:
    """Run the benchmark with a cache and an engine of its own, and print its figures as JSON."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.daily", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the cell's downloads, which a later run uses again")
    folder = parser.parse_args().folder.absolute()
    os.environ["ENVBUILD_CACHE"] = str(folder / "cache")
    os.environ.setdefault("ENVBUILD_CIFAR10", "generated")
    # uv in a Dockerfile knows nothing of the indexes in pip's settings, so envbuild goes without them too.
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        del os.environ[name]
    os.environ["PIP_CONFIG_FILE"] = os.devnull
    compile_envbuild()
    with engine_with_registry_image() as engine_url, running_registry(engine_url) as registry:
        os.environ["DOCKER_HOST"] = engine_url
        use_engines_own_client(folder)
        print(json.dumps(compete(folder, Scenario(), ENVBUILD, registry), indent=1))


if __name__ == "__main__":
    main()
