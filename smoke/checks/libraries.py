"""libraries: every CUDA library that the framework can open loads, whole, and from the right place."""

from __future__ import annotations

import os
from typing import Iterable

from smoke import inventory, loader
from smoke.adapters.base import Adapter
from smoke.outcome import Failed, Passed
from smoke.plan import Plan


def _require_single_copies(paths: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for path in sorted(set(map(os.path.realpath, paths))):
        match = loader.CUDA_LIBRARY.match(os.path.basename(path))
        if not match:
            continue
        other = seen.setdefault(match.group(), path)
        if other != path:
            raise Failed(f"Two copies of {match.group()} are loaded, so one shadows the other: {other} and {path}.")
        wheels = [*loader.wheel_copies(match.group()), *loader.wheel_copies(match.group() + ".*")]
        if wheels and path not in wheels:
            raise Failed(f"{path} shadows the installed {wheels[0]}.")
    folders = sorted({os.path.dirname(path) for name, path in seen.items() if name.startswith("libcudnn")})
    if len(folders) > 1:
        raise Failed(f"One cuDNN shadows part of another: its libraries come from {' and '.join(folders)}.")


def libraries(adapter: Adapter, plan: Plan) -> Passed:
    build = adapter.build()
    names = loader.library_names(build, plan.libraries or list(build.components))
    try:
        inventory.require_whole_wheels(plan.framework)
        paths = []
        for name in names:  # loaded in turn, since one may find the last only by its being loaded
            paths.append(loader.locate(name, build.loader))
            loader.load(paths[-1])
        inventory.require_whole_neighbours(paths)
        if any(name.startswith("libcudnn") for name in names):
            paths += loader.cudnn_parts(build)
        paths += loader.optional_libraries(build, names)
        unloaded = [os.path.basename(path) for path in paths if not loader.load(path)]
        # The framework's own binaries are read, not loaded: some may be initialised only by the framework.
        own = [path for path in (*build.kernels, *build.plugins) if not loader.loaded(path)]
        linked = [dependency for path in (*paths, *own) for dependency in loader.dependencies(path)]
        found = {*paths, *(path for path in (*linked, *loader.mapped()) if loader.CUDA_LIBRARY.search(path))}
        _require_single_copies(found)
        for path in sorted({*found, *own}):
            loader.require_symbols(path)
    except OSError as error:
        raise Failed(f"A library that {plan.framework} needs doesn't load: {error}") from error
    if unloaded and plan.device == "gpu":
        raise Failed(f"{unloaded[0]} doesn't load, because the driver's libraries are missing.")

    files = sorted(set(map(os.path.realpath, found)))
    detail = f"{len(files)} CUDA libraries load with every symbol bound, and none is shadowed"
    if unloaded:
        detail += f" (for lack of a driver, only the symbols of {', '.join(unloaded)} were checked)"
    return Passed(detail + ".", data={"libraries": files})
