"""The test step on Kubernetes: each staged image is run once for each target, and recorded as a local run is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envbuild.cluster import nodes
from envbuild.cluster.carrier import Carriers
from envbuild.cluster.client import Api, Object, RefusedError
from envbuild.cluster.flight import Flight, Output, Task
from envbuild.cluster.manifest import pod_template, read_patch
from envbuild.cluster.state import Broken
from envbuild.config.project import Project
from envbuild.device import Device
from envbuild.errors import MachineError
from envbuild.evidence import Run
from envbuild.files import fingerprint
from envbuild.images.builder import recipe_of
from envbuild.net.registry import Manifest, Registry
from envbuild.pipeline.ledger import Ledger
from envbuild.pipeline.options import Options
from envbuild.pipeline.steps import described, may_be_the_hosts_doing
from envbuild.progress import Progress
from envbuild.records import StoredTarget
from envbuild.release.staging import staged_manifest
from envbuild.solver.model import Cell, Target
from envbuild.suite.cifar import Dataset
from envbuild.suite.placement import lacks_multi_gpu, why_cpu_only
from envbuild.suite.plan import Plan, subject_of
from envbuild.suite.runner import concluded, run_from_log


class Cluster:
    """What is known of it before any work."""

    def __init__(self, project: Project, options: Options) -> None:
        own = project.cluster
        self.settings = replace(
            own, namespace=options.namespace or own.namespace, in_flight=options.in_flight or own.in_flight
        )
        self.patch = read_patch(own.patch)
        self.api = Api(own.context, self.settings.namespace)
        self.api.list("jobs", limit="1")
        self.nodes: list[Object] | None = None  # if this account may not list them
        with contextlib.suppress(RefusedError):
            self.nodes = self.api.list("nodes")["items"]
        self.device = Device("gpu")
        if options.device == "cpu":
            self.device = Device(why="--device cpu was given")
        elif options.device == "auto" and self.nodes and not project.context.targets:
            self.device = self.device if any(map(nodes.has_gpus, self.nodes)) else Device(why="no node offers a GPU")


@dataclass(frozen=True)
class _Trial:
    cell: Cell
    target: Target | None
    plan: Plan
    config_digest: str | None = None
    inputs: str | None = None

    @property
    def title(self) -> str:
        return self.cell.id + (f" on {self.target}" if self.target else "")


class Fleet:
    def __init__(
        self,
        cluster: Cluster,
        staging: Registry,
        ledger: Ledger,
        dataset: Dataset,
        options: Options,
        logs: Path,
        progress: Progress,
    ) -> None:
        self.cluster, self.staging, self.ledger, self.dataset = cluster, staging, ledger, dataset
        self.options, self.logs, self.progress, self.project = options, logs, progress, ledger.project
        self.carriers = Carriers(staging)
        owner = fingerprint(staging.name, str(ledger.path.absolute()))[:16]
        self.flight = Flight(cluster.api, owner, cluster.settings, progress)
        self.runs: dict[str, list[Run]] = {}  # what this invocation found or reused for each cell
        self.reused = 0

    def run(self, cells: Sequence[Cell]) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        tasks = [task for cell in cells for task in self._tasks(cell)]
        others = {cell.id for cell in self.ledger.workspace.cells} - {cell.id for cell in cells}
        self.flight.run(tasks, spared=others)

    def _trials(self, cell: Cell) -> list[_Trial]:
        plan = Plan(subject_of(cell, self.project.suite), self.project.suite, self.cluster.device, self.dataset)
        if plan.device.kind == "gpu" and (why := why_cpu_only(cell)):
            self.progress.say(f"{cell.id}: testing on the CPU, because {why}")
            plan = replace(plan, device=Device(why=why))
        if plan.device.kind == "cpu":
            return [_Trial(cell, None, plan)]
        targets = [it for it in cell.serves if not self.options.targets or str(it) in self.options.targets]
        if (alone := lacks_multi_gpu(cell)) and any((it.gpus or 1) > 1 for it in targets):
            self.progress.say(f"{cell.id}: testing on one GPU, because its recipe has no multi-gpu check")
        return [
            _Trial(
                cell, target, replace(plan, device=Device("gpu", asked=1 if alone or not target else target.gpus or 1))
            )
            for target in ({(str(it), it.gpus): it for it in targets}.values() if cell.serves else [None])
        ]

    def _tasks(self, cell: Cell) -> list[Task]:
        trials = self._trials(cell)
        try:
            if fault := self.ledger.workspace.faults.get(cell.id):
                raise fault
            image = self._image(cell)
            tasks = [task for trial in trials if (task := self._task(trial, image))]
        except MachineError as error:
            tasks = []
            for trial in trials:
                self._take(trial, Broken(described(error)))
        return tasks

    def _image(self, cell: Cell) -> Manifest:
        """One that was built here must be the very one that is staged."""
        image = staged_manifest(self.staging, cell.id, recipe_of(cell, self.ledger.lock))
        reference, outcome = f"{self.staging.name}@{image.digest}", self.ledger.outcomes[cell.id]
        assert image.config_digest
        if self.options.stage and outcome.staged != reference:
            raise MachineError(f"another run has staged another image of {cell.id}", hint="run again")
        self.ledger.record(
            cell, f"{self.options.repository}:{cell.id}-{image.config_digest[7:19]}", image.config_digest, None
        )
        self.ledger.record_staged(cell, reference)
        return image

    def _task(self, trial: _Trial, image: Manifest) -> Task | None:
        """None if an earlier run stands."""
        cell, plan, known = trial.cell, trial.plan, self.cluster.nodes or []
        assert image.config_digest
        terms, hardware = [], None
        if plan.device.kind == "gpu":
            floor = self.project.catalog.driver_floor(cell.chosen.cuda)
            terms = nodes.terms_for(trial.target or Target(), floor[0] if floor else None, known)
            hardware = nodes.hardware_of(nodes.matching(known, terms))
        asked = self.ledger.inputs(cell, image.config_digest, plan), trial.target and trial.target.json()
        inputs = (
            fingerprint(asked, hardware, self.cluster.patch)[:32] if hardware or plan.device.kind == "cpu" else None
        )
        if inputs and (earlier := self.ledger.run_with(cell, inputs)):
            self.runs.setdefault(cell.id, []).append(earlier)
            self.reused += 1
            return None
        suite = self.carriers.reference(cell.id, image, plan)
        reference = f"{self.staging.name}@{image.digest}"
        template = pod_template(reference, suite, plan, terms, self.cluster.settings, self.cluster.patch)
        take = functools.partial(self._take, replace(trial, config_digest=image.config_digest, inputs=inputs))
        return Task(cell.id, trial.title, template, take, fingerprint(asked, template))

    def _take(self, trial: _Trial, result: Output | Broken) -> None:
        cell, plan, draft = trial.cell, trial.plan, self.logs / f"{trial.cell.id}.running.log"
        with draft.open("w+b") as log:
            if isinstance(result, Broken):
                run = concluded(Run(config_digest=trial.config_digest, device=plan.device.kind, error=result.why), log)
            else:
                log.write(f"envbuild: on the node {result.node}\n".encode())
                run = run_from_log(plan, result.log, result.ending, trial.config_digest, log)
        named = run.gpu or run.device == "cpu"
        inputs = trial.inputs if named and not may_be_the_hosts_doing(run, plan) else None
        run = run.model_copy(
            update={"target": trial.target and StoredTarget(**trial.target.json()).label, "inputs": inputs}
        )
        path = draft.replace(self.ledger.log_path(cell, run, self.logs))
        run = run.model_copy(update={"log": str(path), "standard": self.ledger.standard(cell)})
        self.ledger.record(cell, self.ledger.outcomes[cell.id].image, trial.config_digest, run)
        self.runs.setdefault(cell.id, []).append(run)
        self.progress.say(f"{trial.title}: {run.status}" + f" (log: {path})" * (run.status in ("failed", "error")))
