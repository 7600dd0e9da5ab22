"""What docs/api.md promises to a program that imports envbuild."""

import dataclasses
import doctest
import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import typer

from envbuild import api, cli
from tests.support.locking import CELL, matrix
from tests.support.paths import FORMAT_1, ROOT

PAGE = ROOT / "docs/api.md"
pytestmark = pytest.mark.usefixtures("envbuild")


def commands():
    """Return each command by the name of its function in the API."""
    found = dict(typer.main.get_command(cli._app("")).commands)
    return found | {f"catalog_{name}": command for name, command in found.pop("catalog").commands.items()}


def test_the_manuals_examples_give_what_they_show():
    shutil.copy(ROOT / "matrix.toml", ".")
    outcome = doctest.testfile(str(PAGE), module_relative=False)
    assert outcome.attempted > 5 and not outcome.failed


def test_the_manual_has_every_function_with_its_result_and_real_attributes():
    rows = re.findall(r"(?m)^\| (`[a-z].*) \| `(\w+)` \|(.*)\|$", PAGE.read_text())
    listed = set()
    for functions, result, attributes in rows:
        for name in re.findall(r"\w+", functions):
            listed.add(name)
            assert inspect.signature(getattr(api, name)).return_annotation.startswith(result)
        if result != "dict":
            kind = getattr(api, result)
            known = {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
            assert {"exit_code", "json", *re.findall(r"\w+", attributes)} <= known
    assert listed == {name for name in api.__all__ if name.islower()}


@pytest.mark.parametrize("name", [name for name in commands() if name != "catalog"])
def test_each_flag_of_a_command_is_a_keyword_of_its_function(name):
    flags = {flag for option in commands()[name].params for flag in option.opts if flag.startswith("--")}
    keywords = {
        "--" + keyword.rstrip("_").replace("_", "-") for keyword in inspect.signature(getattr(api, name)).parameters
    }
    assert flags - {"--json"} <= keywords


def test_a_result_is_what_the_command_prints(envbuild):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    calls = [
        (api.check(framework="torch==2.8.0", gpu="K80"), "check --framework torch==2.8.0 --gpu K80"),
        (api.matrix(), "matrix"),
        (api.lock(locked=True), "lock --locked"),
        (api.report("results.json"), "report results.json"),
        (api.catalog_rules(), "catalog rules"),
    ]
    for result, line in calls:
        assert envbuild(*line.split(), "--json", code=result.exit_code).json == {"format": 1, **result.json()}


@pytest.mark.parametrize(
    "call",
    [
        lambda: api.check(framework="torch", python=3.10),
        lambda: api.pull("127.0.0.1:1/images", python=3.10),
        lambda: api.matrix(only=3),
        lambda: api.check(framework="torch", cuda="banana"),
        lambda: api.matrix(file="absent.toml"),
        lambda: api.matrix(build=True, device="tpu"),
        lambda: api.matrix(build=True, jobs=0),
        lambda: api.matrix(build=True, runner="slurm"),
        lambda: api.export(format="zip"),
        lambda: api.verify("127.0.0.1:1/images:tag", level="any"),
    ],
)
def test_bad_input_is_an_input_error(call):
    matrix()
    with pytest.raises(api.InputError):
        call()


def test_an_absent_engine_is_a_machine_error(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent")
    matrix()
    with pytest.raises(api.MachineError):
        api.matrix(build=True)


def test_a_session_keeps_to_its_cache_and_leaves_the_process_as_it_was(packages):
    def process():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return dict(os.environ), os.getcwd(), handlers

    matrix()
    before = process()
    threads = set(threading.enumerate())
    lines = []
    with api.Session(cache="mine", progress=lines.append) as session:
        assert api.lock(session=session).changed
    assert f"lock {CELL} ..." in lines
    assert any(Path("mine").rglob("*")) and not Path(os.environ["ENVBUILD_CACHE"]).exists()
    assert process() == before
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)


def test_nothing_is_printed(packages, capsys):
    matrix()
    api.lock(), api.export(format="pylock"), api.matrix(), api.check(gpu="K80"), api.init(file="new.toml")
    assert capsys.readouterr() == ("", "")


def test_check_loads_none_of_the_slow_libraries():
    program = "import sys; from envbuild import api; api.check(framework='torch', gpu='A100'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "envbuild.solver.search" in loaded
    assert not {"docker", "httpx", "pydantic", "kubernetes", "typer"} & set(loaded)
