"""The adapters through which the checks use a framework. Each module is named as its framework is imported."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from smoke.frameworks import ADAPTERS

if TYPE_CHECKING:
    from smoke.adapters.base import Adapter
    from smoke.plan import Plan


def load_adapter(plan: Plan) -> Adapter:
    """Import the plan's framework and return its adapter, set up to compute on the plan's device."""
    if plan.recipe:
        from smoke import recipe

        return recipe.load(plan)
    module = importlib.import_module(f"smoke.adapters.{plan.framework}")
    adapter: Adapter = getattr(module, ADAPTERS[plan.framework])(plan.device)
    return adapter
