"""Compares the training figures of two runs: the held-out accuracy and the time of a step. It does no I/O."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from envbuild.results.run import Run, plain_check_name

NOISE = 3  # an accuracy may fall by this many standard errors of the difference between the two
_USUAL_HELD_OUT = 1000  # images, for a training that doesn't report how many it held out

Figures = dict[str, Any]  # the data of a cifar10 check


def trainings(run: Run) -> dict[str, Figures]:
    """Return a run's usable training figures by check name. A second framework has a training of its own."""
    checks = [check for check in run.checks if plain_check_name(check.name) == "cifar10"]
    return {check.name: check.data for check in checks if _has_accuracy(check.data)}


def comparable_trainings(old: Run, new: Run) -> list[str]:
    """Name the trainings that both runs did on the same data and for as long."""
    if old.cifar10_id and new.cifar10_id and old.cifar10_id != new.cifar10_id:
        return []
    before = trainings(old)
    return [name for name, figures in trainings(new).items() if name in before and _same_setup(before[name], figures)]


def declines(old: Run, new: Run, name: str, slowdown: float) -> Iterator[str]:
    """Describe each way in which the new run's training of this name is worse than the old run's.

    A step may take `slowdown` times as long. Its time is compared only on the same GPU model.
    """
    before = trainings(old)[name]
    after = trainings(new)[name]
    framework, slash, _ = name.partition("/")
    prefix = f"in {framework}, " if slash else ""
    standard_error = math.sqrt(_variance(before) + _variance(after))
    if before["accuracy"] - after["accuracy"] > NOISE * standard_error:
        yield f"{prefix}accuracy fell from {before['accuracy']:.0%} to {after['accuracy']:.0%}"
    is_timed = all(isinstance(figures.get("step_seconds"), int | float) for figures in (before, after))
    is_same_gpu = bool(new.gpu) and new.gpu == old.gpu
    if is_timed and is_same_gpu and after["step_seconds"] > before["step_seconds"] * slowdown:
        times = f"{after['step_seconds'] * 1000:.2f} ms, up from {before['step_seconds'] * 1000:.2f} ms"
        yield f"{prefix}a training step on the {new.gpu} takes {times}"


def why_not_comparable(name: str, baseline_runs: Sequence[Run], candidate_runs: Sequence[Run]) -> str:
    """Explain why no two of these runs can be compared on the training of this name."""
    if not any(name in trainings(run) for run in baseline_runs):
        why = "the baseline reports none"
    elif not any(name in trainings(run) for run in candidate_runs):
        why = "the candidate reports none"
    else:
        why = "the baseline trained on other data, or for another time"
    return f"the accuracy of {name} can't be compared, as {why}; test the baseline again with the same settings"


def _has_accuracy(figures: Figures) -> bool:
    """Tell whether the figures hold a usable accuracy. A recipe's command may report values of any kind."""
    accuracy = figures.get("accuracy")
    held_out = figures.get("held_out", _USUAL_HELD_OUT)
    if not (isinstance(accuracy, int | float) and isinstance(held_out, int | float)):
        return False
    return 0 <= accuracy <= 1 and held_out >= 1


def _same_setup(before: Figures, after: Figures) -> bool:
    return all(before.get(key) == after.get(key) for key in ("kind", "images", "epochs"))


def _variance(figures: Figures) -> float:
    """Return the binomial variance of an accuracy that was measured on the held-out images."""
    accuracy: float = figures["accuracy"]
    held_out: float = figures.get("held_out", _USUAL_HELD_OUT)
    return accuracy * (1 - accuracy) / held_out
