"""compile: the framework's run-time compiler has what it needs and builds a kernel for each target."""

from __future__ import annotations

from smoke.adapters.base import Adapter, release
from smoke.checks.architectures import targets
from smoke.outcome import Passed, stand_in
from smoke.plan import Plan

DEFAULT_TARGET = "8.0"  # CUDA 11, 12 and 13 all build for it
DEFAULT_TARGET_BEFORE_CUDA_11 = "7.0"


def _default_target(plan: Plan) -> str:
    """Return the compute capability to build for when the plan has no target and uses no GPU."""
    if release(plan.expect.cuda or "11") < (11,):
        return DEFAULT_TARGET_BEFORE_CUDA_11
    return DEFAULT_TARGET


def compile_for_targets(adapter: Adapter, plan: Plan) -> Passed:
    """Check that the framework's compiler builds a kernel for each target, and has any C compiler that it needs."""
    wanted = targets(plan) or [_default_target(plan)]
    notes = [adapter.compile_kernel(target) for target in wanted]
    if "compile" in plan.checks:  # clean-env also calls this, for images without a C compiler
        adapter.check_host_compiler()
    detail = f"Built a kernel for compute capability {', '.join(wanted)}"
    if any(notes):
        detail += f" ({stand_in(notes)['stand_in']})"
    return Passed(detail + ".", data={"targets": wanted, **stand_in(notes)})
