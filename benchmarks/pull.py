"""Times `envbuild pull` as a whole process, as it chooses among many tags in a real registry on loopback.

python -m benchmarks.pull [--tags 1000] [--repeats 5]

It needs root or sudo for an engine of its own. The images have one file, and their GPU runs are made up.
"""

from __future__ import annotations

import argparse
import itertools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support import engine_with_registry_image, time_envbuild
from envbuild import api
from envbuild.catalog import Catalog
from envbuild.util.versions import dotted
from tests.support.evidence import client, row_of, staged_row, write_rows
from tests.support.registry import running_registry

MACHINES = ["--gpu A100 --driver 580", "--gpu GTX-1080 --driver 550", "--gpu K80 --driver 470", "--gpu T4 --driver 418"]
PYTHONS = ["3.12", "3.11", "3.10", "3.13", "3.9", "3.14"]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What `pull` answered for one machine, and how long it took."""

    seconds: float
    tag: str | None
    refusal: str | None  # why there is no tag


def fill(repository: str, wanted_tags: int) -> int:
    """Publish torch's builds, one Python after another, until the repository has that many tags. Return their count."""
    builds = [build for build in Catalog().builds("torch") if not build.yanked]
    tag_count = 0
    with api.Session() as session, tempfile.TemporaryDirectory() as folder:
        results_file = Path(folder, "results.json")
        for python, build in itertools.product(PYTHONS, builds):
            axes = {"framework": f"torch=={build.version}", "cuda": dotted(build.cuda), "python": python}
            if row_of([], **axes).status == "rejected":
                continue
            write_rows(results_file, staged_row(f"{repository}-staging", **axes))
            api.publish(repository, results=results_file, session=session)
            tag_count = len(client(repository).tags())
            if tag_count >= wanted_tags:
                break
    return tag_count


def choose(repository: str, machine: str, repeats: int) -> Choice:
    """Time the choice of an image for the machine that these flags describe. Nothing is pulled."""
    timed = time_envbuild(["pull", repository, "--dry-run", "--json", *machine.split()], repeats)
    answer = json.loads(timed.output)
    refusal = answer["error"]["what"] if "error" in answer else None
    return Choice(seconds=timed.seconds, tag=answer.get("tag"), refusal=refusal)


def main() -> None:
    """Fill a new registry, and print the time and the answer for each machine."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tags", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with engine_with_registry_image() as engine_url, running_registry(engine_url) as address:
        repository = f"{address}/images"
        print(f"{fill(repository, options.tags)} tags")
        for machine in MACHINES:
            choice = choose(repository, machine, options.repeats)
            print(f"{machine}: {choice.seconds:.2f} s, {choice.tag or choice.refusal}")


if __name__ == "__main__":
    main()
