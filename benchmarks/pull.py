"""How long `envbuild pull` takes to choose among many tags, as a whole process, against a real registry on loopback.

python -m benchmarks.pull [--tags 1000]

Needs root or sudo for an engine of its own. The images have one file, and their GPU runs are made up.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time

from envbuild.catalog import Catalog
from envbuild.release.publish import Publisher
from envbuild.release.repository import Repository
from envbuild.util.progress import Progress
from envbuild.util.versions import dotted
from tests.support.engine import private_engine
from tests.support.evidence import client, row_of, staged_row
from tests.support.registry import make_registry_image, running_registry

MACHINES = ["--gpu A100 --driver 580", "--gpu GTX-1080 --driver 550", "--gpu K80 --driver 470", "--gpu T4 --driver 418"]


def fill(repository: str, count: int) -> int:
    """Publish torch cells, evenly over its releases, until there are so many tags."""
    builds = [build for build in Catalog().builds("torch") if not build.yanked]
    publisher = Publisher(Repository(repository), "certified", None, Progress())
    publisher.progress.say = lambda text: None
    for python, build in itertools.product(["3.12", "3.11", "3.10", "3.13", "3.9", "3.14"], builds):
        cell = {"framework": f"torch=={build.version}", "cuda": dotted(build.cuda), "python": python}
        if row_of([], **cell).status != "rejected":
            publisher.publish([staged_row(f"{repository}-staging", **cell)], {})
        if (tags := len(client(repository).tags())) >= count:
            break
    return tags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tags", type=int, default=1000)
    options = parser.parse_args()
    with private_engine() as engine:
        make_registry_image(engine.client)
        with running_registry(engine.url) as address:
            print(f"{fill(f'{address}/images', options.tags)} tags")
            for machine in MACHINES:
                command = [sys.executable, "-m", "envbuild", "pull", f"{address}/images", "--dry-run", "--json"]
                times = []
                for _ in range(5):
                    started = time.perf_counter()
                    done = subprocess.run([*command, *machine.split()], capture_output=True)
                    times.append(time.perf_counter() - started)
                answer = json.loads(done.stdout)
                print(f"{machine}: {statistics.median(times):.2f} s, {answer.get('tag') or answer['error']['what']}")


if __name__ == "__main__":
    main()
