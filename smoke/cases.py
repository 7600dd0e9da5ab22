"""Seeded problems for the numerical checks, and the judging of a framework's answers."""

from __future__ import annotations

import zlib
from typing import NamedTuple, Sequence

import numpy as np

from smoke import reference
from smoke.adapters.base import Computed
from smoke.outcome import Failed
from smoke.reference import Array, Op

# The largest error allowed, as a share of the largest value in the reference.
TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}


class Case(NamedTuple):
    """An operation to check, with the name and the shape of each of its inputs."""

    label: str
    op: Op
    shapes: dict[str, tuple[int, ...]]


class Problem(NamedTuple):
    """A case with its inputs drawn and its right answer worked out."""

    case: Case
    inputs: list[Array]
    cotangent: Array
    expected: list[Array]  # the result, then the gradient of each input


CONV = Case("conv", Op("conv", padding=1), {"input": (4, 8, 14, 12), "filter": (16, 8, 3, 3)})
CONV_VARIANTS = [
    Case("strided conv", Op("conv", stride=2, padding=1), {"input": (2, 4, 15, 12), "filter": (8, 4, 5, 3)}),
    Case("grouped conv", Op("conv", padding=1, groups=4), {"input": (2, 8, 9, 10), "filter": (12, 2, 3, 3)}),
    Case("3-D conv", Op("conv", padding=1), {"input": (2, 3, 5, 6, 7), "filter": (4, 3, 3, 3, 3)}),
]
POOLING = [
    Case("max pooling", Op("max_pool", window=2, stride=2), {"input": (2, 4, 12, 10)}),
    Case("overlapping max pooling", Op("max_pool", window=3, stride=2), {"input": (2, 4, 13, 10)}),
    Case("average pooling", Op("avg_pool", window=2, stride=2), {"input": (2, 4, 12, 10)}),
    Case("overlapping average pooling", Op("avg_pool", window=3, stride=2), {"input": (2, 4, 13, 10)}),
]
MATMUL = Case("matmul", Op("matmul"), {"left matrix": (96, 128), "right matrix": (128, 80)})
FFT = [Case(f"FFT of {size} points", Op("fft"), {"signal": (6, size)}) for size in (64, 60)]
LSTM = Case(
    "LSTM step",
    Op("lstm"),
    {
        "input": (4, 6),
        "hidden state": (4, 8),
        "cell state": (4, 8),
        "input weights": (32, 6),
        "hidden weights": (32, 8),
        "bias": (32,),
    },
)
POINTWISE = Case("sin(a) * b + a", Op("pointwise"), {"first input": (16, 40), "second input": (16, 40)})


def pose(case: Case, seed: int = 0) -> Problem:
    """Draw the inputs of a case and work out the answer in float64."""
    random = np.random.RandomState(zlib.crc32(f"{case.label} {seed}".encode()))

    def draw(shape: tuple[int, ...]) -> Array:
        if case.op.kind == "max_pool":  # all different, because frameworks break ties differently
            return random.permutation(int(np.prod(shape))).reshape(shape) / 512 - 1
        return random.randint(-128, 129, shape) / 128  # exact even in bfloat16 and TF32

    inputs = [draw(shape) for shape in case.shapes.values()]
    result, backward = reference.evaluate(np, case.op, inputs)
    cotangent = draw(result.shape)
    return Problem(case, inputs, cotangent, [result, *backward(cotangent)])


def slice_batch(problem: Problem, rows: slice) -> Problem:
    """Return the same problem, cut down to some rows of its first input."""
    inputs = [problem.inputs[0][rows], *problem.inputs[1:]]
    cotangent = problem.cotangent[rows]
    result, backward = reference.evaluate(np, problem.case.op, inputs)
    return Problem(problem.case, inputs, cotangent, [result, *backward(cotangent)])


def require_device(what: str, devices: Sequence[str], wanted: str) -> None:
    """Fail unless results were seen on the wanted device and on no other."""
    if not devices:
        raise Failed(f"Nothing shows where {what} was computed.")
    for device in devices:
        if device != wanted:
            raise Failed(
                f"{what} was computed on the {device.upper()}, although the {wanted.upper()} was asked for.",
                device=device if device in ("cpu", "gpu") else None,
            )


def require_close(what: str, actual: Array, expected: Array, tolerance: float, device: str) -> float:
    """Fail unless an array matches the expected one. Return the relative error."""
    if actual.shape != expected.shape:
        raise Failed(f"{what} has shape {actual.shape} instead of {expected.shape}.", device=device)
    if not np.isfinite(actual).all():
        raise Failed(f"{what} holds NaN or infinity.", device=device)
    error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    if not error <= tolerance:
        raise Failed(f"{what} is wrong: relative error {error:.2g}, where {tolerance:g} is allowed.", device=device)
    return error


def judge(problem: Problem, computed: Computed, device: str, gradients: bool, dtype: str = "float32") -> float:
    """Fail unless a framework's answer is right and came from the right device. Return the largest error."""
    label = problem.case.label
    require_device(label, computed.devices, device)
    if computed.dtype != dtype:
        raise Failed(f"{label} was computed in {computed.dtype} instead of {dtype}.", device=device)
    parts = ["The result"]
    if gradients:
        parts += [f"The {name} gradient" for name in problem.case.shapes]
    if len(computed.arrays) != len(parts):
        raise Failed(f"{label} gave {len(computed.arrays)} arrays instead of {len(parts)}.", device=device)
    return max(
        require_close(f"{part} of {label}", actual, expected, TOLERANCE[dtype], device)
        for part, actual, expected in zip(parts, computed.arrays, problem.expected)
    )
