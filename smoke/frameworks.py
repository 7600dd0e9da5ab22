"""The frameworks that have a built-in adapter, and which of them are installed."""

from __future__ import annotations

import importlib.util
import os
import re

# Each key is the name under which a framework is imported, and of its module in `smoke.adapters`.
# Each value is the name of the adapter's class in that module.
ADAPTERS = {
    "torch": "Torch",
    "jax": "Jax",
    "tensorflow": "TensorFlow",
    "cupy": "CuPy",
    "onnxruntime": "OnnxRuntime",
}


def installed_frameworks() -> dict[str, str]:
    """Return the version of each framework that this Python can find, without importing any."""
    versions = {}
    for name in ADAPTERS:
        spec = importlib.util.find_spec(name)
        if spec is None or not spec.origin or not os.path.isfile(spec.origin):
            continue
        site_packages = os.path.dirname(os.path.dirname(spec.origin))
        versions[name] = _installed_version(name, site_packages)
    return versions


def _installed_version(name: str, site_packages: str) -> str:
    """Return the version in the name of a framework's metadata folder, or "unknown" if it has none."""
    pattern = rf"{name}(?:_(?:cpu|gpu|cuda\d+x?))?-(\d[^-]*?)(?:-py[\d.]+)?\.(?:dist|egg)-info"
    for entry in sorted(os.listdir(site_packages)):
        match = re.fullmatch(pattern, entry, re.IGNORECASE)
        if match:
            return match.group(1)
    return "unknown"
