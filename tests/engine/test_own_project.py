"""A user's own files, checks, steps and variables, in copies of examples/minimal on a real engine."""

import json
import shutil
from pathlib import Path

import pytest

from envbuild.api import learn
from tests.support.engine import run
from tests.support.paths import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.network]
MINIMAL = ROOT / "examples/minimal"
CELL = "plain2.2.6-py3.12"
RESULTS = Path(".envbuild/results.json")


def write_project(more="", folder=".", top="", framework="plain", python="3.12"):
    """`more` goes under [image]."""
    shutil.copytree(MINIMAL, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".envbuild", "*.lock"))
    text = (MINIMAL / "matrix.toml").read_text().replace('"plain"', f'"{framework}"').replace("3.12", python)
    Path(folder, "matrix.toml").write_text(f"{top}\n{text}{more}")


@pytest.fixture
def build(envbuild):
    return lambda *options, code=0: envbuild("matrix", "--build", "--json", "--device", "cpu", *options, code=code)


@pytest.fixture
def gate(envbuild):
    def function(*options, code=0):
        said = envbuild("gate", *options, "--level", "verified", "--device", "cpu", "--json", code=code)
        return [finding for tried in said.json["candidates"] for finding in tried["findings"]]

    return function


@pytest.fixture
def shell(engine):
    return lambda image, script: run(image, script, engine.client)


def test_an_image_has_the_users_files_and_variables_but_no_secret(build, shell):
    write_project("""
        files = ["."]
        dockerfile = "COPY . /app"
        env = {PATH = "$TOOLS/bin:$PATH", TOOLS = "/opt/tools", PYTHONPATH = "/app:${PYTHONPATH}", PRICE = "$5 $PATH"}
        [[smoke.check]]
        name = "imports"
        script = "imports.py"
    """)
    for name in ("mine.py", ".env", ".netrc", "notes.txt"):
        Path(name).touch()
    Path("imports.py").write_text("import mine")
    Path(".dockerignore").write_text("*.txt")
    said = build()
    assert said.run["status"] == "verified" and ".env, .netrc" in said.err and "notes.txt" in said.err
    image = said.cells[CELL]["image"]
    listed = set(shell(image, "ls -A /app").split())
    assert "mine.py" in listed and not listed & {".env", ".netrc", "notes.txt"}
    path, *others = shell(image, 'python -c "import mine"; printenv PATH PYTHONPATH PRICE').splitlines()
    assert path.startswith("/opt/tools/bin:/opt/env/bin:") and others == ["/app", "$5 $PATH"]


def test_an_image_whose_python_is_not_on_its_path_fails(build):
    write_project('env.PATH = "/opt/tools/bin"')
    assert "`python` is not on the image's PATH" in build(code=1).failures["versions"]


def test_an_image_whose_pythonpath_shadows_its_framework_fails(build):
    write_project("""
        env.PYTHONPATH = "/opt/mine"
        step.run = "mkdir /opt/mine; echo 'raise ImportError(\\"shadowed\\")' >/opt/mine/numpy.py"
    """)
    assert "versions" in build(code=1).failures


@pytest.mark.parametrize(
    ("more", "failed"),
    [
        ("[[smoke.check]]\nname = 'own'\ncommand = \"python -c 'import absent' | cat\"", "own"),
        ("step.run = 'false | cat'", "build"),
        ("dockerfile = 'RUN false | cat'", "build"),
    ],
    ids=["check", "step", "dockerfile"],
)
def test_a_failure_before_a_pipe_fails_the_cell(build, more, failed):
    write_project(more)
    assert list(build(code=1).failures) == [failed]


def test_a_typo_and_a_new_suite_lose_nothing(build, adapter):
    write_project()
    first = build().run
    kept = {path: path.read_bytes() for path in (Path("envbuild.lock"), RESULTS)}
    for mistake in ({"python": "3.9"}, {"more": 'packages = ["no-such-package-of-envbuilds-tests"]'}):
        write_project(**mistake)
        build(code=1)
        assert kept == {path: path.read_bytes() for path in kept}
    for edit in ({"framework": "plain 1.26"}, {"more": 'env.A = "b"'}):
        write_project(**edit)
        build()
        write_project()
        assert build().run == first and Path("envbuild.lock").read_bytes() == kept[Path("envbuild.lock")]
    adapter.write_text(adapter.read_text() + "\n")
    said = build()
    assert said.run["finished"] != first["finished"] and said.run["log"] != first["log"]
    assert said.cells[CELL]["outdated_runs"][-1]["finished"] == first["finished"]


def test_the_gate_holds_a_candidate_to_the_matrixs_checks_and_keeps_its_baseline(build, gate):
    check = "[[smoke.check]]\nname = 'old'\nframework = 'plain 1.26'\ncommand = 'python -c \"import numpy; numpy.NaN\"'"
    write_project(check, framework="plain 1.26")
    build()
    (finding,) = gate("--framework", "plain==2.2.6", code=1)
    assert finding["verdict"] == "regression" and finding["detail"].startswith("old:")

    write_project(framework="plain 1.26")
    build()
    gate("--framework", "plain==2.2.6")
    write_project(framework="plain 2.2")
    for _ in range(2):
        (finding,) = gate("--framework", "plain==1.26.4", "--baseline", ".envbuild/gate/gate.json")
        assert (finding["verdict"], finding["baseline"]) == ("pass", CELL)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ('packages = ["numpy<2"]', "numpy"),
        ('[[override]]\nframework = "plain 1.26"\npackages = ["six"]', "built without six"),
        ('[[override]]\nframework = "plain 1.26"\nstep = {run = "true"}', "built without the build step `true`"),
    ],
    ids=["unresolved", "lost", "lost-step"],
)
def test_the_gate_is_red_for_a_new_release_that_goes_without_a_package(build, gate, monkeypatch, more, words):
    monkeypatch.setattr(learn.Learner, "learn", lambda learner: learner.known)
    write_project(more, framework="plain 1.26")
    build()
    (finding,) = gate("--new", code=1)
    assert finding["verdict"] == "regression" and words in finding["detail"]


def test_two_projects_with_one_cell_keep_their_own_images(envbuild, build, shell):
    names = {"a": 'name = "alpha"', "b": "", "c": ""}
    for folder, top in names.items():
        write_project(f'env.WHO = "{folder}"', folder, top)
        build("-f", folder, "--no-smoke")
    envbuild("prune")
    kept = envbuild("prune", "-f", "c", "--only", CELL, "--json").json["kept"]
    assert {f"{Path(folder, 'matrix.toml').resolve()} uses it" for folder in "ab"} <= set(kept.values())
    assert shell(f"alpha:{CELL}", "echo $WHO") == "a\n"
    images = {}
    for folder in "bc":
        (file,) = envbuild("export", "-f", folder, "--format", "devcontainer", "--json").json["files"]
        images[folder] = json.loads(Path(file).read_text())["image"]
    assert shell(images["b"], "echo $WHO") == "b\n"
    assert build("-f", "c", "--dry-run").json["dry_run"]["cells"][0]["build"]
