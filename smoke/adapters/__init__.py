"""One module per framework, named as the framework is imported."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from smoke.adapters.base import Adapter
    from smoke.plan import Plan

ADAPTERS = {
    "torch": "Torch",
    "jax": "Jax",
    "tensorflow": "TensorFlow",
    "cupy": "CuPy",
    "onnxruntime": "OnnxRuntime",
}


def load_adapter(plan: Plan) -> Adapter:
    """Import a framework and set it up to compute on the device."""
    if plan.recipe:
        from smoke import recipe

        return recipe.load(plan)
    module = importlib.import_module(f"smoke.adapters.{plan.framework}")
    adapter: Adapter = getattr(module, ADAPTERS[plan.framework])(plan.device)
    return adapter


def installed_frameworks() -> dict[str, str]:
    """Return the version of each framework that this Python can find, importing none."""
    found = {}
    for name in ADAPTERS:
        spec = importlib.util.find_spec(name)
        if spec is None or not spec.origin or not os.path.isfile(spec.origin):
            continue
        pattern = rf"{name}(?:_(?:cpu|gpu|cuda\d+x?))?-(\d[^-]*?)(?:-py[\d.]+)?\.(?:dist|egg)-info"
        siblings = sorted(os.listdir(os.path.dirname(os.path.dirname(spec.origin))))
        matches = (re.fullmatch(pattern, sibling, re.IGNORECASE) for sibling in siblings)
        found[name] = next((match.group(1) for match in matches if match), "unknown")
    return found
