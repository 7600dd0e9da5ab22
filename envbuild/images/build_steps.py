"""Runs the user's build steps on top of a cell's packages. Each leaves a cached layer."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from envbuild.engine import NO_GPUS, Gpus, Launch
from envbuild.errors import MachineError
from envbuild.images import PYTHON
from envbuild.images.addition_containers import fetch_file, keep_layer, run_to_end
from envbuild.images.additions import contents_of, source_pins, step_variables, user_files
from envbuild.images.layers import Layer
from envbuild.images.loader import Built, Loader
from envbuild.images.scripts import BUILD_FOLDER, BUILD_FOLDER_IN_TAR, script_container, scripts_fingerprint
from envbuild.images.step_cache import Outcome, StepFiles, find_outcome, keep_outcome
from envbuild.solver.image import ImageSettings, Source, Step
from envbuild.solver.model import Cell
from envbuild.util.files import fingerprint
from envbuild.util.progress import Progress
from envbuild.util.shell import strict_script
from envbuild.util.tar import Entry

_STEPS_COMMAND = (PYTHON, "-IBS", f"{BUILD_FOLDER}/steps.py")
_MOST_STEP_LAYERS = 8  # An image holds about 125 layers, and its packages may take 100.
_MOST_CARRIED_FROM_LAST = 100_000_000  # bytes that are kept in case another step is added
Config = Mapping[str, Any]


@dataclass(frozen=True)
class _StepGroup:
    """Consecutive steps that share a container, a layer and a place in the cache. As a rule it is a single step."""

    scripts: list[tuple[int, str]]  # each with its number among all the image's steps, from 1
    gpu: bool
    network: bool

    @property
    def title(self) -> str:
        first, last = self.scripts[0][0], self.scripts[-1][0]
        return f"step {first}" if first == last else f"steps {first} to {last}"


def _group_steps(steps: Sequence[Step]) -> list[_StepGroup]:
    """Give each step a group. Of too many, the earliest share one, where they agree on a GPU and the network."""
    groups: list[_StepGroup] = []
    surplus = len(steps) - _MOST_STEP_LAYERS
    for number, step in enumerate(steps, 1):
        if surplus > 0 and groups and (groups[-1].gpu, groups[-1].network) == (step.gpu, step.network):
            surplus -= 1
        else:
            groups.append(_StepGroup([], gpu=step.gpu, network=step.network))
        groups[-1].scripts.append((number, strict_script(step.run)))
    return groups


def _layers_of(outcomes: Sequence[Outcome]) -> list[Layer]:
    return [outcome.layer for outcome in outcomes if outcome.layer]


def _can_be_resumed(outcome: Outcome) -> bool:
    """Tell whether the cache has all that a later step needs of an earlier one."""
    return outcome.is_resumable and (outcome.carried is None or outcome.carried.is_kept())


class StepRunner:
    """Runs cells' build steps.

    `fetch` returns the path of a source in the cache. `gpus` returns the GPUs for a step, or raises if there are none.
    """

    def __init__(
        self,
        loader: Loader,
        fetch: Callable[[Source], Path],
        gpus: Callable[[], Gpus],
        offline: bool,
        progress: Progress,
    ) -> None:
        self._loader = loader
        self._engine = loader.engine
        self._fetch = fetch
        self._gpus = gpus
        self._offline = offline
        self._progress = progress

    def check_prerequisites(self, image: ImageSettings) -> None:
        """Raise if a step needs a GPU or the network and can't have it."""
        if any(step.gpu for step in image.steps):
            self._gpus()
        if self._offline and any(step.network for step in image.steps):
            raise MachineError("a build step needs the network, and --offline was given")

    def layers(self, cell: Cell, below: Sequence[Layer], config: Config, log: IO[bytes]) -> list[Layer]:
        """Return the layers of a cell's build steps on top of those `below`. It runs the steps that the cache lacks."""
        groups = _group_steps(cell.chosen.image.steps)
        files = StepFiles(user_files(cell.chosen.image) if groups else {})
        start = [contents_of(below), config, step_variables(cell), source_pins(cell.chosen.image)]

        def key_after(earlier: Sequence[Outcome]) -> str:
            group = groups[len(earlier)]
            scripts = [script for _, script in group.scripts]
            step = [scripts, group.gpu, group.network, files.seen_unopened("\n".join(scripts))]
            return fingerprint(scripts_fingerprint(), start, [outcome.keys for outcome in earlier], step)

        outcomes: list[Outcome] = []
        while len(outcomes) < len(groups) and (found := find_outcome(key_after(outcomes), files)):
            outcomes.append(found)
        if len(outcomes) < len(groups):
            outcomes = list(itertools.takewhile(_can_be_resumed, outcomes))
        for group in groups[: len(outcomes)]:
            log.write(f"envbuild: the cache has {group.title}\n".encode())
        for group in groups[len(outcomes) :]:
            key = key_after(outcomes)
            outcome = find_outcome(key, files)  # The step before may have made the same as it did last time.
            if not (outcome and _can_be_resumed(outcome)):
                inputs = _step_inputs(cell.chosen.image, group, outcomes, files, is_last=group is groups[-1])
                with self._progress.step(f"run {group.title} of {cell.id}"):
                    outcome, read = self._run(cell, group, [*below, *_layers_of(outcomes)], config, inputs, log)
                keep_outcome(key, outcome, files, read)
            outcomes.append(outcome)

        layers = _layers_of(outcomes)
        if layers:  # With these as its sources, `prune` spares what the steps carry for as long as the image is in use.
            carried = tuple(outcome.carried.key for outcome in outcomes if outcome.carried)
            layers[-1] = replace(layers[-1], sources=carried)
        return layers

    def _run(
        self,
        cell: Cell,
        group: _StepGroup,
        below: Sequence[Layer],
        config: Config,
        inputs: Sequence[Entry],
        log: IO[bytes],
    ) -> tuple[Outcome, list[str]]:
        """Run some steps in a container. Return what they made, and the names of the user's files that they read."""
        sources = [
            Entry.of_file(f"{BUILD_FOLDER_IN_TAR}/sources/{number}", self._fetch(source))
            for number, source in enumerate(sorted(cell.chosen.image.sources))
        ]
        with (
            self._loader.scaffold(below, config, cell.platform) as scaffold,
            script_container(self._engine, self._steps_launch(cell, scaffold, group), [*inputs, *sources]) as container,
        ):
            run_to_end(container, log)
            with fetch_file(container, f"{BUILD_FOLDER}/outcome.json") as file:
                said = json.load(file)
            layer = keep_layer(container) if said["has_layer"] else None
            carried = keep_layer(container, f"{BUILD_FOLDER}/carried.tar") if said["has_carried"] else None
        return Outcome(layer, carried, said["is_resumable"]), said["read"]

    def _steps_launch(self, cell: Cell, scaffold: Built, group: _StepGroup) -> Launch:
        gpus = self._gpus() if group.gpu else NO_GPUS
        variables = self._engine.emulation_variables(cell.platform) | step_variables(cell)
        return Launch(scaffold.id, _STEPS_COMMAND, gpus=gpus, environment=variables, network=group.network)


def _step_inputs(
    image: ImageSettings, group: _StepGroup, earlier: Sequence[Outcome], files: StepFiles, is_last: bool
) -> list[Entry]:
    """Return the files for a container of steps, but for the sources: its plan, the user's, and what is carried."""
    carried = [outcome.carried for outcome in earlier if outcome.carried]
    plan = {
        "sources": [source.name for source in sorted(image.sources)],  # A folder has to come before what goes in it.
        "files": list(files.paths),
        "carried": len(carried),
        "steps": group.scripts,
        "most_carried": _MOST_CARRIED_FROM_LAST if is_last else None,
    }
    inputs = [Entry.of_bytes(f"{BUILD_FOLDER_IN_TAR}/steps.json", json.dumps(plan).encode())]
    inputs += [Entry.of_file(f"{BUILD_FOLDER_IN_TAR}/work/{name}", path) for name, path in files.paths.items()]
    inputs += [_as_file(f"{BUILD_FOLDER_IN_TAR}/carried/{number}", layer) for number, layer in enumerate(carried)]
    return inputs


def _as_file(path: str, layer: Layer) -> Entry:
    size, blocks = layer.plain()
    return Entry(path, size, lambda: blocks)
