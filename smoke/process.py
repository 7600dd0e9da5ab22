"""Child processes: starting them, ending them, and saying how they died."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import Any, Mapping, Sequence

POLL_SECONDS = 0.02
_STDERR = 2


def python(program: str | None = None) -> list[str]:
    """Return the command that starts Python.

    A named program is started as its users would start it. Otherwise it is this Python, as isolated as it is now.
    """
    if program:
        return [program]
    flags = {"-I": sys.flags.isolated, "-E": sys.flags.ignore_environment, "-s": sys.flags.no_user_site}
    return [sys.executable, *(flag for flag, is_set in flags.items() if is_set)]


def _signal_name(number: int) -> str:
    return {int(known): known.name for known in signal.Signals}.get(number, f"signal {number}")


def how_it_ended(code: int) -> str:
    """Describe a return code, in words that follow "The command". A negative code stands for a signal."""
    return f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"


class Child:
    """A process whose output goes to the log.

    A leader has a process group of its own, and all of it is killed on leaving the `with` block. The processes
    that a check starts are not leaders, so that they die with the check.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        leader: bool,
        cwd: str | None = None,
        pass_fds: Sequence[int] = (),
        log: int = _STDERR,
    ) -> None:
        self._leader = leader
        self._process = subprocess.Popen(
            command,
            env=environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=pass_fds,
            start_new_session=leader,
        )
        self.code: int | None = None  # None while it runs, and negative if a signal ended it
        self.peak_memory_mb = 0
        # When memory runs out, the kernel should kill the check rather than the process that reports on it.
        with contextlib.suppress(OSError), open(f"/proc/{self._process.pid}/oom_score_adj", "w") as file:
            file.write("1000")

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def _reap(self, options: int) -> None:
        """Note the return code and the peak memory if the process has ended. The options are those of wait4."""
        if self.code is None:
            pid, status, usage = os.wait4(self._process.pid, options)
            if pid:
                self.code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                self._process.returncode = self.code
                self.peak_memory_mb = usage.ru_maxrss // 1024

    def ended(self) -> bool:
        """Tell whether the process has ended, without waiting."""
        self._reap(os.WNOHANG)
        return self.code is not None

    def wait(self, seconds: float) -> bool:
        """Wait at most this long; return whether the process has ended."""
        deadline = time.monotonic() + seconds
        while not self.ended() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return self.ended()

    def send(self, number: int) -> None:
        """Send a signal to the process, unless it has ended."""
        if not self.ended():
            os.kill(self._process.pid, number)

    def kill(self) -> None:
        """Kill the process, with its whole group if it is a leader, and wait a while for it to end."""
        if self._leader:
            self._leader = False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self.send(signal.SIGKILL)
        self.wait(10)  # a process stuck in the driver may never end

    def ending(self) -> tuple[str, dict[str, Any]]:
        """Describe how the process ended, in words and as data."""
        assert self.code is not None
        data: dict[str, Any] = {"peak_memory_mb": self.peak_memory_mb}
        if self.code >= 0:
            return how_it_ended(self.code), data
        data["signal"] = _signal_name(-self.code)
        return f"{how_it_ended(self.code)} (peak memory {self.peak_memory_mb} MB)", data

    def time_out(self, seconds: float) -> tuple[str, dict[str, Any]]:
        """Kill the process for taking too long, and describe that."""
        self.kill()
        words = f"timed out after {seconds:g} s (peak memory {self.peak_memory_mb} MB)"
        return words, {"timeout": True, "peak_memory_mb": self.peak_memory_mb}
