"""Chooses the conda packages of one cell.

A cell has up to two sets of them. One is its Python, with whatever else it asks of conda-forge. The other is its
toolchain: the compilers, which are installed in a prefix of their own.
"""

from __future__ import annotations

import datetime
import functools
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from envbuild.catalog.model import CONDA, NO_CUDA
from envbuild.catalog.nvidia import applicable
from envbuild.lock.conflicts import RejectedError
from envbuild.lock.file import Lock, LockedCell, LockedFile, conda_prefix, python_of
from envbuild.lock.pythons import recent_python
from envbuild.net.conda_question import CondaPackage, CondaQuestion, UnsolvableError, python_spec
from envbuild.solver.compat import compat_package
from envbuild.solver.model import Cell, Stack, glibc_of
from envbuild.solver.supply import FIRST_NVCC, conda_cuda, from_conda, needs_nvcc, toolchain
from envbuild.util.versions import dotted, ver

_CUDA_RUNTIMES = ("cudatoolkit", "cuda-cudart")
_LARGE_CUDA_PACKAGES = ("cudatoolkit", "cudnn", "libcudnn", "nccl")
_PLAIN_LIMIT = re.compile(r"(==|!=|[<>]=?)[0-9.]+|==[0-9.]+\.\*")  # one that means the same to pip and to conda
# The build string of a Python package has a part such as "py312" or "pyhd8ed1ab". It ends the file's name.
_PYTHON_BUILD_STRING = re.compile(r"[-_]py[\dh_][^-]*$")


@dataclass(frozen=True, kw_only=True)
class CondaEnvironment:
    """The conda packages that were chosen for one cell."""

    files: list[LockedFile]  # Python, and all that shares its prefix
    toolchain: list[LockedFile]
    asked: list[str]  # the specs that the cell asked for beyond Python

    @property
    def has_cuda(self) -> bool:
        """Whether the CUDA runtime is among the packages."""
        return any(file.name in _CUDA_RUNTIMES for file in self.files)

    @property
    def without_cuda(self) -> list[LockedFile]:
        """The files, less the large ones of CUDA and cuDNN."""
        return [file for file in self.files if file.name not in _LARGE_CUDA_PACKAGES]

    @property
    def python_packages(self) -> Mapping[str, str]:
        """The version of each Python package that conda supplies, and that no wheel may replace."""
        if not self.asked:
            return {}
        files = [file for file in self.files if _PYTHON_BUILD_STRING.search(file.filename)]
        return {file.normalized_name: file.version for file in files}


class CondaResolver:
    """Chooses each cell's conda packages. It keeps to the files of the `old` lock, except for those in `update`."""

    def __init__(self, old: Lock, update: Collection[str], as_of: datetime.date | None) -> None:
        self._as_of = as_of
        self._one_at_a_time = threading.Lock()
        self._old = old
        self._update = update
        self._solve_python = functools.cache(recent_python)

    def resolve(self, cell: Cell) -> CondaEnvironment:
        """Return the cell's conda packages. Raises RejectedError if conda-forge has none that fit."""
        asked = _specs_beyond_python(cell)
        files = self._python_with_packages(cell, asked) if asked else self._python_alone(cell)
        return CondaEnvironment(files=files, toolchain=self._toolchain(cell), asked=asked)

    def compilers(self, cell: Cell, with_nvcc: bool) -> list[LockedFile]:
        """Return the compilers that building a package from source takes and that the cell's image lacks.

        conda-forge has no nvcc before CUDA 12, so a build that needs one and whose base has none will fail.
        """
        stack = cell.chosen
        image = stack.image
        as_devel = stack._replace(image=replace(image, flavour="devel"))
        if with_nvcc and not image.devel and needs_nvcc(as_devel):
            specs = toolchain(as_devel, glibc_of(cell)) if stack.cuda.version >= FIRST_NVCC else []
        elif not (image.compilers or image.devel or image.gcc):
            specs = toolchain(as_devel._replace(cuda=NO_CUDA), glibc_of(cell))
        else:
            specs = []
        if not specs:
            return []
        old_files = [
            self._old.files[name]
            for locked in self._old.cells.values()
            for build in locked.builds
            for name in build.toolchain
            if _is_for(cell, self._old.files[name])
        ]
        question = CondaQuestion(specs, glibc_of(cell), platform=image.platform)
        with self._one_at_a_time:
            return self._solve(question, list({file.name: file for file in old_files}.values()), "the compilers")

    def _python_alone(self, cell: Cell) -> list[LockedFile]:
        """Return a Python and its dependencies. One that the lock has for any cell is taken before a new one."""
        old_cells = self._old.cells
        this_cell_first = sorted(old_cells, key=lambda cell_id: cell_id != cell.id)
        for cell_id in this_cell_first:
            if self._can_share_python(cell, old_cells[cell_id]):
                return self._python_files(old_cells[cell_id])
        try:
            packages = self._solve_python(cell.chosen.python, glibc_of(cell), cell.chosen.image.platform)
        except UnsolvableError as error:
            raise RejectedError("python-release", "python", str(error), "conda-forge") from None
        return [_locked_file(package) for package in packages]

    def _can_share_python(self, cell: Cell, locked: LockedCell) -> bool:
        """Tell whether a cell that needs only Python can take the one of a locked cell."""
        wanted = cell.chosen.python
        files = self._python_files(locked)
        return (
            python_of(files)[: len(wanted)] == wanted
            and all(_is_for(cell, file) for file in files)
            and ver(locked.glibc) <= glibc_of(cell)
            and not locked.conda
            and not any(file.normalized_name in self._update for file in files)
        )

    def _python_files(self, locked: LockedCell) -> list[LockedFile]:
        return [self._old.files[filename] for filename in locked.python]

    def _python_with_packages(self, cell: Cell, asked: Sequence[str]) -> list[LockedFile]:
        """Return Python and the packages that are asked for, with all of CUDA if they bring a part of it."""
        stack = cell.chosen
        files = self._solve_with_python(cell, asked)
        runtime = next((file for file in files if file.name in _CUDA_RUNTIMES), None)
        if runtime is None or _takes_cuda_from_conda(stack):
            return files
        if stack.cuda.version and all(build.recipe_release for build in stack.builds):
            # A recipe's packages need conda's CUDA, so all of it comes from there.
            return self._solve_with_python(cell, [*asked, *conda_cuda(stack)])
        conflict = "takes CUDA from wheels" if stack.cuda.version else "names no CUDA"
        message = f"the conda packages bring {runtime.name} {runtime.version}, and {stack.build} {conflict}"
        raise RejectedError("mixed-cuda", "package", message, "conda-forge")

    def _solve_with_python(self, cell: Cell, specs: Sequence[str]) -> list[LockedFile]:
        """Solve for these specs beside the cell's Python, within its limits on CUDA, cuDNN and NumPy."""
        stack = cell.chosen
        question = CondaQuestion(
            specs=[python_spec(stack.python), *specs],
            glibc=glibc_of(cell),
            constraints=[*_constraints(stack), *self._limits_of_the_day(stack)],
            omitted=stack.image.conda_omit,
            cuda=dotted(stack.cuda.version[:2]),
            platform=stack.image.platform,
        )
        description = f"{', '.join(specs)} on Python {dotted(stack.python)}"
        old_files = self._old_files(cell, of_toolchain=False)
        while True:
            files = self._solve(question, old_files, description)
            unmet = [limit for limit in _unmet_limits(stack, files) if limit not in question.constraints]
            if not unmet:
                return files
            question = replace(question, constraints=[*question.constraints, *unmet])

    def _limits_of_the_day(self, stack: Stack) -> list[str]:
        """Return the limits that as-of puts on the user's conda packages. The libraries under those may be newer."""
        if self._as_of is None:
            return []
        from envbuild.net import conda  # It loads slowly.

        newest = conda.newest_releases(stack.image.conda, self._as_of, stack.image.platform)
        return [f"{name} <={version}" for name, version in newest.items()]

    def _toolchain(self, cell: Cell) -> list[LockedFile]:
        """Return the packages of the cell's compilers, if it has any."""
        specs = toolchain(cell.chosen, glibc_of(cell))
        if not specs:
            return []
        question = CondaQuestion(specs, glibc_of(cell), platform=cell.chosen.image.platform)
        return self._solve(question, self._old_files(cell, of_toolchain=True), "the compilers")

    def _old_files(self, cell: Cell, *, of_toolchain: bool) -> list[LockedFile]:
        """Return the conda files that the old lock has for a cell: either those of its toolchain, or the others."""
        locked = self._old.cells.get(cell.id)
        if locked is None:
            return []
        files = [file for file in self._old.files_of(cell.id) if not file.is_wheel]
        if of_toolchain:
            return [file for file in files if file.filename in locked.toolchain]
        return [file for file in files if file.filename not in locked.toolchain]

    def _solve(self, question: CondaQuestion, old_files: Sequence[LockedFile], description: str) -> list[LockedFile]:
        """Solve a question, preferring the old files. The description says in a rejection what was asked for."""
        from envbuild.net import conda  # It loads slowly, and a lock that has its Python doesn't need it.

        preferred = [conda_package(file) for file in old_files if file.normalized_name not in self._update]
        try:
            packages = conda.solve(question, preferred)
        except UnsolvableError as error:
            message = f"conda can't install {description}: {error}"
            raise RejectedError("resolution", "package", message, "conda-forge") from None
        return [_locked_file(package) for package in packages]


def conda_package(file: LockedFile) -> CondaPackage:
    """Return a locked conda file as the channel's client takes it."""
    return CondaPackage(
        filename=file.published_name,
        name=file.name,
        version=file.version,
        size=file.size,
        sha256=file.sha256,
        subdir=file.subdir,
    )


def _locked_file(package: CondaPackage) -> LockedFile:
    return LockedFile(index=CONDA, **{**asdict(package), "filename": conda_prefix(package.subdir) + package.filename})


def _is_for(cell: Cell, file: LockedFile) -> bool:
    """Tell whether a conda package runs on a cell's platform."""
    return file.subdir in (cell.platform.conda_subdir, "noarch")


def _takes_cuda_from_conda(stack: Stack) -> bool:
    return from_conda(stack.build, stack.cuda, stack.cudnn)


def _specs_beyond_python(cell: Cell) -> list[str]:
    """Return the user's conda specs, those of CUDA if it comes from conda-forge, and any for forward compatibility."""
    stack = cell.chosen
    specs = list(stack.image.conda)
    if _takes_cuda_from_conda(stack):
        specs += conda_cuda(stack)
    if compat := compat_package(cell):
        specs.append(compat.spec)
    return specs


def _constraints(stack: Stack) -> list[str]:
    """Return the limits on CUDA, cuDNN and NumPy, which apply if the conda packages bring those."""
    constraints = []
    if cuda := dotted(stack.cuda.version[:2]):
        constraints += [f"cudatoolkit={cuda}", f"cuda-version={cuda}"]
    if stack.cudnn:
        constraints.append(f"cudnn={stack.cudnn}")
    if numpy := _numpy_specifier(stack):
        constraints.append(f"numpy {numpy}")
    return constraints


def _unmet_limits(stack: Stack, files: Sequence[LockedFile]) -> list[str]:
    """Return the user's limits on Python packages that these conda packages break.

    One that only shares its name with a package on PyPI, such as tzdata or ffmpeg, is no Python package.
    """
    python_files = {file.normalized_name: file for file in files if _PYTHON_BUILD_STRING.search(file.filename)}
    constraints = []
    for package in applicable(stack.image.packages, stack.interpreter):
        file = python_files.get(package.name)
        limits = [str(part) for part in package.specifier if _PLAIN_LIMIT.fullmatch(str(part))]
        if file and limits and not package.specifier.contains(file.version):
            constraints.append(f"{file.name} {','.join(sorted(limits))}")
    return constraints


def _numpy_specifier(stack: Stack) -> str:
    """Return all that the user's packages and the frameworks ask of NumPy, as one specifier. It may be empty."""
    requirements = applicable(stack.image.packages, stack.interpreter)
    limits = [str(requirement.specifier) for requirement in requirements if requirement.name == "numpy"]
    for build in stack.builds:
        limits += [build.numpy, build.numpy_abi]
    return ",".join(limit for limit in limits if limit)
