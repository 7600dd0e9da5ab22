"""Measures the time and peak memory of a log scan, for a failure that is buried in several kinds of noise.

python -m benchmarks.diagnose [--megabytes 100] [--every-case]

It exits with 1 if a scan names a wrong cause, or takes too long or too much memory.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

ROOT = Path(__file__).parents[1]
MEGABYTE = 1_000_000
MOST_SECONDS_PER_100_MB = 5
MOST_MEMORY_MB = 200
_GZIP_WBITS = 31  # with these, zlib writes gzip's header
_PRINT_FIRST_CAUSE = """
import sys
from envbuild.diagnose import scan
findings = scan(sys.stdin.buffer)
print(findings[0].cause if findings else "none")
"""
_CUDA_CHATTER = (
    b"node:7:7 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM, comm 0x55d rank 0 nranks 8 cudaDev 0\n"
    b"torch/cuda/memory.py: no error found in the CUDA driver; the GPU device is available, exit code 0\n"
    b"W dso_loader.cc:64] dlerror: libnvinfer.so.7: cannot open shared object file: No such file or directory\n"
    b"Requirement already satisfied: nvidia-cudnn-cu12 in /opt/lib/python3.11/site-packages (from torch)\n"
)
_TRAINING_LINE = b"\x1b[32mINFO\x1b[0m step %d on cuda:0 loss %.4f \xff\xc3( \x1b[1mlr\x1b[0m 3e-4, memory 71%%\n"
_TRAINING = "training log, colour, invalid UTF-8"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A failure, and the noise in which it is to be found."""

    title: str
    noise: bytes
    failure: str
    cause: str  # the one that the scan has to name first
    is_gzipped: bool = False


@dataclass(frozen=True, kw_only=True)
class Scan:
    """The first cause that a whole process found in a log, and what that cost."""

    cause: str
    seconds: float
    cpu_seconds: float
    peak_mb: float


def noises() -> dict[str, bytes]:
    """Return about a megabyte of each kind of noise, by its title."""
    generator = random.Random(0)
    steps = range(12_000)
    training = b"".join(_TRAINING_LINE % (step, generator.random()) for step in steps)
    progress_bars = "".join(f"\r{step % 100}%|█████▍    | {step}/12000 [00:07, 9.1it/s]" for step in steps)
    standard_library = sorted(Path(json.__file__).parents[1].glob("*.py"))
    return {
        _TRAINING: training,
        "progress bars (CR only)": progress_bars.encode(),
        "one endless line": b"x" * MEGABYTE,
        "random bytes": generator.randbytes(MEGABYTE),
        "source code (the standard library)": b"".join(map(Path.read_bytes, standard_library))[:MEGABYTE],
        "CUDA chatter and near misses": _CUDA_CHATTER * 2_400,
    }


def list_trials(every_case: bool) -> list[Trial]:
    """Give each kind of noise one of the tests' failure logs. With `every_case`, add a trial for each of those logs."""
    cases = json.loads((ROOT / "tests" / "data" / "logs.json").read_text())["cases"]
    noise_by_title = noises()
    training = noise_by_title[_TRAINING]

    def trial(title: str, noise: bytes, case: dict[str, str], is_gzipped: bool = False) -> Trial:
        return Trial(title=title, noise=noise, failure=case["log"], cause=case["cause"], is_gzipped=is_gzipped)

    trials = [trial(title, noise, case) for (title, noise), case in zip(noise_by_title.items(), cases, strict=False)]
    trials.append(trial("training log, gzip", training, cases[0], is_gzipped=True))
    if every_case:
        trials += [trial(case["id"], training, case) for case in cases]
    return trials


def log_blocks(trial: Trial, megabytes: int) -> Iterator[bytes]:
    """Yield so much noise, with the failure nine tenths of the way in and a colour code between each two words."""
    count = math.ceil(megabytes * MEGABYTE / len(trial.noise))
    for number in range(count):
        yield trial.noise
        if number == count * 9 // 10:
            yield f"\n\x1b[31m{trial.failure}\x1b[0m\n".replace(" ", "\x1b[1m ").encode()


def write_log(trial: Trial, megabytes: int, log: IO[bytes]) -> None:
    """Write a trial's log, which has so many megabytes before any compression."""
    blocks = log_blocks(trial, megabytes)
    if trial.is_gzipped:
        compressor = zlib.compressobj(level=1, wbits=_GZIP_WBITS)
        log.writelines(map(compressor.compress, blocks))
        log.write(compressor.flush())
    else:
        log.writelines(blocks)


def measure(trial: Trial, megabytes: int) -> Scan:
    """Scan a trial's log in a process of its own."""
    with tempfile.TemporaryFile() as log:
        write_log(trial, megabytes, log)
        log.seek(0)
        command = [sys.executable, "-c", _PRINT_FIRST_CAUSE]
        started = time.perf_counter()
        with subprocess.Popen(command, stdin=log, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
            assert process.stdout
            cause = process.stdout.read().strip()
            _, _, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    units_per_mb = 1e6 if sys.platform == "darwin" else 1e3  # macOS counts bytes, and Linux kilobytes
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Scan(cause=cause, seconds=seconds, cpu_seconds=cpu_seconds, peak_mb=usage.ru_maxrss / units_per_mb)


def main() -> int:
    """Print a line for each trial, and return 1 if any missed its cause or a limit."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--every-case", action="store_true", help="also bury each test log in the first kind of noise")
    options = parser.parse_args()
    most_seconds = MOST_SECONDS_PER_100_MB * max(1, options.megabytes / 100)

    exit_code = 0
    print(f"{options.megabytes} MB of{'':30} seconds  CPU s  peak MB  first cause")
    for trial in list_trials(options.every_case):
        scan = measure(trial, options.megabytes)
        line = f"{trial.title:40}{scan.seconds:7.2f}{scan.cpu_seconds:7.2f}{scan.peak_mb:9.0f}  {scan.cause}"
        if scan.cause != trial.cause or scan.seconds >= most_seconds or scan.peak_mb >= MOST_MEMORY_MB:
            line += "  MISSED"
            exit_code = 1
        print(line, flush=True)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
