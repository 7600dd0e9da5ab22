"""The suite outside a matrix: on an image that anyone made, or on a Python of this machine."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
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
from envbuild.suite.cifar import Dataset, find_dataset
from envbuild.suite.foreign import Found, find_here, find_in_image
from envbuild.suite.placement import reserved
from envbuild.suite.plan import Plan
from envbuild.suite.required import Subject
from envbuild.suite.runner import NAMELESS, Candidate, run_here, run_in_image
from envbuild.suite.settings import SuiteSettings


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
    found = find_in_image(engine, image, name, wish.python or (PYTHON if ours else None), wish.framework)
    environment = {} if ours else {"HOME": "/tmp", "USER": "smoke"}
    candidate = Candidate(image.id, engine.config_digest(image), found.python, user or NAMELESS, environment)
    device = identified(device, engine, image.id)

    def run(plan: Plan, log: IO[bytes]) -> Run:
        subject = plan.subject
        if ours and subject.framework.name == claims.get("framework"):
            cuda = ".".join(claims.get("cuda", "").split(".")[:2])
            own = {
                "framework": claims.get("version"),
                "cuda": cuda,
                **{it: claims.get(it) for it in ("cudnn", "python")},
            }
            subject = replace(subject, expect={**own, **subject.expect}, compilers=claims.get("compilers") != "no")
        title = f"test {subject.framework.name} in {name} on {device}"
        with reserved(device, device, progress):
            return run_in_image(engine, candidate, replace(plan, subject=subject), log, progress, title)

    return _each_framework(name, found, device, wish, progress, run, is_image=True)


def _pulled(engine: Engine, name: str, progress: Progress) -> ImageInfo:
    try:
        with progress.step(f"pull {name}"):
            engine.pull(name)
    except MachineError as error:
        if re.search("manifest unknown|not found|does not exist|invalid reference", error.why):
            raise InputError(f"there is no image {name}", error.why, "`docker images` lists the local ones") from None
        raise
    return engine.existing(name)


def smoke_here(wish: Wish, progress: Progress) -> Finished:
    device = device_here(wish.device, wish.gpus)
    usual = [*filter(None, map(shutil.which, ("python", "python3"))), sys.executable]
    found = find_here([wish.python] if wish.python else usual, wish.framework)

    def run(plan: Plan, log: IO[bytes]) -> Run:
        return run_here(found.python, plan, log, progress, f"test {plan.subject.framework.name} on {device}")

    return _each_framework("here", found, device, wish, progress, run, is_image=False)


def _each_framework(
    name: str,
    found: Found,
    device: Device,
    wish: Wish,
    progress: Progress,
    run: Callable[[Plan, IO[bytes]], Run],
    is_image: bool,
) -> Finished:
    settings = wish.settings
    dataset = find_dataset(Store(Http()), progress, settings.cifar10_images, is_image and device.kind == "gpu")
    path = wish.log or cache_dir() / "logs" / (re.sub(r"[^\w.-]", "_", name)[-120:] + ".log")
    path.parent.mkdir(parents=True, exist_ok=True)
    runs = {}
    with path.open("w+b") as log:
        for framework, version in found.frameworks.items():
            own = tuple(check for check in settings.checks if check.when.takes_name(framework))
            subject = Subject(frameworks()[framework], version, dict(wish.expect), wish.targets, True, is_image, own)
            runs[framework] = run(Plan(subject, settings, device, dataset), log)
    return Finished(joined(runs).model_copy(update={"log": str(path)}), found.python, device, dataset)
