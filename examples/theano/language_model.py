"""A recurrent model learns the next letter of a text. Its first loss is held against NumPy's."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

if os.environ["ENVBUILD_DEVICE"] == "cpu":
    os.environ["THEANO_FLAGS"] += ",device=cpu"
os.environ.pop("THEANO_GPU_IS_ALREADY_ACTIVE", None)

import theano
from theano import tensor

TEXT = "a model that remembers what came before can tell the mat from the map and the cat from the cap. "
LETTERS, HIDDEN = sorted(set(TEXT)), 48
codes = np.eye(len(LETTERS), dtype="float32")[[LETTERS.index(letter) for letter in TEXT]]
# Every place in the text starts one row of the batch.
batch = np.stack([np.roll(codes, -start, axis=0)[:17] for start in range(len(TEXT))], axis=1)
random = np.random.RandomState(0)
shapes = [(len(LETTERS), HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, len(LETTERS))]
initial = [(random.standard_normal(shape) / 8).astype("float32") for shape in shapes]


def reference_loss() -> float:
    read, keep, write = (weight.astype("float64") for weight in initial)
    state, losses = np.zeros((len(TEXT), HIDDEN)), []
    for letter, following in zip(batch, batch[1:]):
        state = np.tanh(letter @ read + state @ keep)
        odds = np.exp(state @ write)
        losses.append(-np.log((odds * following).sum(axis=1) / odds.sum(axis=1)))
    return float(np.mean(losses))


def compile_step() -> Any:
    weights = read, keep, write = [theano.shared(weight) for weight in initial]
    letters = tensor.ftensor3()
    states, _ = theano.scan(
        lambda letter, state: tensor.tanh(letter.dot(read) + state.dot(keep)),
        letters[:-1],
        tensor.zeros((len(TEXT), HIDDEN), "float32"),
    )
    log_odds = tensor.nnet.logsoftmax(states.reshape((-1, HIDDEN)).dot(write))
    loss = -(log_odds * letters[1:].reshape((-1, len(LETTERS)))).sum(axis=1).mean()
    updates = [(weight, weight - gradient / 2) for weight, gradient in zip(weights, theano.grad(loss, weights))]
    return theano.function([letters], loss, updates=updates)


def main() -> None:
    step = compile_step()
    first, *_, last = (float(step(batch)) for _ in range(300))
    expected = reference_loss()
    (loop, *_) = (node.op.fn for node in step.maker.fgraph.toposort() if type(node.op).__name__ == "Scan")
    on_gpu = any(type(node.op).__name__.startswith("Gpu") for node in loop.maker.fgraph.toposort())
    good = abs(first - expected) < 1e-3 * expected and last < first / 3
    detail = f"The first loss is {first:.4f}, and NumPy's {expected:.4f}. In 300 steps it came to {last:.2f}."
    line = {"name": "language-model", "status": "pass" if good else "fail", "device": "gpu" if on_gpu else "cpu"}
    print(json.dumps({**line, "detail": detail}))


main()
