"""Compares a value with its copy under tests/data/golden. UPDATE_GOLDEN=1 writes that copy instead."""

import json
import os
import re

from envbuild import __version__
from tests.support.paths import DATA

GOLDEN = DATA / "golden"
_STEADY_KEYS = {"format", "id", "status", "verdict", "level", "support", "certified", "signature", "mark", "pulled"}


def assert_golden(name, value):
    text = value if isinstance(value, str) else json.dumps(value, indent=1, sort_keys=True) + "\n"
    text = text.replace(f'"envbuild": "{__version__}"', '"envbuild": "VERSION"')
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / name).parent.mkdir(exist_ok=True)
        (GOLDEN / name).write_text(text)
    assert text == (GOLDEN / name).read_text(), f"if {name} is meant to change, run this with UPDATE_GOLDEN=1"


def shape_of(value, key=""):
    """A document with its times, digests and paths replaced by their types, and each list by its distinct shapes."""
    if key in ("data", "kept"):
        return type(value).__name__
    if isinstance(value, dict):
        return {re.sub("[0-9a-f]{12,}", "HASH", name): shape_of(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        shapes = {json.dumps(shape_of(inner), sort_keys=True) for inner in value}
        return list(map(json.loads, sorted(shapes)))
    if key in _STEADY_KEYS or value is None:
        return value
    return "number" if type(value) in (int, float) else type(value).__name__
