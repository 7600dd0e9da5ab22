"""The files that go into a container for one run: the suite, its plan, the data and the user's own checks."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from envbuild.catalog.model import Build
from envbuild.catalog.recipe import Command
from envbuild.config.smoke import SuiteSettings, UserCheck
from envbuild.errors import InputError
from envbuild.solver.model import Cell
from envbuild.suite.cifar import Dataset
from envbuild.suite.device import Device
from envbuild.suite.required import Subject, planned_checks
from envbuild.user_files.collect import Collected, for_check
from envbuild.util.files import fingerprint, fingerprint_folder, shipped, source_files
from envbuild.util.tar import Entry
from envbuild.util.versions import dotted

# Raise it when the host comes to ask more of the same suite, so that earlier runs are repeated.
POLICY = 1
_RECIPES = ".recipes"


@functools.cache
def suite_version() -> str:
    return fingerprint(POLICY, fingerprint_folder(shipped("smoke")))[:16]


def subject_of(cell: Cell, settings: SuiteSettings) -> Subject:
    stack, image = cell.chosen, cell.chosen.image
    targets = tuple(map(dotted, sorted({target.gpu.capability for target in cell.serves if target.gpu})))

    def of(build: Build) -> Subject:
        cuda = dotted(stack.cuda.version[:2]) if build.framework.uses_cuda else None
        expect = {"framework": build.release, "cuda": cuda, "cudnn": cell.cudnn if build.framework.uses_cudnn else None}
        return Subject(build.framework, build.release, {**expect, "python": cell.python}, targets, image.compilers)

    return replace(
        of(stack.build),
        checks=settings.checks_of(cell),
        binaries=image.binaries,
        nvcc=image.devel and bool(cell.cuda),
        probes=tuple((f"axis:{axis.name}", axis.probe, value) for axis, value in image.axes if axis.probe),
        partner=of(image.partner) if image.partner else None,
    )


def collect_check_files(subject: Subject, settings: SuiteSettings) -> Collected:
    """Return the files of the user's checks and of the recipes', with what was left out of their folders."""
    collected = collect_check_files(subject.partner, settings) if subject.partner else Collected()
    for check in subject.checks:
        for name in check.files:
            if not (settings.folder / name).exists():
                raise InputError(f"the check {check.name!r} needs {settings.folder / name}, which doesn't exist")
            collected.add(for_check(settings.folder, name))
    if recipe := subject.framework.recipe:
        for name in recipe.files:
            collected.add(for_check(recipe.path.parent, name), f"{_RECIPES}/{subject.framework.name}/")
    return collected


def user_files(subject: Subject, settings: SuiteSettings) -> dict[str, Path]:
    """Return each file of the checks by its path in their working directory."""
    return collect_check_files(subject, settings).files


def libraries_to_load(subject: Subject) -> list[str]:
    """List the parts of CUDA that have to load: those that the framework links to, and those that it opens later."""
    return [*subject.framework.libraries, *subject.framework.data.get("smoke", {}).get("opens", ())]


@dataclass(frozen=True)
class Plan:
    subject: Subject
    settings: SuiteSettings
    device: Device
    dataset: Dataset
    python: str | None = "python"  # what the checks start, from the image's PATH; None for the suite's own Python

    @property
    def checks(self) -> list[str]:
        return planned_checks(self.subject, self.device.kind)

    @property
    def partner(self) -> Plan | None:
        if not (other := self.subject.partner):
            return None
        return replace(self, subject=other, device=self.device if other.framework.uses_cuda else Device())

    @property
    def time_limits(self) -> list[int]:
        """Of each check, a second framework's too."""
        own = {it.name: it.timeout for it in self.subject.checks} | {
            it.name: it.timeout for it in self.subject.commands
        }
        limits = [own.get(name) or self.settings.timeout for name in self.checks]
        return limits + (self.partner.time_limits if self.partner else [])

    @property
    def seconds(self) -> int:
        """More than the suite can take if its own time limits work."""
        return 60 + sum(limit + 15 for limit in self.time_limits)

    def entries(self, root: str) -> Iterator[Entry]:
        """The suite is then run as `ROOT/smoke --plan ROOT/plan.json`."""
        yield Entry.of_bytes(f"{root.lstrip('/')}/plan.json", json.dumps(self.document(root)).encode())
        yield from self.files(root)

    def files(self, root: str) -> Iterator[Entry]:
        """All but the plan itself, and so the same on any device."""
        at, suite = root.lstrip("/"), shipped("smoke")
        for file in source_files(suite):
            yield Entry.of_file(f"{at}/smoke/{file.relative_to(suite).as_posix()}", file)
        if self.dataset.source:
            train, test = self.dataset.records(self.settings.cifar10_images)
            yield Entry.of_bytes(f"{at}/train.bin", train)
            yield Entry.of_bytes(f"{at}/test.bin", test)
        yield Entry(f"{at}/work", mode=0o777)
        for name, file in user_files(self.subject, self.settings).items():
            yield Entry.of_file(f"{at}/work/{name}", file)

    def document(self, root: str) -> dict[str, Any]:
        subject, settings = self.subject, self.settings
        files = {"train": f"{root}/train.bin", "test": f"{root}/test.bin"} if self.dataset.source else {}
        size = {"images": settings.cifar10_images, "epochs": settings.cifar10_epochs}
        recipe, folder = subject.framework.recipe, f"{root}/work/{_RECIPES}/{subject.framework.name}"
        return {
            "framework": subject.framework.name,
            "device": self.device.kind,
            "python": self.python,
            "checks": self.checks,
            "expect": {**subject.expect, "gpu_count": self.device.count or None},
            # Where envbuild chose the packages, it knows what has to load. Elsewhere the framework's binaries tell.
            "libraries": libraries_to_load(subject) if subject.expect.get("framework") else [],
            "targets": list(subject.targets),
            "cifar10": {**files, **size, "kind": self.dataset.kind},
            "timeout": settings.timeout,
            "user_checks": [_command(check, f"{root}/work") for check in subject.checks],
            "binaries": subject.binaries,
            "probes": [dict(zip(("name", "command", "value"), probe, strict=True)) for probe in subject.probes],
            "recipe": recipe
            and {
                "folder": folder,
                "adapter": recipe.adapter,
                "commands": [_command(check, folder if recipe.files else f"{root}/work") for check in recipe.commands],
                "numerical": recipe.numerical,
            },
            "partner": self.partner and self.partner.document(root),
        }


def _command(check: UserCheck | Command, folder: str) -> dict[str, Any]:
    runs = {"command": list(check.command) or None, "script": check.script and f"{folder}/{check.script}"}
    return {"name": check.name, **runs, "timeout": check.timeout, "cwd": folder}


ROOT = "/envbuild-suite"
