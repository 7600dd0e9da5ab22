"""compile: the framework's run-time compiler has what it needs and builds a kernel for each target."""

from __future__ import annotations

from smoke.adapters.base import Adapter, release
from smoke.checks.architectures import targets
from smoke.outcome import Passed, stand_in
from smoke.plan import Plan

DEFAULT_TARGET = "8.0"  # CUDA 11, 12 and 13 all build for it
BEFORE_CUDA_11 = "7.0"


def compile_for_targets(adapter: Adapter, plan: Plan) -> Passed:
    wanted = targets(plan) or [BEFORE_CUDA_11 if release(plan.expect.cuda or "11") < (11,) else DEFAULT_TARGET]
    notes = [adapter.compile_kernel(target) for target in wanted]
    if "compile" in plan.checks:  # clean-env also calls this, for images without a C compiler
        adapter.check_host_compiler()
    detail = f"Built a kernel for compute capability {', '.join(wanted)}"
    if any(notes):
        detail += f" ({stand_in(notes)['stand_in']})"
    return Passed(detail + ".", data={"targets": wanted, **stand_in(notes)})
