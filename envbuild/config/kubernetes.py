"""The settings of [kubernetes], in the form that the cluster runner takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ClusterSettings:
    """Where and how Jobs run. `schema.KubernetesTable` explains the fields."""

    context: str | None = None
    namespace: str | None = None
    tolerations: tuple[Mapping[str, Any], ...] = ()
    runtime_class: str | None = None
    pull_secrets: tuple[str, ...] = ()
    patch: Path | None = None
    in_flight: int = 10
    schedule_timeout: int = 600
    queue_timeout: int = 7200
