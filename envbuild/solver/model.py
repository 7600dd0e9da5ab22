"""What the solver is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from envbuild.catalog import data_file
from envbuild.catalog.gpus import Gpu
from envbuild.catalog.model import Build, Cuda, Cudnn
from envbuild.catalog.recipe import axis_word
from envbuild.solver.cell_id import format_cell_id
from envbuild.solver.image import ImageSettings
from envbuild.solver.spec import FrameworkSpec
from envbuild.util.versions import AUTO, Ver, dotted, driver_text, ver

# A doubt would be a rejection if its facts were firm. Like the other levels after "reject", it only warns.
Level = Literal["reject", "doubt", "warn", "unknown"]
Support = Literal["vendor", "compatible", "unknown"]


class Reason(NamedTuple):
    rule: str
    axis: str
    message: str
    source: str
    level: Level = "reject"

    def json(self) -> dict[str, str]:
        return {"rule": self.rule, "axis": self.axis, "message": self.message, "source": self.source}


@dataclass(frozen=True, eq=False)
class Target:
    gpu: Gpu | None = None
    driver: Ver | None = None
    gpus: int | None = None
    forward_compatibility: bool = False
    name: str = ""
    node_selector: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        parts = [self.gpu and self.gpu.name, self.driver and f"driver {driver_text(self.driver)}"]
        return self.name or ", ".join(part for part in parts if isinstance(part, str))

    def json(self, objections: tuple[Reason, ...] = ()) -> dict[str, Any]:
        return {
            "name": str(self),
            "gpu": self.gpu.name if self.gpu and not self.gpu.name.startswith("sm_") else None,
            "capability": self.gpu and dotted(self.gpu.capability),
            "driver": driver_text(self.driver) if self.driver else None,
            "gpus": self.gpus,
            "served": not objections,
            "reasons": [reason.json() for reason in objections],
        }


class Request(NamedTuple):
    """One point of a matrix, as written. An empty version is for the solver to choose."""

    spec: FrameworkSpec
    cuda: Ver = AUTO
    cudnn: Ver = AUTO
    python: Ver = AUTO
    axes: tuple[tuple[str, str], ...] = ()  # the extra ones, sorted by name

    @property
    def key(self) -> str:
        return " ".join([str(self.spec), *(dotted(axis) or "auto" for axis in self[1:4]), *map("=".join, self.axes)])


class Stack(NamedTuple):
    """A request with every axis chosen."""

    build: Build
    cuda: Cuda
    cudnn: Cudnn | None
    python: Ver
    image: ImageSettings

    @property
    def builds(self) -> list[Build]:
        return [self.build, *filter(None, [self.image.partner])]


class Cell(NamedTuple):
    request: Request
    stack: Stack | None  # for a rejected cell, the nearest miss
    reasons: tuple[Reason, ...] = ()
    warnings: tuple[Reason, ...] = ()
    serves: tuple[Target, ...] = ()
    unserved: tuple[tuple[Target, tuple[Reason, ...]], ...] = ()
    odd_build: bool = False  # the request named another build than its CUDA would take

    @property
    def framework(self) -> str:
        return self.request.spec.framework.name

    def _axes(self) -> tuple[str | None, str | None, str | None, str | None]:
        """The release, CUDA, cuDNN and Python. Of a rejected cell, only what was asked for or follows from that."""
        request, stack, reasons = self[:3]
        spec, cuda, cudnn, python, _ = request
        release = None
        if stack and (not reasons or spec.is_versioned):
            release, cuda, python = stack.build.release, stack.cuda.version, stack.python
        if stack and stack.cudnn and (cudnn or (release and all(reason.axis != "cuda" for reason in reasons))):
            cudnn = stack.cudnn.version
        cudnn = cudnn[:3] if spec.framework.uses_cudnn else AUTO
        return release, dotted(cuda) or None, dotted(cudnn) or None, dotted(python) or None

    @property
    def version(self) -> str | None:
        return self._axes()[0]

    @property
    def cuda(self) -> str | None:
        return self._axes()[1]

    @property
    def cudnn(self) -> str | None:
        return self._axes()[2]

    @property
    def python(self) -> str | None:
        return self._axes()[3]

    @property
    def axes(self) -> dict[str, str | None]:
        """The extra ones. A second framework counts as one, with its release."""
        axes: dict[str, str | None] = {}
        if spec := self.request.spec.partner:
            partner = self.stack.image.partner if self.stack else None
            axes[spec.framework.name] = partner.release if partner and (spec.is_versioned or not self.reasons) else None
        return axes | dict(self.request.axes)

    @property
    def id(self) -> str:
        release, cuda, cudnn, python = self._axes()
        name = self.framework + (release or "").replace("!", "_")
        if self.odd_build:
            name += "_cu" + "".join(map(str, self.request.spec.variant))
        name = format_cell_id(name, cuda, cudnn, python)
        if self.request.axes or self.request.spec.partner:
            name += "".join(f"-{axis_word(*axis)}" for axis in self.axes.items())
        return name

    @property
    def chosen(self) -> Stack:
        """The stack of a cell that is known to be allowed."""
        assert self.stack is not None and not self.reasons
        return self.stack

    @property
    def support(self) -> Support | None:
        if self.reasons or not self.stack:
            return None
        if any(warning.level in ("unknown", "doubt") for warning in self.warnings):
            return "unknown"
        _, cuda, cudnn, _, _ = self.stack
        for build in self.stack.builds:
            same_cudnn = cudnn is None or cudnn.version[: len(build.cudnn[:3])] == build.cudnn[:3]
            if not (build.ranges or (cuda.version[:2] == build.cuda and same_cudnn)):
                return "compatible"
        return "vendor"

    @property
    def pinned(self) -> Request:
        """The request that leaves nothing to choose."""
        build, cuda, cudnn, python, image = self.chosen
        spec = self.request.spec.pinned(build.version, image.partner.version if image.partner else None)
        return Request(spec, cuda.version, cudnn.version if cudnn else AUTO, python, self.request.axes)

    def rejected(self, *reasons: Reason) -> Cell:
        """The same cell, after the resolver has shown that it can't be installed. It keeps its id."""
        return self._replace(request=self.pinned, reasons=reasons, serves=())

    def json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "framework": self.framework,
            "version": self.version,
            "cuda": self.cuda,
            "cudnn": self.cudnn,
            "python": self.python,
            "axes": self.axes,
            "support": self.support,
            "reasons": [reason.json() for reason in self.reasons],
            "warnings": [warning.json() for warning in self.warnings],
            "targets": [
                *(target.json() for target in self.serves),
                *(it.json(reasons) for it, reasons in self.unserved),
            ],
        }


def glibc_of(cell: Cell) -> Ver:
    return cell.chosen.image.glibc or ver(data_file("images")["glibc"]["assumed"])
