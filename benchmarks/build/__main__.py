"""Twelve cells from downloaded files to a registry: envbuild against two baselines and the floor, on one engine.

Needs root or sudo, a `docker` command that has BuildKit, 60 GB and about an hour. ENVBUILD_TEST_CONTAINERD chooses the
containerd store, as it does for the tests.
"""

from __future__ import annotations

import argparse
import functools
import json
from pathlib import Path

from benchmarks.build import baselines, ours
from benchmarks.build.rig import rig

CONTENDERS = {
    "floor": ours.floor,
    "envbuild": ours.measure,
    "buildkit-uv": functools.partial(baselines.measure, shared=True),
    "pip": functools.partial(baselines.measure, shared=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.build", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the downloads, which a later run uses again")
    parser.add_argument("--only", action="append", choices=list(CONTENDERS))
    options = parser.parse_args()
    figures = {}
    with rig(options.folder.absolute()) as started:
        for name in options.only or CONTENDERS:
            print(name, flush=True)
            figures[name] = CONTENDERS[name](started)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
