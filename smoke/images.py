"""Labelled images for the cifar10 check: read from CIFAR-10's records, or generated."""

from __future__ import annotations

import os

import numpy as np

from smoke.network import CLASSES
from smoke.outcome import Failed
from smoke.reference import Array

RECORD_BYTES = 1 + 3 * 32 * 32  # a label, then three colour planes


def read(path: str, count: int) -> Array:
    """Return up to `count` records of a file, drawn at random with a fixed seed in case it is sorted by class."""
    size = os.path.getsize(path)
    if not size or size % RECORD_BYTES:
        raise Failed(f"{path} is not a whole number of {RECORD_BYTES}-byte CIFAR-10 records.")
    records = np.memmap(path, np.uint8, "r").reshape(-1, RECORD_BYTES)
    chosen = np.asarray(records[np.random.RandomState(0).permutation(len(records))[:count]])
    if chosen[:, 0].max() >= CLASSES:
        raise Failed(f"{path} has labels above {CLASSES - 1}, so it is not CIFAR-10.")
    return chosen


def generate(count: int, seed: int) -> Array:
    """Return records in which each class is a faint pattern of coloured blocks under noise."""
    patterns = np.random.RandomState(0).randint(-12, 13, (CLASSES, 3, 4, 4)).repeat(8, axis=2).repeat(8, axis=3)
    random = np.random.RandomState(seed)
    labels = random.randint(CLASSES, size=count)
    noise = random.randint(32, 224, (count, RECORD_BYTES - 1), dtype=np.uint8)
    pixels = noise + patterns.reshape(CLASSES, -1).astype(np.int16)[labels]
    return np.concatenate([labels[:, None].astype(np.uint8), pixels.astype(np.uint8)], axis=1)


def decode(records: Array) -> tuple[Array, Array]:
    """Return centred channels-first images and one-hot labels."""
    images = (records[:, 1:].reshape(-1, 3, 32, 32).astype(np.float32) - 120) / 64
    return images, np.eye(CLASSES, dtype=np.float32)[records[:, 0]]
