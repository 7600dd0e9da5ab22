"""cifar10: a small CNN learns."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from smoke import cases, images, network
from smoke.adapters.base import Adapter, Trainer
from smoke.outcome import Failed, Passed, stand_in
from smoke.plan import LEAST_TRAINING_IMAGES, Cifar10, Plan
from smoke.reference import Array

HELD_OUT = 1000
LEAST_HELD_OUT = 200  # with fewer, guessing could reach the threshold
LEAST_ACCURACY = 0.2
LEAST_LOSS_FALL = 0.05

_LARGEST_BATCH = 50
_LEAST_STEPS_PER_EPOCH = 50
_HELD_OUT_BATCH = 100
_LOSS_SPANS = 10  # the report has the mean loss over each tenth of the training


def records(settings: Cifar10) -> tuple[Array, Array, str]:
    """Return the training records, the held-out records and the kind of data that they are."""
    if not settings.train or not settings.test:
        return images.generate(settings.images, seed=1), images.generate(HELD_OUT, seed=2), "generated"
    train = images.read(settings.train, settings.images)
    test = images.read(settings.test, HELD_OUT)
    if len(train) < LEAST_TRAINING_IMAGES or len(test) < LEAST_HELD_OUT:
        needed = f"{LEAST_TRAINING_IMAGES} and {LEAST_HELD_OUT} are needed"
        raise Failed(f"{len(train)} training and {len(test)} test images are too few: {needed}.")
    return train, test, settings.kind


def _train(trainer: Trainer, train: Array, epochs: int) -> tuple[list[float], float]:
    """Train the network. Return the loss of each step and the seconds that a step takes.

    That time is the lowest decile, which other work on the host affects least.
    """
    batch = min(_LARGEST_BATCH, len(train) // _LEAST_STEPS_PER_EPOCH)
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


def _evaluate(trainer: Trainer, test: Array, device: str) -> tuple[float, list[str | None]]:
    """Return the network's accuracy on the held-out records, and the stand-in, if any, of each batch."""
    correct = 0
    notes = []
    for start in range(0, len(test), _HELD_OUT_BATCH):
        pixels, labels = images.decode(test[start : start + _HELD_OUT_BATCH])
        computed = trainer.logits(pixels)
        cases.require_device("The network", computed.devices, device)
        (logits,) = computed.arrays
        if logits.shape != labels.shape or not np.isfinite(logits).all():
            raise Failed("The network's outputs have the wrong shape or are not finite.", device=device)
        correct += int((logits.argmax(axis=1) == labels.argmax(axis=1)).sum())
        notes.append(computed.stand_in)
    return correct / len(test), notes


def cifar10(adapter: Adapter, plan: Plan) -> Passed:
    """Train the network, and check that its loss falls and that it beats guessing on held-out images."""
    trainer = adapter.trainer(network.initial_weights())
    train, test, kind = records(plan.cifar10)
    losses, step_seconds = _train(trainer, train, plan.cifar10.epochs)
    accuracy, notes = _evaluate(trainer, test, plan.device)

    mean_losses = [round(float(span.mean()), 4) for span in np.array_split(np.array(losses), _LOSS_SPANS)]
    first_loss = mean_losses[0]
    last_loss = mean_losses[-1]
    data: dict[str, Any] = {
        "kind": kind,
        "losses": mean_losses,
        "accuracy": accuracy,
        "step_seconds": round(step_seconds, 6),
        "images": len(train),
        "held_out": len(test),
        "epochs": plan.cifar10.epochs,
        **stand_in(notes),
    }
    source = "generated" if kind == "generated" else f"{kind} CIFAR-10"
    summary = (
        f"on {len(train)} {source} images the loss went from {first_loss:.2f} to {last_loss:.2f}"
        f" and held-out accuracy reached {accuracy:.0%}"
    )
    if last_loss > first_loss * (1 - LEAST_LOSS_FALL) or accuracy < LEAST_ACCURACY:
        needs = f"a fall of {LEAST_LOSS_FALL:.0%} and {LEAST_ACCURACY:.0%} accuracy are needed"
        raise Failed(f"The network did not learn: {summary}; {needs}.", data, plan.device)
    return Passed(f"The network learned: {summary}.", plan.device, data)
