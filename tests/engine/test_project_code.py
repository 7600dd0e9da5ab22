"""`[image] project` and the cache of build steps, in copies of examples/minimal on a real engine."""

import json
import shutil
from pathlib import Path

import pytest

from envbuild.engine import Engine
from envbuild.images.keys import find_runnable_blueprint
from envbuild.util.cache import cache_dir
from envbuild.util.text import short_digest
from tests.support.engine import run
from tests.support.locking import selection_of
from tests.support.paths import ROOT
from tests.support.sources import write_files

pytestmark = [pytest.mark.engine, pytest.mark.network]
CELL = "plain2.2.6-py3.12"
PYPROJECT = """
[build-system]
requires = ["{0}"]
build-backend = "{1}"
[project]
name = "my-lab"
dynamic = ["version"]
readme = "README.md"
scripts.lab = "lab.cli:main"
"""
SETUPTOOLS = PYPROJECT.format("setuptools", "setuptools.build_meta")
SETUPTOOLS += '[tool.setuptools.dynamic]\nversion.attr = "lab.__version__"\n'
LAB = {"lab/__init__.py": '__version__ = "1.0"\n', "lab/cli.py": "def main():\n    print('first')\n"}
EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast"};
PyMODINIT_FUNC PyInit__fast(void) {
    PyObject *made = PyModule_Create(&module);
    PyModule_AddIntConstant(made, "ANSWER", %d);
    return made;
}
int answer(void) { return %d; }
"""
LOADER = """
import ctypes, pathlib
HERE = pathlib.Path(__file__).resolve().parent
LIBRARY = ctypes.CDLL(str(next(HERE.glob("_fast*.so"))))
TABLE = (HERE / "table.txt").read_text()
"""


def write_project(more, files=None):
    shutil.copytree(
        ROOT / "examples/minimal", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".env*", "*.lock")
    )
    Path("matrix.toml").write_text(Path("matrix.toml").read_text() + more)
    write_files(".", files or {})


@pytest.fixture
def build(envbuild):
    return lambda *options, code=0: envbuild("matrix", "--build", "--json", "--device", "cpu", *options, code=code)


@pytest.fixture
def shell(engine):
    """Runs a script in a build's image. If the folder is `mounted`, it hides the image's own /workspace."""

    def run_in_image(said, script, mounted=False):
        volumes = [f"{Path.cwd()}:/workspace:ro"] if mounted else []
        return run(said.cells[CELL]["image"], script, engine.client, volumes=volumes)

    Path.cwd().chmod(0o755)
    return run_in_image


@pytest.fixture
def containers(engine, monkeypatch):
    """Has the command of each container that envbuild creates."""
    commands = []
    create = Engine.container
    monkeypatch.setattr(
        Engine, "container", lambda self, launch: commands.append(launch.command) or create(self, launch)
    )
    return commands


def runnable():
    selection = selection_of()
    blueprint = find_runnable_blueprint(selection.allowed[0], selection.lock)
    return blueprint and short_digest(blueprint.config_digest)


def digest_of(said):
    return said.cells[CELL]["image"].rpartition("-")[2]


def package(said, name):
    return next(it for it in said.run["packages"] if it["name"] == name)


def test_a_package_is_installed_to_point_at_its_code_and_an_edit_changes_one_layer(build, shell, engine, containers):
    files = {f"src/{name}": text for name, text in LAB.items()}
    stated = SETUPTOOLS.partition("[tool")[0].replace('dynamic = ["version"]', 'version = "1.0"')
    write_project('project = "."', {"pyproject.toml": stated, "README.md": "", ".env": "TOKEN=1", **files})
    first = build()
    assert first.run["status"] == "verified" and package(first, "my-lab")["imported"] == ["lab", "lab.cli"]
    script = "echo >>README.md; mkdir src/lab/new; ls -A; cd /; lab; pip list --editable | tail -1"
    listed = shell(first, script).split()
    assert listed[-4:] == ["first", "my-lab", "1.0", "/workspace"]
    assert not {".env", "matrix.toml", "envbuild.lock", ".envbuild"} & set(listed)

    write_files(".", {"src/lab/cli.py": "def main():\n    print('second')\n", "README.md": "more", "train.py": ""})
    assert runnable() == digest_of(first) and shell(first, "lab", mounted=True) == "second\n"
    lock = Path("envbuild.lock").read_bytes()
    containers.clear()
    second = build("--no-smoke")
    assert containers == [] and Path("envbuild.lock").read_bytes() == lock
    assert second.statuses[CELL] == "planned" and shell(second, "lab") == "second\n"
    before, after = (
        engine.client.images.get(it.cells[CELL]["image"]).attrs["RootFS"]["Layers"] for it in (first, second)
    )
    assert before[:-1] == after[:-1] and before[-1] != after[-1] and runnable() == digest_of(second)

    Path("pyproject.toml").write_text(stated.replace("scripts.lab", "scripts.other"))
    assert "other packages" in build("--locked", code=1).err


@pytest.mark.heavy
def test_scripts_need_no_packaging_and_a_broken_package_of_theirs_fails(build, shell):
    write_project('project = "."', {"train.py": "raise SystemExit(1)", "models/__init__.py": "NAME = 'net'"})
    said = build()
    assert (package(said, "own-code")["status"], package(said, "own-code")["imported"]) == ("partly", ["models"])
    assert shell(said, "cd /; python -c 'import models; print(models.NAME)'") == "net\n"
    Path("models/__init__.py").write_text("import absent")
    assert "own-code fails on `import models`" in build(code=1).failures["packages"]


def ran(said):
    return [number for number in (1, 2, 3) if f"run step {number} " in said.err]


def test_a_step_runs_again_only_if_it_or_what_it_read_has_changed(build, shell):
    steps = """
        files = ["in"]
        [[image.step]]
        run = "cp in/a made; echo t >/tmp/t; rm in/gone; touch /opt/one"
        [[image.step]]
        run = "test ! -e in/gone; cat made in/b /tmp/t >/opt/two"
    """
    write_project(steps, {"in/a": "a", "in/b": "b", "in/gone": "g", "in/unread": "u"})
    first = build("--no-smoke")
    assert ran(first) == [1, 2] and shell(first, "cat /opt/two; ls /tmp") == "abt\n"
    Path("in/unread").write_text("v")
    said = build("--no-smoke")
    assert ran(said) == [] and digest_of(said) == digest_of(first)
    Path("in/b").write_text("B")
    said = build("--no-smoke")
    assert ran(said) == [2] and shell(said, "cat /opt/two") == "aBt\n"


@pytest.mark.heavy
def test_no_stale_step_is_reused(build, shell):
    def steps(last):
        runs = [
            "mv in/a moved; ln in/b linked; python in/c.py >said",
            "test -e in/flag && echo flag >>said || true",
            last,
        ]
        return 'files = ["in"]\n' + "".join(f"[[image.step]]\nrun = {json.dumps(run)}\n" for run in runs)

    write_project(steps("cat moved linked said >/opt/out"), {"in/a": "a", "in/b": "b", "in/c.py": "print('c')"})
    build("--no-smoke")
    edits = {"in/a": ("A", "Abc\n"), "in/b": ("B", "ABc\n"), "in/c.py": ("print('C')", "ABC\n")}
    for name, (text, output) in {**edits, "in/flag": ("", "ABC\nflag\n")}.items():
        Path(name).write_text(text)
        assert shell(build("--no-smoke"), "cat /opt/out") == output
    write_project(steps("cat said >/opt/out"))
    assert ran(build("--no-smoke")) == [3]

    for record in (cache_dir() / "steps").iterdir():  # What the steps carried is lost, as to `prune`.
        for outcome in json.loads(record.read_text())[0]:
            if isinstance(outcome, dict) and outcome["carried"]:
                (cache_dir() / "layers" / f"{outcome['carried'][0]}.tar.gz").unlink(missing_ok=True)
    write_project(steps("cat moved >/opt/out"))
    said = build("--no-smoke")
    assert ran(said) == [1, 2, 3] and shell(said, "cat /opt/out") == "A"


@pytest.mark.heavy
def test_an_extension_works_under_a_mount_and_is_rebuilt_only_for_its_sources(build, shell):
    setup = "from setuptools import setup, Extension\n"
    setup += 'setup(name="my-lab", version="1", packages=["lab"], package_dir={"lab": "code"}, scripts=["bin/hello"],\n'
    setup += '      ext_modules=[Extension("lab._fast", ["csrc/fast.c"])])'
    files = {
        "setup.py": setup,
        "requirements.txt": "-e .",
        "csrc/fast.c": EXTENSION % (1, 1),
        "code/__init__.py": "from ._fast import ANSWER",
        "code/loader.py": LOADER,
        "code/table.txt": "table",
        "bin/hello": "#!/usr/bin/env python\nprint('hello')",
    }
    write_project('requirements = ["requirements.txt"]', files)
    first = build()
    script = "cd /; hello; python -c 'import lab, lab.loader as it; print(lab.ANSWER, it.LIBRARY.answer(), it.TABLE)'"
    assert first.run["status"] == "verified" and shell(first, script) == "hello\n1 1 table\n"

    edits = {
        "code/__init__.py": "from . import _fast\nANSWER = -_fast.ANSWER",
        "bin/hello": "#!/bin/python\nprint('hi')",
    }
    write_files(".", {**edits, "code/_fast.cpython-312-x86_64-linux-gnu.so": "the host's own build"})
    Path("matrix.toml").write_text(Path("matrix.toml").read_text() + "\n# a comment")
    assert runnable() == digest_of(first) and shell(first, script, mounted=True) == "hi\n-1 1 table\n"
    assert "from source" not in build("--no-smoke").err

    Path("csrc/fast.c").write_text(EXTENSION % (2, 2))
    assert runnable() is None
    assert shell(build("--no-smoke"), script, mounted=True) == "hi\n-2 2 table\n"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "pyproject",
    [
        SETUPTOOLS,
        PYPROJECT.format("hatchling", "hatchling.build")
        + '[tool.hatch]\nversion.path = "lab/__init__.py"\nbuild.targets.wheel.packages = ["lab"]',
        PYPROJECT.format("flit_core", "flit_core.buildapi") + 'description = "A lab"\n[tool.flit.module]\nname = "lab"',
    ],
    ids=["setuptools", "hatchling", "flit"],
)
def test_an_edited_project_has_the_bits_of_a_fresh_build_and_its_new_version(build, shell, engine, pyproject):
    write_project('project = "."', {"pyproject.toml": pyproject, "README.md": "first", **LAB})
    build("--no-smoke")
    write_files(".", {"README.md": "second", "lab/more.py": "", "lab/cli.py": "def main():\n    print('second')\n"})
    edited = build("--no-smoke")
    engine.client.images.remove(engine.client.images.get(edited.cells[CELL]["image"]).id, force=True)
    shutil.rmtree(cache_dir() / "built-wheels")
    fresh = build("--no-smoke")
    assert "from source" not in edited.err and "from source" in fresh.err and digest_of(fresh) == digest_of(edited)

    Path("lab/__init__.py").write_text('__version__ = "2.0"\n')
    code = "from importlib.metadata import version; print(version('my-lab'))"
    assert shell(build("--no-smoke"), f'cd /; lab; python -c "{code}"') == "second\n2.0\n"


@pytest.mark.heavy
def test_the_gate_and_a_published_image_have_the_projects_code(envbuild, build, repo):
    write_project('project = "."', {"old/__init__.py": "from numpy import NaN"})
    Path("matrix.toml").write_text(Path("matrix.toml").read_text().replace('"plain"', '"plain 1.26"'))
    build("--publish", repo, "--level", "verified")
    pulled = envbuild("pull", repo, "--dry-run", "--level", "verified", "--json").json["cell"]
    assert [source["name"] for source in pulled["lock"]["sources"]] == ["own-code"]
    assert '"$PWD:/data"' in envbuild("pull", repo, "--level", "verified").text
    said = envbuild("gate", "--framework", "plain==2.2.6", "--level", "verified", "--device", "cpu", "--json", code=1)
    assert "own-code fails on `import old`" in said.json["candidates"][0]["findings"][0]["detail"]
