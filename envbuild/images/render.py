"""Dockerfiles from the templates in `dockerfiles/`. Every value from a user goes through a quoting filter."""

from __future__ import annotations

import functools
import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from packaging.specifiers import SpecifierSet

from envbuild.catalog.nvidia import component_of
from envbuild.config.values import BOOTSTRAP
from envbuild.errors import InputError
from envbuild.files import shipped
from envbuild.images import PREFIX, TOOLCHAIN
from envbuild.lock.file import Lock
from envbuild.solver.image import Image
from envbuild.solver.model import Cell
from envbuild.solver.supply import build_architectures, needs_nvcc
from envbuild.versions import dotted


def _quoted(text: str) -> str:
    """One Dockerfile word in which nothing is expanded."""
    return '"' + re.sub(r'([\\"$])', r"\\\1", text) + '"'


def _write_lines(lines: Iterable[str] | str, path: str) -> str:
    """A shell command that writes a file, for builders that have no here-documents."""
    lines = lines.splitlines() if isinstance(lines, str) else lines
    return " \\\n".join(
        ["printf '%s\\n'", *("      '" + it.replace("'", "'\\''") + "'" for it in lines), f"      > {path}"]
    )


def _sets_user(text: str) -> bool:
    return bool(re.search(r"(?im)^\s*USER\s", text))


@functools.cache
def _templates(own: Path | None) -> jinja2.Environment:
    """A user's templates come first, and reach envbuild's as envbuild/NAME."""
    usual = jinja2.FileSystemLoader(shipped("dockerfiles"))
    first = [jinja2.FileSystemLoader(own, "utf-8-sig"), jinja2.PrefixLoader({"envbuild": usual})] if own else []
    environment = SandboxedEnvironment(
        loader=jinja2.ChoiceLoader([*first, usual]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"quoted": _quoted, "shell": shlex.quote, "write_to": _write_lines, "sets_user": _sets_user}
    environment.globals |= {"prefix": PREFIX, "script": script}
    if own:
        known = [name for name in usual.list_templates() if name.endswith(".j2")]
        if not set(known) & set(first[0].list_templates()):
            raise InputError(f"{own} has none of envbuild's templates", f"their names are {', '.join(known)}")
    return environment


def _render(name: str, image: Image, **values: object) -> str:
    try:
        return _templates(image.templates).get_template(name).render(image=image, **values)
    except (jinja2.TemplateError, UnicodeError, RecursionError, TypeError) as error:
        place = f"line {error.lineno} of {error.name}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        what = f"the templates in {image.templates} don't give {name}"
        raise InputError(what, f"{place}{type(error).__name__}: {error}") from None


def script(name: str) -> str:
    return (shipped("dockerfiles") / "scripts" / name).read_text(encoding="utf-8")


def parent_of(image: Image, lock: Lock) -> str:
    """What the base Dockerfile starts from."""
    if image.base.startswith(BOOTSTRAP):
        return f"envbuild-{image.base}"
    pinned = lock.bases[image.base]
    return pinned.digest if pinned.local else f"{image.base.partition('@')[0]}@{pinned.digest}"


def base_dockerfile(image: Image, lock: Lock) -> str:
    return _render("base.Dockerfile.j2", image, parent=parent_of(image, lock))


def _labels(cell: Cell) -> dict[str, str]:
    image = cell.chosen.image
    axes = {"cell": cell.id, **{key: getattr(cell, key) for key in ("framework", "version", "cuda", "cudnn", "python")}}
    axes |= {"compilers": None if image.compilers else "no", "flavour": "devel" if image.devel else None}
    axes |= {f"axes.{name}": value for name, value in cell.axes.items()}
    return {f"org.envbuild.{key}": value for key, value in axes.items() if value}


def _compiler_variables(cell: Cell) -> dict[str, str]:
    """The targets' architectures, in the forms that torch, CMake and makefiles read."""
    if not (cell.chosen.image.devel and cell.cuda):
        return {}
    home, capabilities = TOOLCHAIN if needs_nvcc(cell.chosen) else "/usr/local/cuda", build_architectures(cell)
    numbers = [f"{major}{minor}" for major, minor in capabilities]
    cubins = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return {
        "CUDA_HOME": home,
        "CUDACXX": f"{home}/bin/nvcc",
        "CUDAARCHS": ";".join([*(f"{number}-real" for number in numbers[:-1]), numbers[-1]]),
        "TORCH_CUDA_ARCH_LIST": ";".join(map(dotted, capabilities)) + "+PTX",
        "NVCC_GENCODE": " ".join([*cubins, f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}"]),
    }


def _about(cell: Cell) -> dict[str, Any]:
    variables = {**_compiler_variables(cell), **cell.chosen.image.env}
    names = ("id", "framework", "version", "cuda", "cudnn", "python", "axes")
    return {"labels": _labels(cell), "variables": variables, **{name: getattr(cell, name) for name in names}}


def is_customised(image: Image) -> bool:
    return bool(image.dockerfile or image.templates)


def cell_dockerfile(cell: Cell, plain: bool = False) -> str:
    """The plain one has nothing of the user's but variables."""
    image = replace(cell.chosen.image, dockerfile=(), templates=None) if plain else cell.chosen.image
    return _render("cell.Dockerfile.j2", image, **_about(cell))


def finish_settings(cell: Cell, lock: Lock) -> dict[str, Any]:
    """The input of scripts/finish.py."""
    stack, wheels = cell.chosen, lock.wheels_of(cell.id)
    own = [re.split("[=<>\\[]", line)[0] for build in stack.builds for line in build.requirements]
    held = [file for file in wheels if file.name in own or component_of(file.name)]
    has = [file.version for file in wheels if file.name == "numpy"]
    limits = [it.numpy_abi for it in stack.builds if it.numpy_abi and any(SpecifierSet(it.numpy_abi).filter(has))]
    variables = {**_compiler_variables(cell), **{name: stack.image.env[name] for name in stack.image.lasting}}
    return {
        "framework": own,
        "forced": lock.cells[cell.id].forced,
        "hold": [*(f"{file.name}=={file.version}" for file in held), *(f"numpy{it}" for it in dict.fromkeys(limits))],
        "cuda_home": any(build.framework.cuda_home for build in stack.builds),
        "variables": {name: stack.image.env.get(name, value) for name, value in variables.items()},
    }


def standalone_dockerfile(cell: Cell, lock: Lock, channel: str, rootfs: bool, certificates: bool) -> str:
    image = cell.chosen.image
    bootstrapped = image.base.startswith(BOOTSTRAP)
    return _render(
        "standalone.Dockerfile.j2",
        image,
        **_about(cell),
        parent=f"debian:{image.base.removeprefix(BOOTSTRAP)}-slim" if bootstrapped else parent_of(image, lock),
        rootfs=rootfs,
        certificates=certificates,
        channel=channel,
        index=cell.chosen.build.index,
        conda=[file for file in lock.files_of(cell.id) if not file.is_wheel],
        wheels=[f"{it.name}=={it.version} --hash=sha256:{it.sha256}" for it in lock.wheels_of(cell.id)],
        finish=json.dumps(finish_settings(cell, lock), indent=1),
    )
