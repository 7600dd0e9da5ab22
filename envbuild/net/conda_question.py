"""What is asked of conda-forge, and what it answers. Using these doesn't load the solver, which is slow to load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from envbuild.catalog.platform import AMD64, Platform
from envbuild.util.versions import Ver, dotted

_FIRST_FREE_THREADED_PYTHON = (3, 13)


@dataclass(frozen=True)
class CondaPackage:
    """One file of the channel."""

    filename: str
    name: str
    version: str
    size: int
    sha256: str
    subdir: str | None  # its folder on the channel, such as "linux-64" or "noarch"


@dataclass(frozen=True)
class CondaQuestion:
    """What to solve for, and the machine that the packages are to run on."""

    specs: Sequence[str]
    glibc: Ver
    constraints: Sequence[str] = ()  # limits on packages, which don't themselves ask for those
    omitted: Sequence[str] = ()  # packages that nothing is taken to depend on
    cuda: str = ""  # the CUDA version that the machine's driver is taken to support, if it has one
    platform: Platform = AMD64


class UnsolvableError(Exception):
    """The channel has no set of packages that answers a question."""


def python_spec(python: Ver) -> str:
    """Return the spec of an ordinary CPython of this version.

    It rules out the free-threaded builds, whose build strings end in "t", because they can't load ordinary wheels.
    """
    build_string = f"*_cp3{python[1]}" if python >= _FIRST_FREE_THREADED_PYTHON else "*_cpython"
    return f"python {dotted(python)}.* {build_string}"
