"""The operations that the suite checks, with their gradients, as array formulas.

With NumPy and float64 they are the reference. `xp` can be any module with NumPy's interface. Images are channels-first.
Each formula returns its result and a function from the result's cotangent to the gradient of every input.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Tuple

Array = Any
Differentiated = Tuple[Array, Callable[[Array], Sequence[Array]]]


class Op(NamedTuple):
    """An operation and its settings. Only convolution and pooling have any."""

    kind: str  # a key of FORMULAS
    stride: int = 1
    padding: int = 0
    groups: int = 1
    window: int = 0


def _taps(shape: Sequence[int], window: Sequence[int], stride: int) -> Iterator[Any]:
    """For each position in a sliding window, yield the index of the elements that pass under it."""
    for position in itertools.product(*(range(size) for size in window)):
        spans = (
            slice(start, start + extent - size + 1, stride) for start, extent, size in zip(position, shape, window)
        )
        yield (Ellipsis, *spans)


def conv(xp: Any, op: Op, x: Array, w: Array) -> Differentiated:
    """Cross-correlate `x` in any number of dimensions. The shape of `w` is (outputs, inputs per group, *window)."""
    padded = xp.pad(x, [(0, 0)] * 2 + [(op.padding, op.padding)] * (x.ndim - 2), mode="constant")
    taps = list(_taps(padded.shape[2:], w.shape[2:], op.stride))
    patches = xp.stack([padded[index] for index in taps], axis=2)
    filters = w.reshape(op.groups, w.shape[0] // op.groups, -1)
    columns = patches.reshape(x.shape[0], op.groups, filters.shape[2], -1)

    def backward(dy: Array) -> list[Array]:
        dy = dy.reshape(x.shape[0], op.groups, filters.shape[1], -1)
        dpatches = xp.matmul(filters.swapaxes(1, 2), dy).reshape(patches.shape)
        dpadded = xp.zeros_like(padded)
        for tap, index in enumerate(taps):
            dpadded[index] += dpatches[:, :, tap]
        inside = (Ellipsis, *(slice(op.padding, op.padding + extent) for extent in x.shape[2:]))
        return [dpadded[inside], xp.matmul(dy, columns.swapaxes(2, 3)).sum(axis=0).reshape(w.shape)]

    return xp.matmul(filters, columns).reshape(x.shape[0], w.shape[0], *patches.shape[3:]), backward


def _pool(xp: Any, op: Op, x: Array, shares_of: Callable[[Array], Array]) -> Differentiated:
    """Pool 2-D images. `shares_of` gives the weight of each element of each window in that window's result."""
    taps = list(_taps(x.shape[2:], [op.window] * 2, op.stride))
    patches = xp.stack([x[index] for index in taps])
    shares = shares_of(patches)

    def backward(dy: Array) -> list[Array]:
        dx = xp.zeros_like(x)
        for tap, index in enumerate(taps):
            dx[index] += dy * shares[tap]
        return [dx]

    return (patches * shares).sum(axis=0), backward


def max_pool(xp: Any, op: Op, x: Array) -> Differentiated:
    """Take the largest element of each window."""
    return _pool(xp, op, x, lambda patches: xp.arange(len(patches)).reshape(-1, 1, 1, 1, 1) == patches.argmax(axis=0))


def avg_pool(xp: Any, op: Op, x: Array) -> Differentiated:
    """Take the mean of each window."""
    return _pool(xp, op, x, lambda patches: xp.full((len(patches), 1, 1, 1, 1), 1 / len(patches), dtype=x.dtype))


def matmul(xp: Any, op: Op, a: Array, b: Array) -> Differentiated:
    """Multiply two matrices."""
    return a @ b, lambda dy: [dy @ b.T, a.T @ dy]


def fft(xp: Any, op: Op, x: Array) -> Differentiated:
    """Take the one-sided transform of real rows, with real and imaginary parts along a new last axis."""
    spectrum = xp.fft.rfft(x)
    size = x.shape[-1]

    def backward(dy: Array) -> list[Array]:
        return [(xp.fft.ifft(dy[..., 0] + 1j * dy[..., 1], n=size).real * size).astype(x.dtype)]

    return xp.stack([spectrum.real, spectrum.imag], axis=-1).astype(x.dtype), backward


def lstm(xp: Any, op: Op, x: Array, h: Array, c: Array, wx: Array, wh: Array, b: Array) -> Differentiated:
    """Take one LSTM step, with gates in the order input, forget, cell, output. The result stacks the new h and c."""
    zi, zf, zg, zo = xp.split(x @ wx.T + h @ wh.T + b, 4, axis=1)
    i, f, o = (1 / (1 + xp.exp(-z)) for z in (zi, zf, zo))
    g = xp.tanh(zg)
    cell = f * c + i * g
    squashed = xp.tanh(cell)

    def backward(dy: Array) -> list[Array]:
        dcell = dy[1] + dy[0] * o * (1 - squashed * squashed)
        gates = [dcell * g * i * (1 - i), dcell * c * f * (1 - f), dcell * i * (1 - g * g)]
        dz = xp.concatenate([*gates, dy[0] * squashed * o * (1 - o)], axis=1)
        return [dz @ wx, dz @ wh, dcell * f, dz.T @ x, dz.T @ h, dz.sum(axis=0)]

    return xp.stack([o * squashed, cell]), backward


def pointwise(xp: Any, op: Op, a: Array, b: Array) -> Differentiated:
    """Compute sin(a) * b + a, a chain of elementwise steps for a compiler to fuse."""
    return xp.sin(a) * b + a, lambda dy: [dy * (xp.cos(a) * b + 1), dy * xp.sin(a)]


FORMULAS: dict[str, Callable[..., Differentiated]] = {
    "conv": conv,
    "max_pool": max_pool,
    "avg_pool": avg_pool,
    "matmul": matmul,
    "fft": fft,
    "lstm": lstm,
    "pointwise": pointwise,
}


def evaluate(xp: Any, op: Op, inputs: Sequence[Array]) -> Differentiated:
    """Return an operation's result, and the function from its cotangent to the gradient of every input."""
    return FORMULAS[op.kind](xp, op, *inputs)
