"""One cell's conda packages: its Python with whatever else it asks for, and its compilers in a prefix of their own."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass

from packaging.utils import canonicalize_name

from envbuild.catalog.model import CONDA
from envbuild.catalog.nvidia import applicable
from envbuild.lock.conflicts import RejectedError
from envbuild.lock.file import Lock, LockedFile, python_of
from envbuild.net import conda
from envbuild.solver.model import Cell, Stack, glibc_of
from envbuild.solver.supply import conda_cuda, from_conda, toolchain
from envbuild.util.versions import dotted, ver

_RUNTIMES = ("cudatoolkit", "cuda-cudart")


@dataclass(frozen=True)
class Environment:
    files: list[LockedFile]
    toolchain: list[LockedFile]
    asked: list[str]  # beyond Python

    @property
    def has_cuda(self) -> bool:
        return any(file.name in _RUNTIMES for file in self.files)

    @property
    def python_packages(self) -> Mapping[str, str]:
        """Those that no wheel may replace, known by their build strings."""
        files = [file for file in self.files if self.asked and re.search(r"[-_]py[\dh_][^-]*$", file.filename)]
        return {canonicalize_name(file.name): file.version for file in files}


def conda_package(file: LockedFile) -> conda.CondaPackage:
    """Return a locked conda file as the channel's client takes it."""
    return conda.CondaPackage(file.filename, file.name, file.version, file.size, file.sha256, file.subdir)


def _locked(package: conda.CondaPackage) -> LockedFile:
    return LockedFile(index=CONDA, **asdict(package))


def asked_of_conda(stack: Stack) -> list[str]:
    return [*stack.image.conda, *(conda_cuda(stack) if from_conda(*stack[:3]) else ())]


class CondaResolver:
    def __init__(self, old: Lock, update: Collection[str]) -> None:
        self.old, self.update = old, update
        self._solve_python = functools.cache(conda.solve_python)

    def resolve(self, cell: Cell) -> Environment:
        stack, locked = cell.chosen, self.old.cells.get(cell.id)
        asked, compilers = asked_of_conda(stack), toolchain(stack, glibc_of(cell))
        earlier = [file for file in self.old.files_of(cell.id) if not file.is_wheel] if locked else []
        tools = [file for file in earlier if locked and file.filename in locked.toolchain]
        return Environment(
            self._with_packages(cell, asked, [it for it in earlier if it not in tools])
            if asked
            else self._python(cell),
            self._solve(
                cell,
                conda.CondaQuestion(compilers, glibc_of(cell), platform=stack.image.platform),
                tools,
                "the compilers",
            )
            if compilers
            else [],
            asked,
        )

    def _python(self, cell: Cell) -> list[LockedFile]:
        wanted, glibc = cell.chosen.python, glibc_of(cell)
        for _, other in sorted(self.old.cells.items(), key=lambda pair: pair[0] != cell.id):
            files = [self.old.files[filename] for filename in other.python]
            fits = python_of(files)[: len(wanted)] == wanted and ver(other.glibc) <= glibc and not other.conda
            if fits and not any(file.name in self.update for file in files):
                return files
        try:
            return list(map(_locked, self._solve_python(wanted, glibc, cell.chosen.image.platform)))
        except conda.UnsolvableError as error:
            raise RejectedError("python-release", "python", str(error), "conda-forge") from None

    def _with_packages(self, cell: Cell, asked: Sequence[str], earlier: Sequence[LockedFile]) -> list[LockedFile]:
        stack = cell.chosen
        cuda, numpy = dotted(stack.cuda.version[:2]), _numpy(stack)
        limits = [f"{name}={cuda}" for name in ("cudatoolkit", "cuda-version") if cuda]
        limits += [f"cudnn={stack.cudnn}"] * bool(stack.cudnn) + [f"numpy {numpy}"] * bool(numpy)

        def solve(specs: Sequence[str]) -> list[LockedFile]:
            specs = [conda.python_spec(stack.python), *specs]
            question = conda.CondaQuestion(
                specs, glibc_of(cell), limits, stack.image.conda_omit, cuda, stack.image.platform
            )
            return self._solve(cell, question, earlier, ", ".join(specs[1:]) + f" on Python {dotted(stack.python)}")

        files = solve(asked)
        runtime = next((file for file in files if file.name in _RUNTIMES), None)
        if runtime is None or from_conda(*stack[:3]):
            return files
        if not (cuda and all(build.limits for build in stack.builds)):
            has = "takes CUDA from wheels" if cuda else "names no CUDA"
            message = f"the conda packages bring {runtime.name} {runtime.version}, and {stack.build} {has}"
            raise RejectedError("mixed-cuda", "package", message, "conda-forge")
        return solve(
            [*asked, *conda_cuda(stack)]
        )  # a recipe's packages need conda's CUDA, so all of it comes from there

    def _solve(
        self, cell: Cell, question: conda.CondaQuestion, earlier: Sequence[LockedFile], what: str
    ) -> list[LockedFile]:
        try:
            preferred = [conda_package(file) for file in earlier if file.name not in self.update]
            return list(map(_locked, conda.solve(question, preferred)))
        except conda.UnsolvableError as error:
            raise RejectedError(
                "resolution", "package", f"conda can't install {what}: {error}", "conda-forge"
            ) from None


def _numpy(stack: Stack) -> str:
    """What the wheels ask of NumPy, should conda be the one to supply it."""
    named = [str(it.specifier) for it in applicable(stack.image.packages, stack.python) if it.name == "numpy"]
    return ",".join(filter(None, [*named, *(limit for it in stack.builds for limit in (it.numpy, it.numpy_abi))]))
