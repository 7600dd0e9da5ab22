"""cifar10: a small CNN learns."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from smoke import cases, images, network
from smoke.adapters.base import Adapter, Trainer
from smoke.outcome import Failed, Passed, stand_in
from smoke.plan import Cifar10, Plan
from smoke.reference import Array

HELD_OUT = 1000
LEAST_HELD_OUT = 200  # with fewer, guessing could reach the threshold
LEAST_ACCURACY = 0.2
LEAST_LOSS_FALL = 0.05


def records(settings: Cifar10) -> tuple[Array, Array, str]:
    if not settings.train or not settings.test:
        return images.generate(settings.images, 1), images.generate(HELD_OUT, 2), "generated"
    train, test = images.read(settings.train, settings.images), images.read(settings.test, HELD_OUT)
    if len(train) < 1000 or len(test) < LEAST_HELD_OUT:
        raise Failed(f"{len(train)} training and {len(test)} test images are too few: 1000 and 200 are needed.")
    return train, test, settings.kind


def _train(trainer: Trainer, train: Array, epochs: int) -> tuple[list[float], float]:
    """Return the loss of each step and the time of one: the lowest decile, which other work on the host spares."""
    batch = min(50, len(train) // 50)
    random = np.random.RandomState(0)
    losses: list[float] = []
    seconds = []
    for _ in range(epochs):
        order = random.permutation(len(train))
        for start in range(0, len(order) - batch + 1, batch):
            pixels, labels = images.decode(train[order[start : start + batch]])
            started = time.perf_counter()
            losses.append(trainer.step(pixels, labels))
            seconds.append(time.perf_counter() - started)
            if not math.isfinite(losses[-1]):
                raise Failed(f"The loss became {losses[-1]} at step {len(losses)}.")
    return losses, sorted(seconds)[len(seconds) // 10]


def cifar10(adapter: Adapter, plan: Plan) -> Passed:
    trainer = adapter.trainer(network.initial_weights())
    train, test, kind = records(plan.cifar10)
    losses, step_seconds = _train(trainer, train, plan.cifar10.epochs)

    correct, notes = 0, []
    for start in range(0, len(test), 100):
        pixels, labels = images.decode(test[start : start + 100])
        computed = trainer.logits(pixels)
        cases.require_device("The network", computed.devices, plan.device)
        (logits,) = computed.arrays
        if logits.shape != labels.shape or not np.isfinite(logits).all():
            raise Failed("The network's outputs have the wrong shape or are not finite.", device=plan.device)
        correct += int((logits.argmax(axis=1) == labels.argmax(axis=1)).sum())
        notes.append(computed.stand_in)

    accuracy = correct / len(test)
    spans = [round(float(span.mean()), 4) for span in np.array_split(np.array(losses), 10)]
    data: dict[str, Any] = {"kind": kind, "losses": spans, "accuracy": accuracy, "step_seconds": round(step_seconds, 6)}
    data.update(images=len(train), held_out=len(test), epochs=plan.cifar10.epochs, **stand_in(notes))
    source = "generated" if kind == "generated" else f"{kind} CIFAR-10"
    summary = (
        f"on {len(train)} {source} images the loss went from {spans[0]:.2f} to {spans[-1]:.2f}"
        f" and held-out accuracy reached {accuracy:.0%}"
    )
    if spans[-1] > spans[0] * (1 - LEAST_LOSS_FALL) or accuracy < LEAST_ACCURACY:
        needs = f"a fall of {LEAST_LOSS_FALL:.0%} and {LEAST_ACCURACY:.0%} accuracy are needed"
        raise Failed(f"The network did not learn: {summary}; {needs}.", data, plan.device)
    return Passed(f"The network learned: {summary}.", plan.device, data)
