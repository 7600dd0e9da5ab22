"""Dockerfiles from the templates in `dockerfiles/`. Every value from a user goes through a quoting filter."""

from __future__ import annotations

import functools
import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from packaging.specifiers import SpecifierSet

from envbuild.catalog.nvidia import component_of
from envbuild.config.values import BOOTSTRAP
from envbuild.errors import InputError
from envbuild.images import PREFIX, TOOLCHAIN
from envbuild.lock.file import Lock
from envbuild.solver.image import ImageSettings
from envbuild.solver.model import Cell
from envbuild.solver.supply import build_architectures, needs_nvcc
from envbuild.solver.variables import references, split_references, substituted
from envbuild.util.files import shipped
from envbuild.util.versions import dotted


def _quoted(text: str) -> str:
    """One Dockerfile word in which nothing is expanded."""
    return '"' + re.sub(r'([\\"$])', r"\\\1", text) + '"'


def _env_value(value: str, name: str) -> str:
    """Return a variable's value as one Dockerfile word, in which only its references are expanded.

    A colon beside a variable that is unset is dropped, since an empty part of a search path means the current folder.
    """
    parts = split_references(name, value)
    for place in range(1, len(parts), 2):
        other = parts[place]
        if parts[place - 1].endswith(":") and parts[place + 1][:1] in ("", ":"):
            parts[place - 1] = parts[place - 1][:-1]
            parts[place] = f"${{{other}:+:${other}}}"
        elif place == 1 and not parts[0] and parts[2].startswith(":"):
            parts[2] = parts[2][1:]
            parts[place] = f"${{{other}:+${other}:}}"
        else:
            parts[place] = f"${{{other}}}"
    return '"' + "".join(part if place % 2 else _quoted(part)[1:-1] for place, part in enumerate(parts)) + '"'


def _has_run(text: str) -> bool:
    return bool(re.search(r"(?im)^\s*RUN\s", text))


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
    environment.filters |= {"env_value": _env_value, "has_run": _has_run}
    environment.globals |= {"prefix": PREFIX, "script": script}
    if own:
        known = [name for name in usual.list_templates() if name.endswith(".j2")]
        if not set(known) & set(first[0].list_templates()):
            raise InputError(f"{own} has none of envbuild's templates", f"their names are {', '.join(known)}")
    return environment


def _render(name: str, image: ImageSettings, **values: object) -> str:
    try:
        return _templates(image.templates).get_template(name).render(image=image, **values)
    except (jinja2.TemplateError, UnicodeError, RecursionError, TypeError) as error:
        place = f"line {error.lineno} of {error.name}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        what = f"the templates in {image.templates} don't give {name}"
        raise InputError(what, f"{place}{type(error).__name__}: {error}") from None


def script(name: str) -> str:
    return (shipped("dockerfiles") / "scripts" / name).read_text(encoding="utf-8")


def parent_of(image: ImageSettings, lock: Lock) -> str:
    """What the base Dockerfile starts from."""
    if image.base.startswith(BOOTSTRAP):
        return f"envbuild-{image.base}"
    pinned = lock.bases[image.base]
    return pinned.digest if pinned.local else f"{image.base.partition('@')[0]}@{pinned.digest}"


def base_dockerfile(image: ImageSettings, lock: Lock) -> str:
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


def _variables(cell: Cell) -> dict[str, str]:
    """Return the image's variables, each after any other that it refers to."""
    pending = {**_compiler_variables(cell), **cell.chosen.image.env}
    ordered: dict[str, str] = {}
    while pending:
        at_hand = {*ordered, *({"PATH", "LD_LIBRARY_PATH"} - pending.keys())}  # the template sets those two
        ready = [name for name, value in pending.items() if set(references(name, value)) <= {name, *at_hand}]
        if not ready:
            name, value = next(iter(pending.items()))
            unknown = next(other for other in references(name, value) if other not in (name, *at_hand))
            raise InputError(f"env.{name} refers to ${unknown}, which has no value yet", hint="write the value itself")
        ordered |= {name: pending.pop(name) for name in ready}
    return ordered


def _in_empty_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as they would be with nothing set before them."""
    values: dict[str, str] = {}
    for name, value in variables.items():
        values[name] = substituted(name, value, lambda other: values.get(other, ""))
        if references(name, value):
            values[name] = values[name].strip(":").replace("::", ":")
    return values


def _about(cell: Cell) -> dict[str, Any]:
    variables = _variables(cell)
    names = ("id", "framework", "version", "cuda", "cudnn", "python", "axes")
    return {"labels": _labels(cell), "variables": variables, **{name: getattr(cell, name) for name in names}}


def is_customised(image: ImageSettings) -> bool:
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
    variables = _in_empty_environment(_variables(cell))
    return {
        "framework": own,
        "forced": lock.cells[cell.id].forced,
        "hold": [*(f"{file.name}=={file.version}" for file in held), *(f"numpy{it}" for it in dict.fromkeys(limits))],
        "cuda_home": any(build.framework.cuda_home for build in stack.builds),
        "variables": {name: variables[name] for name in (*_compiler_variables(cell), *stack.image.lasting)},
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
