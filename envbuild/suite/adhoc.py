"""The suite outside a matrix: on an image that anyone made, or on a Python of this machine."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from envbuild.catalog import frameworks
from envbuild.device import Device, choose_device, device_here, identified
from envbuild.engine import Engine, ImageInfo
from envbuild.errors import InputError, MachineError
from envbuild.evidence import Run, joined
from envbuild.files import cache_dir
from envbuild.images import PYTHON
from envbuild.net.http import Http
from envbuild.net.store import Store
from envbuild.progress import Progress
from envbuild.solver.model import Cell
from envbuild.suite.cifar import Dataset, find_dataset
from envbuild.suite.foreign import Found, find_here, find_in_image
from envbuild.suite.placement import reserved, why_cpu_only
from envbuild.suite.plan import Plan, collect_check_files, subject_of
from envbuild.suite.required import Subject
from envbuild.suite.runner import NAMELESS, Candidate, run_here, run_in_image
from envbuild.suite.settings import SuiteSettings, UserCheck
from envbuild.user_files.collect import left_out_notes


@dataclass(frozen=True)
class Wish:
    framework: str | None
    python: str | None
    device: str
    gpus: str | None
    expect: Mapping[str, str]
    targets: tuple[str, ...]
    settings: SuiteSettings
    log: Path | None
    cells: Mapping[str, Cell] = field(default_factory=dict)  # of the matrix file, by id


@dataclass(frozen=True)
class Finished:
    run: Run
    python: str
    device: Device
    dataset: Dataset


def smoke_image(name: str, user: str | None, wish: Wish, progress: Progress) -> Finished:
    engine = Engine()
    device = choose_device(engine, wish.device, wish.gpus)
    image = engine.image(name) or _pulled(engine, name, progress)
    if image.architecture != "amd64":
        raise InputError(f"{name} is for {image.architecture}", "the suite tests linux/amd64 images")
    # An image of envbuild's is held to the cell that it names, and has to do without a home or a user's name.
    labels = image.config.get("Labels") or {}
    claims = {key.removeprefix("org.envbuild."): it for key, it in labels.items() if key.startswith("org.envbuild.")}
    ours = "cell" in claims and wish.python in (None, PYTHON)
    described = _described(name, claims, wish) if ours else None
    if described:
        found, subjects = Found(PYTHON, {}), [described]
    else:
        found = find_in_image(engine, image, name, wish.python or (PYTHON if ours else None), wish.framework)
        subjects = [_as_labelled(it, claims) if ours else it for it in _subjects(found, wish, is_image=True)]
    environment = {} if ours else {"HOME": "/tmp", "USER": "smoke"}
    candidate = Candidate(image.id, engine.config_digest(image), found.python, user or NAMELESS, environment)
    if described and device.kind == "gpu" and (why := why_cpu_only(wish.cells[claims["cell"]])):
        device = Device(why=why)
    device = identified(device, engine, image.id)

    def run(plan: Plan, log: IO[bytes]) -> Run:
        title = f"test {plan.subject.framework.name} in {name} on {device}"
        plan = replace(plan, python="python") if ours and not wish.python else plan
        with reserved(device, device, progress):
            return run_in_image(engine, candidate, plan, log, progress, title)

    return _each(name, subjects, found.python, device, wish, progress, run)


def _described(name: str, claims: Mapping[str, str], wish: Wish) -> Subject | None:
    """For a cell that is more than its labels tell, what the matrix file asks of it."""
    cell, framework = wish.cells.get(claims["cell"]), claims.get("framework")
    if wish.framework not in (None, framework):
        return None
    if cell is None:
        if framework not in frameworks():
            hint = f"pass -f with the matrix file that has {claims['cell']}"
            raise InputError(f"{name} can't be tested by itself", "its checks are in its recipe", hint)
        return None
    subject = subject_of(cell, wish.settings)
    if not (subject.framework.recipe or cell.axes or subject.binaries or subject.nvcc):
        return None
    return replace(subject, expect={**subject.expect, **wish.expect}, targets=wish.targets or subject.targets)


def _as_labelled(subject: Subject, claims: Mapping[str, str]) -> Subject:
    name = subject.framework.name
    if not (release := claims.get("version" if name == claims.get("framework") else f"axes.{name}")):
        return subject
    own = {
        "framework": release,
        "cuda": ".".join(claims.get("cuda", "").split(".")[:2]),
        "python": claims.get("python"),
    }
    own["cudnn"] = claims.get("cudnn") if subject.framework.uses_cudnn else None
    return replace(subject, expect={**own, **subject.expect}, compilers=claims.get("compilers") != "no")


def _pulled(engine: Engine, name: str, progress: Progress) -> ImageInfo:
    try:
        with progress.step(f"pull {name}"):
            engine.pull(name)
    except MachineError as error:
        if re.search("manifest unknown|not found|does not exist|invalid reference", error.why):
            raise InputError(f"there is no image {name}", error.why, "`docker images` lists the local ones") from None
        hint = error.hint or "`docker images` lists the local ones"
        raise MachineError(f"{name} is not a local image, and can't be pulled", error.why, hint) from error
    return engine.existing(name)


def smoke_here(wish: Wish, progress: Progress) -> Finished:
    device = device_here(wish.device, wish.gpus)
    usual = [*filter(None, map(shutil.which, ("python", "python3"))), sys.executable]
    found = find_here([wish.python] if wish.python else usual, wish.framework)

    def run(plan: Plan, log: IO[bytes]) -> Run:
        return run_here(found.python, plan, log, progress, f"test {plan.subject.framework.name} on {device}")

    return _each("here", _subjects(found, wish, is_image=False), found.python, device, wish, progress, run)


def _subjects(found: Found, wish: Wish, is_image: bool) -> list[Subject]:
    def own(name: str) -> tuple[UserCheck, ...]:
        return tuple(check for check in wish.settings.checks if check.when.takes_name(name) and not check.when.axes)

    return [
        Subject(frameworks()[name], version, dict(wish.expect), wish.targets, True, is_image, own(name))
        for name, version in found.frameworks.items()
    ]


def _each(
    name: str,
    subjects: Sequence[Subject],
    python: str,
    device: Device,
    wish: Wish,
    progress: Progress,
    run: Callable[[Plan, IO[bytes]], Run],
) -> Finished:
    settings, is_image = wish.settings, subjects[0].is_image
    dataset = find_dataset(Store(Http()), progress, settings.cifar10_images, is_image and device.kind == "gpu")
    path = wish.log or cache_dir() / "logs" / (re.sub(r"[^\w.-]", "_", name)[-120:] + ".log")
    path.parent.mkdir(parents=True, exist_ok=True)
    runs = {}
    with path.open("w+b") as log:
        for subject in subjects:
            for note in left_out_notes("the checks' files", collect_check_files(subject, settings).left_out):
                progress.say(note)
            runs[subject.framework.name] = run(Plan(subject, settings, device, dataset, python=None), log)
    return Finished(joined(runs).model_copy(update={"log": str(path)}), python, device, dataset)
