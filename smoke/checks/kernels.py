"""The numerical checks: kernels, forward and backward, against the float64 reference."""

from __future__ import annotations

from typing import Sequence

from smoke import cases, driver
from smoke.adapters.base import Adapter
from smoke.outcome import Failed, Passed, Unavailable, stand_in
from smoke.plan import Plan


def _check(
    adapter: Adapter, title: str, chosen: Sequence[cases.Case], dtype: str = "float32", compiled: bool = False
) -> Passed:
    """Compute the cases and judge each answer. `title` names them in the detail of a pass."""
    errors = []
    notes = []
    for case in chosen:
        problem = cases.pose(case)
        computed = adapter.run(case.op, problem.inputs, problem.cotangent, dtype, compiled)
        errors.append(cases.judge(problem, computed, adapter.device, adapter.differentiates, dtype))
        notes.append(computed.stand_in)
    passes = "forward and backward" if adapter.differentiates else "forward"
    detail = f"{title} matched the float64 reference {passes} (relative error {max(errors):.1g})."
    return Passed(detail, adapter.device, {"error": max(errors), **stand_in(notes)})


def conv(adapter: Adapter, plan: Plan) -> Passed:
    return _check(adapter, "A 3x3 convolution", [cases.CONV])


def conv_variants(adapter: Adapter, plan: Plan) -> Passed:
    return _check(adapter, "Strided, grouped and 3-D convolutions", cases.CONV_VARIANTS)


def pooling(adapter: Adapter, plan: Plan) -> Passed:
    return _check(adapter, "Max and average pooling", cases.POOLING)


def matmul(adapter: Adapter, plan: Plan) -> Passed:
    return _check(adapter, "A matrix product", [cases.MATMUL])


def fft(adapter: Adapter, plan: Plan) -> Passed:
    return _check(adapter, "Real FFTs", cases.FFT)


def lstm(adapter: Adapter, plan: Plan) -> Passed:
    return _check(adapter, "An LSTM step", [cases.LSTM])


def _half_precision(adapter: Adapter, dtype: str, since: tuple[int, int]) -> Passed:
    """Check a convolution and a matrix product in a type that GPUs have from compute capability `since`."""
    if adapter.device == "gpu" and driver.capability() < since:
        raise Unavailable("{} needs compute capability {}.{}.".format(dtype, *since))
    return _check(adapter, f"Convolution and a matrix product in {dtype}", [cases.CONV, cases.MATMUL], dtype)


def float16(adapter: Adapter, plan: Plan) -> Passed:
    return _half_precision(adapter, "float16", (5, 3))


def bfloat16(adapter: Adapter, plan: Plan) -> Passed:
    return _half_precision(adapter, "bfloat16", (8, 0))


def jit(adapter: Adapter, plan: Plan) -> Passed:
    """Check the same function twice: run eagerly, and through the framework's compiler."""
    _check(adapter, "Eager code", [cases.POINTWISE])
    case = cases.POINTWISE._replace(label=f"compiled {cases.POINTWISE.label}")
    return _check(adapter, "Compiled and eager code both", [case], compiled=True)


def cudnn_used(adapter: Adapter, plan: Plan) -> Passed:
    """Check that the framework calls cuDNN for a convolution, and that the convolution is right."""
    if plan.device != "gpu":
        raise Unavailable("cuDNN serves only GPU runs.")
    problem = cases.pose(cases.CONV)
    calls = sorted(set(adapter.cudnn_calls(cases.CONV.op, problem.inputs, problem.cotangent)))
    device = conv(adapter, plan).device
    if not calls:
        raise Failed("The convolution ran without cuDNN.", device=device)
    return Passed(f"cuDNN served the convolution, through {', '.join(calls)}.", device, {"calls": calls})
