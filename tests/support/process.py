"""envbuild as a process of its own, with the mock suite and index, to be interrupted at a chosen step."""

import os
import signal
import subprocess
import sys
import tempfile

from tests.support.command import Said

LAUNCHER = """
import pathlib, sys
from envbuild import cli
from envbuild.util import files
from envbuild.net.uv import Uv
_, suite, index, *sys.argv[1:] = sys.argv
shipped = files.shipped
files.shipped = lambda name: pathlib.Path(suite) if name == "smoke" else shipped(name)
Uv.address = lambda uv, own: f"{index}/{own.name}"
cli.main()
"""


class Process:
    def __init__(self, suite, index, arguments, under=(), **options):
        self._out, self._err = tempfile.TemporaryFile("w+"), ""  # noqa: SIM115
        command = [*under, sys.executable, "-c", LAUNCHER, suite, index, *map(str, arguments)]
        self.popen = subprocess.Popen(
            command, stdout=self._out, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send(signal.SIGKILL)
        self.popen.wait()
        self.popen.stderr.close()
        self._out.close()

    def until(self, words):
        """Returns once it has printed a line with these words."""
        for line in self.popen.stderr:
            self._err += line
            if words in line:
                return self
        raise AssertionError(f"it ended without {words!r}:\n{self._err}")

    def send(self, number):
        """To its whole group, as a terminal does."""
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, number)
        return self

    def end(self, *codes):
        self._err += self.popen.stderr.read()
        self.popen.wait()
        self._out.seek(0)
        said = Said(self.popen.returncode, self._out.read(), self._err)
        assert said.code in codes and "has a bug" not in said.err and "Traceback" not in said.err, said
        return said
