"""Reads how many processes of this control group the kernel has killed for lack of memory."""

from __future__ import annotations

import re
from pathlib import Path


def _read(path: Path) -> str:
    """Return a file's text, or an empty string if it can't be read."""
    try:
        return path.read_text()
    except OSError:
        return ""


def oom_kills(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of OOM kills from cgroup v1 or v2, or 0 where neither can be read."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):  # v1
            root = mount / "memory"
            name = "memory.oom_control"
        elif not controllers:  # v2
            root = mount
            name = "memory.events"
        else:
            continue
        # A container has its own group at the root of the mount, whatever the host calls it.
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            match = re.search(r"^oom_kill (\d+)$", _read(root / folder / name), re.MULTILINE)
            if match:
                return int(match.group(1))
    return 0
