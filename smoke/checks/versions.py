"""versions: what the framework has loaded is what the plan expects."""

from __future__ import annotations

import platform
import re

from smoke import loader
from smoke.adapters.base import Adapter
from smoke.outcome import Failed, Passed
from smoke.plan import Plan


def matches(loaded: str | None, expected: str) -> bool:
    """Tell whether a loaded version is the expected one, in as many components as the expected one has.

    A local label such as +cu128 counts only if the expected version has one.
    """
    if loaded is None:
        return False
    if "+" in expected:
        return loaded == expected
    wanted = re.sub(r"\.post\d+$", "", expected).split(".")  # a post-release reports its base version
    return loaded.partition("+")[0].split(".")[: len(wanted)] == wanted


def versions(adapter: Adapter, plan: Plan) -> Passed:
    """Check the loaded versions against the plan, and that the framework's CUDA libraries load."""
    loaded = {**adapter.versions()._asdict(), "python": platform.python_version()}
    titles = {"framework": plan.framework, "cuda": "CUDA", "cudnn": "cuDNN", "python": "Python"}
    wrong = []
    for key, title in titles.items():
        if key == "framework" and loaded[key] is None:  # the recipe has no way to ask for it
            continue
        expected = getattr(plan.expect, key)
        if expected and not matches(loaded[key], expected):
            wrong.append(f"{title} {loaded[key] or 'none'} is loaded, but {expected} is expected")
    if wrong:
        raise Failed("; ".join(wrong) + ".", loaded)
    build = adapter.build()
    try:  # some frameworks go on with the CPU if even one of these is missing
        for name in loader.library_names(build, plan.libraries or list(build.components)):
            loader.load(loader.locate(name, build.loader))
    except OSError as error:
        raise Failed(f"{plan.framework} can't load its CUDA libraries: {error}", loaded) from error
    found = ", ".join(f"{title} {loaded[key]}" for key, title in titles.items() if loaded[key])
    if loaded["framework"] is None:
        return Passed(f"Loaded {found}. The recipe has no way to ask {plan.framework} for its version.", data=loaded)
    return Passed(f"Loaded {found}.", data=loaded)
