"""axis:NAME: the image has the value that the cell names for an extra axis."""

from __future__ import annotations

import re

from smoke import toolchain
from smoke.outcome import Failed, Passed
from smoke.plan import Probe


def probe(axis: Probe) -> Passed:
    """Run an axis's command. If the cell's value is a version, or NAME=VERSION, the output has to show it."""
    output = toolchain.run(axis.command)
    shown = " ".join(output.split())[:200]
    version = re.fullmatch(r"(?:.*=)?(\d+(?:\.\d+)*)", axis.value)
    if version and not re.search(rf"(?<![\d.]){re.escape(version.group(1))}(?!\d)", output):
        raise Failed(f"The cell names {axis.value}, but {axis.command[0]} says: {shown}")
    return Passed(f"{axis.command[0]} says: {shown}")
