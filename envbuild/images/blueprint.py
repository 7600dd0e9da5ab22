"""What an image is made of, noted in the cache. From that it can be loaded into any engine or sent to a registry."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from envbuild.catalog.platform import AMD64
from envbuild.errors import MachineError
from envbuild.images.layers import Layer
from envbuild.util.cache import cache_dir
from envbuild.util.files import canonical_json, read_record, write_record

_EPOCH = "1980-01-02T00:00:00Z"
# The rest of what `docker inspect` shows under Config differs between engines and is not part of an image.
_CONFIG_KEYS = ("Cmd", "Entrypoint", "Env", "ExposedPorts", "Labels", "StopSignal", "User", "Volumes", "WorkingDir")


def blueprints_folder() -> Path:
    return cache_dir() / "blueprints"


@dataclass(frozen=True)
class Blueprint:
    layers: tuple[Layer, ...]
    diff_ids: tuple[str, ...]
    config: Mapping[str, Any]

    @classmethod
    def of(cls, layers: Sequence[Layer], config: Mapping[str, Any]) -> Blueprint:
        """Of layers that have been written out."""
        diff_ids = tuple(known.digest for layer in layers if (known := layer.digests))
        if len(diff_ids) != len(layers):
            raise MachineError("a layer has gone from the cache", hint="run again")
        return cls(tuple(layers), diff_ids, {key: config[key] for key in _CONFIG_KEYS if config.get(key)})

    @functools.cached_property
    def document(self) -> bytes:
        """The image's config, with no clock in it."""
        return canonical_json(
            {
                "architecture": AMD64.oci,
                "os": "linux",
                "created": _EPOCH,
                "config": self.config,
                "rootfs": {"type": "layers", "diff_ids": self.diff_ids},
                "history": [{"created": _EPOCH, "created_by": "envbuild"} for _ in self.diff_ids],
            }
        )

    @property
    def config_digest(self) -> str:
        return f"sha256:{hashlib.sha256(self.document).hexdigest()}"

    def save(self, key: str) -> None:
        """To be found by that key, and by its config digest."""
        for name in (self.config_digest, key):
            write_record(_path(name), asdict(self))


def _path(name: str) -> Path:
    return blueprints_folder() / f"{name.removeprefix('sha256:')}.json"


def find_blueprint(name: str) -> Blueprint | None:
    if not name.removeprefix("sha256:").replace("-", "").isalnum() or not (noted := read_record(_path(name))):
        return None
    layers = (
        Layer(it["key"], it["estimate"], tuple(map(tuple, it["wheels"])), tuple(it["sources"]))
        for it in noted["layers"]
    )
    return Blueprint(tuple(layers), tuple(noted["diff_ids"]), noted["config"])
