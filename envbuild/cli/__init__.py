"""The command line. Commands parse, call and print, and import what they need only once they run."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from envbuild import __version__
from envbuild.cli.output import emit, width
from envbuild.cli.parsing import CommandEnded, StrictCommand
from envbuild.errors import INTERRUPTED, MACHINE, EnvbuildError, as_machine_error

# These parameters of glibc's mallopt are from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIB = 1024 * 1024
# With the usual few hundred objects between its searches for garbage, Python searches all through its imports.
_OBJECTS_BEFORE_FIRST_COLLECTION = 500_000  # A short command makes fewer.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

# Each command, and the module that holds it.
COMMANDS = {
    "init": "project",
    "matrix": "matrix",
    "run": "running",
    "check": "check",
    "lock": "project",
    "render": "project",
    "export": "project",
    "smoke": "smoke",
    "diagnose": "diagnose",
    "doctor": "diagnose",
    "publish": "release",
    "pull": "pull",
    "verify": "pull",
    "revoke": "release",
    "sbom": "sbom",
    "gate": "gate",
    "bisect": "bisect",
    "report": "report",
    "prune": "prune",
    "schema": "project",
    "catalog": "catalog",
}


def _app(first_word: str) -> typer.Typer:
    """Return the Typer application.

    If the first word names a command, it has only that one, since setting them all up takes longer than a `check`.
    """
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        callback=_options,
    )
    names = [first_word] if first_word in COMMANDS else list(COMMANDS)
    for name in names:
        module = importlib.import_module(f"envbuild.cli.{COMMANDS[name]}")
        if hasattr(module, "app"):  # it has commands of its own
            app.add_typer(module.app, name=name)
        else:
            app.command(cls=getattr(module, "Command", StrictCommand))(getattr(module, name))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"envbuild {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Find, build and test CUDA, cuDNN, Python and framework versions that work together."""


def main() -> NoReturn:
    """Run the process's command line, and end the process with its exit code."""
    for signal_number in (signal.SIGTERM, signal.SIGINT):  # unwind, so that no container is left behind
        signal.signal(signal_number, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _share_one_heap()
    _start_quickly()
    code = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:
        code = code or MACHINE
    os._exit(code)  # a download that hangs must not hold up the exit


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code. Errors are printed, unless ENVBUILD_DEBUG lets them through."""
    try:
        with as_machine_error():
            app = _app(arguments[0] if arguments else "")
            app(arguments, prog_name="envbuild")
    except SystemExit as ending:
        if ending.code == INTERRUPTED and not isinstance(ending, CommandEnded):
            print("Interrupted. What had finished is kept; run again to go on.", file=sys.stderr)
        return int(ending.code or 0)
    except Exception as error:
        if os.environ.get("ENVBUILD_DEBUG"):
            raise
        described = error if isinstance(error, EnvbuildError) else _as_bug(error)
        # Under `run`, stdout belongs to the user's command, and so does any --json.
        return _report(described, as_json="--json" in arguments and arguments[0] != "run")
    return 0


def _as_bug(error: Exception) -> EnvbuildError:
    """Return the error to show for an exception that envbuild didn't expect."""
    hint = "set ENVBUILD_DEBUG=1 for a traceback, and report it"
    report = EnvbuildError("envbuild has a bug", f"{type(error).__name__}: {error}", hint)
    report.exit_code = MACHINE  # it says nothing about any cell
    return report


def _report(error: EnvbuildError, as_json: bool) -> int:
    """Print an error on stderr, and as JSON on stdout too if that was asked for. Return its exit code."""
    print(error.render(width()) if sys.stderr.isatty() else error.render(), file=sys.stderr)
    if as_json:
        emit({"error": {"what": error.what, "why": error.why, "try": error.hint}})
    return error.exit_code


def _start_quickly() -> None:
    """Spare this process two costs of loading its libraries."""
    gc.set_threshold(_OBJECTS_BEFORE_FIRST_COLLECTION)
    gc.callbacks.append(lambda phase, details: gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS))
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]  # httpx does without its own command line.


def _share_one_heap() -> None:
    """Keep glibc from giving each thread a heap that it seldom takes back, which doubles the memory of a build."""
    if "CS_GNU_LIBC_VERSION" not in getattr(os, "confstr_names", ()):
        return
    import ctypes

    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 * _MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 16 * _MIB)
