"""gpu-visible and cpu-only: the work happens where it was asked to."""

from __future__ import annotations

from smoke import cases, driver
from smoke.adapters.base import Adapter
from smoke.outcome import Failed, Passed, Unavailable
from smoke.plan import Plan

_CASES = {"conv": cases.CONV, "pooling": cases.POOLING[0], "matmul": cases.MATMUL}


def _planned_cases(plan: Plan) -> list[cases.Case]:
    """Return a case for each of conv, pooling and matmul that the plan has the adapter compute."""
    return [case for name, case in _CASES.items() if name in plan.checks and name not in plan.commands]


def compute_planned(adapter: Adapter, plan: Plan) -> None:
    """Compute and judge whichever of conv, pooling and matmul the plan asks of the adapter."""
    planned = _planned_cases(plan)
    if planned:
        _compute(adapter, planned, index=0)


def _smallest_cases(plan: Plan) -> list[cases.Case]:
    """Return the least work that shows a device in use. A recipe's adapter gets only a case that it serves."""
    if plan.recipe:
        return _planned_cases(plan)[-1:]
    return [cases.POINTWISE, cases.MATMUL]


def _compute(adapter: Adapter, chosen: list[cases.Case], index: int) -> None:
    """Compute the cases on device number `index`, and fail unless each answer is right."""
    if not chosen:
        raise Failed("The plan has nothing for the adapter to compute.")
    for case in chosen:
        problem = cases.pose(case)
        computed = adapter.run(case.op, problem.inputs, problem.cotangent, index=index)
        cases.judge(problem, computed, adapter.device, adapter.differentiates)


def gpu_visible(adapter: Adapter, plan: Plan) -> Passed:
    """Check that the driver and the framework see the same GPUs, and that a kernel really runs on each."""
    if plan.device != "gpu":
        raise Unavailable("This is a CPU run.")
    data = driver.survey(plan.expect.gpu_count)
    gpus = data["gpus"]
    try:
        usable = adapter.gpu_count()
        if usable != len(gpus):
            raise Failed(f"The driver shows {len(gpus)} GPU(s), but {plan.framework} can use {usable}.")
        for index in range(usable):
            _compute(adapter, _smallest_cases(plan), index)
    except Failed as failure:
        failure.data.update(data)
        raise
    except Exception as error:
        raise Failed(f"{plan.framework} can't run a kernel: {type(error).__name__}: {error}", data) from error
    idle = sorted(set(range(len(gpus))) - set(driver.gpus_in_use()))
    if idle:
        raise Failed(f"{plan.framework} claims to have used GPU {idle[0]}, but the driver has no context there.", data)
    names = ", ".join(gpu["name"] for gpu in gpus)
    return Passed(f"Ran kernels on {names} with driver {data['driver']}.", "gpu", data)


def cpu_only(adapter: Adapter, plan: Plan) -> Passed:
    """Check that a CPU run computes on the CPU and holds no context on any GPU."""
    if plan.device != "cpu":
        raise Unavailable("This is a GPU run.")
    _compute(adapter, _smallest_cases(plan), index=0)
    used = driver.gpus_in_use()
    if used:
        raise Failed(f"The CPU was asked for, but this process holds a CUDA context on GPU {used[0]}.", device="gpu")
    return Passed("Results were computed on the CPU, and the process holds no CUDA context.", "cpu")
