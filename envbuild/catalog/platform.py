"""The processor that an image is for, under the name that each tool has for it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    """One kind of Linux machine."""

    oci: str  # in image configs, in Kubernetes' labels and in Debian's package names
    machine: str  # in wheel tags and environment markers, as `uname -m` prints it
    conda_subdir: str
    title: str  # in messages

    @property
    def docker(self) -> str:
        """Return the value of Docker's --platform."""
        return f"linux/{self.oci}"


# The only platform so far. It adds nothing to a cell's id or to a fingerprint, and must not come to.
AMD64 = Platform(oci="amd64", machine="x86_64", conda_subdir="linux-64", title="x86-64")
