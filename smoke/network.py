"""The small CNN of the cifar10 check: twice conv, max pooling and ReLU, then a linear layer."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from smoke import reference
from smoke.reference import Array, Op

CONV = Op("conv", padding=1)
POOL = Op("max_pool", window=2, stride=2)
CLASSES = 10
FEATURES = 32 * 8 * 8
LEARNING_RATE = 0.01
MOMENTUM = 0.9


def initial_weights() -> list[Array]:
    """Return the two convolutions' filters and the linear layer's matrix, the same on every call."""
    random = np.random.RandomState(0)
    scales = {(16, 3, 3, 3): 0.15, (32, 16, 3, 3): 0.08, (FEATURES, CLASSES): 0.005}
    return [(random.standard_normal(shape) * scale).astype(np.float32) for shape, scale in scales.items()]


def forward(apply: Callable[..., Array], relu: Callable[[Array], Array], weights: Sequence[Array], x: Array) -> Array:
    """Return the logits, from a framework's own operations on channels-first images."""
    for filters in weights[:2]:
        x = relu(apply(POOL, apply(CONV, x, filters)))
    return x.reshape(-1, FEATURES) @ weights[2]


def descend(
    weights: Sequence[Array], velocities: Sequence[Array], gradients: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """Return the weights and velocities after one step of SGD with momentum."""
    new_velocities = [MOMENTUM * velocity + gradient for velocity, gradient in zip(velocities, gradients)]
    new_weights = [weight - LEARNING_RATE * velocity for weight, velocity in zip(weights, new_velocities)]
    return new_weights, new_velocities


class FormulaNetwork:
    """The network on the reference formulas, for frameworks without automatic differentiation.

    `xp` is NumPy, or a module with its interface.
    """

    def __init__(self, xp: Any, weights: Sequence[Array]) -> None:
        self.xp = xp
        self.weights = [xp.asarray(weight) for weight in weights]
        self.velocities = [xp.zeros_like(weight) for weight in self.weights]

    def forward(self, images: Array) -> reference.Differentiated:
        """Return the logits, and the function from their cotangent to the gradients of the weights."""
        xp = self.xp
        x = xp.asarray(images)
        layers = []
        for filters in self.weights[:2]:
            x, conv_backward = reference.conv(xp, CONV, x, filters)
            x, pool_backward = reference.max_pool(xp, POOL, x)
            x = xp.maximum(x, 0)
            layers.append((conv_backward, pool_backward, x > 0))
        logits, linear_backward = reference.matmul(xp, Op("matmul"), x.reshape(-1, FEATURES), self.weights[2])

        def backward(dlogits: Array) -> list[Array]:
            dx, *gradients = linear_backward(dlogits)
            for conv_backward, pool_backward, active in reversed(layers):
                dx, dfilters = conv_backward(*pool_backward(dx.reshape(active.shape) * active))
                gradients.insert(0, dfilters)
            return gradients

        return logits, backward

    def step(self, images: Array, labels: Array) -> float:
        """Train on one batch with one-hot labels; return its loss."""
        xp = self.xp
        labels = xp.asarray(labels)
        logits, backward = self.forward(images)
        shifted = logits - logits.max(axis=1, keepdims=True)
        log_probabilities = shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))
        gradients = backward((xp.exp(log_probabilities) - labels) / len(labels))
        self.weights, self.velocities = descend(self.weights, self.velocities, gradients)
        return -float((log_probabilities * labels).sum()) / len(labels)
