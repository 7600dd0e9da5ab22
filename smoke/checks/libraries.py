"""libraries: every CUDA library that the framework can open loads, whole, and from the right place."""

from __future__ import annotations

import os
from typing import Iterable

from smoke import inventory, loader
from smoke.adapters.base import Adapter, Build
from smoke.outcome import Failed, Passed
from smoke.plan import Plan


def _require_single_copies(paths: Iterable[str]) -> None:
    """Fail if a CUDA library is there twice or hides a wheel's copy, or if cuDNN comes from several folders."""
    path_by_name: dict[str, str] = {}
    for path in sorted(set(map(os.path.realpath, paths))):
        match = loader.CUDA_LIBRARY.match(os.path.basename(path))
        if not match:
            continue
        name = match.group()
        first_path = path_by_name.setdefault(name, path)
        if first_path != path:
            raise Failed(f"Two copies of {name} are loaded, so one shadows the other: {first_path} and {path}.")
        in_wheels = [*loader.wheel_copies(name), *loader.wheel_copies(name + ".*")]
        if in_wheels and path not in in_wheels:
            raise Failed(f"{path} shadows the installed {in_wheels[0]}.")
    folders = sorted({os.path.dirname(path) for name, path in path_by_name.items() if name.startswith("libcudnn")})
    if len(folders) > 1:
        raise Failed(f"One cuDNN shadows part of another: its libraries come from {' and '.join(folders)}.")


def _locate_all(build: Build, names: list[str]) -> list[str]:
    """Return the paths of the named libraries, which it loads, and of those that may be opened on first use."""
    paths = []
    for name in names:  # loaded in turn, since one may find the last only by its being loaded
        path = loader.locate(name, build.loader)
        loader.load(path)
        paths.append(path)
    inventory.require_whole_neighbours(paths)
    if any(name.startswith("libcudnn") for name in names):
        paths += loader.cudnn_parts(build)
    return paths + loader.optional_libraries(build, names)


def _require_sound_links(build: Build, paths: list[str]) -> set[str]:
    """Raise if a library is shadowed or lacks a symbol. Return `paths` and every CUDA library linked or mapped."""
    # The framework's own binaries are read, not loaded: some may be initialised only by the framework.
    framework_binaries = [path for path in (*build.kernels, *build.plugins) if not loader.loaded(path)]
    linked = []
    for path in (*paths, *framework_binaries):
        linked += loader.dependencies(path)
    found = set(paths)
    found.update(path for path in (*linked, *loader.mapped()) if loader.CUDA_LIBRARY.search(path))
    _require_single_copies(found)
    for path in sorted({*found, *framework_binaries}):
        loader.require_symbols(path)
    return found


def libraries(adapter: Adapter, plan: Plan) -> Passed:
    """Check that each CUDA library is whole, loads, has every symbol bound and is the only copy in use."""
    build = adapter.build()
    names = loader.library_names(build, plan.libraries or list(build.components))
    try:
        inventory.require_whole_wheels(plan.framework)
        paths = _locate_all(build, names)
        unloaded = [os.path.basename(path) for path in paths if not loader.load(path)]
        found = _require_sound_links(build, paths)
    except OSError as error:
        raise Failed(f"A library that {plan.framework} needs doesn't load: {error}") from error
    if unloaded and plan.device == "gpu":
        raise Failed(f"{unloaded[0]} doesn't load, because the driver's libraries are missing.")

    files = sorted(set(map(os.path.realpath, found)))
    detail = f"{len(files)} CUDA libraries load with every symbol bound, and none is shadowed"
    if unloaded:
        detail += f" (for lack of a driver, only the symbols of {', '.join(unloaded)} were checked)"
    return Passed(detail + ".", data={"libraries": files})
