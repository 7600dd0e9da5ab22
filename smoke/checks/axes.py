"""axis:NAME: the image has the value that the cell names for an extra axis."""

from __future__ import annotations

import re

from smoke import toolchain
from smoke.outcome import Failed, Passed
from smoke.plan import Probe


def probe(asked: Probe) -> Passed:
    said = toolchain.run(asked.command)
    shown = " ".join(said.split())[:200]
    version = re.fullmatch(r"(?:.*=)?(\d+(?:\.\d+)*)", asked.value)
    if version and not re.search(rf"(?<![\d.]){re.escape(version.group(1))}(?!\d)", said):
        raise Failed(f"The cell names {asked.value}, but {asked.command[0]} says: {shown}")
    return Passed(f"{asked.command[0]} says: {shown}")
