"""What a folder's contents bring into an image, and into a check."""

import shutil
import subprocess
from pathlib import Path

import pytest

from envbuild.suite.plan import subject_of, user_files
from tests.support.command import write_matrix
from tests.support.locking import CELL, matrix, selection_of

pytestmark = pytest.mark.usefixtures("packages")


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


@pytest.fixture
def export(envbuild, monkeypatch):
    """Returns the user's files in the context that an image is built from, and what was printed."""
    monkeypatch.setattr("envbuild.images.bootstrap.can_bootstrap", lambda *_: False)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)

    def function(*named):
        matrix(image=f'files = {list(named or ["."])}\ndockerfile = "COPY . /app"')
        context = Path(".envbuild/export", CELL)
        shutil.rmtree(context, ignore_errors=True)
        said = envbuild("export")
        names = {path.relative_to(context).as_posix() for path in context.rglob("*") if path.is_file()}
        return names - {"Dockerfile", "matrix.toml", ".dockerignore", ".gitignore"}, said.text

    return function


def test_secrets_stay_out_of_a_folder_unless_they_are_named(export):
    secrets = [".env", ".netrc", "conf/.env.local", "conf/Server.PEM", ".ssh/config", "a/.docker/config.json"]
    touch("train.py", ".env.example", *secrets)
    Path(".dockerignore").write_text("!.env")
    names, said = export()
    assert names == {"train.py", ".env.example"}
    assert all(name in said for name in (".netrc", "conf/.env.local", ".ssh/"))
    assert export(".", ".env")[0] == {"train.py", ".env.example", ".env"}


def test_dockerignore_is_read_as_docker_reads_it(export):
    kept = {"train.py", "sub/notes.txt", "data/keep.csv", "build.py", "Upper.TXT", "tracked.bin"}
    touch(*kept, "notes.txt", "data/big.csv", "sub/deep/a.log", "sub/b.tmp", "build/out", "cache/x/y")
    lines = ["# ours", "*.txt", " data/ ", "!data/keep.csv", "**/*.log", "**.tmp", "./build", "/cache"]
    Path(".dockerignore").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    Path(".gitignore").write_text("*.bin")
    names, said = export()
    assert names == kept and "listed in .dockerignore" in said and "cache/" in said


def test_gitignore_is_read_as_git_reads_it_where_there_is_no_dockerignore(export):
    touch("a.py", "a.log", "keep.log", "sub/b.log", "sub/c.log", "sub/local", "local", "out/keep.log", "sub/out/x")
    touch("docs/a.md", "docs/b.log", "docs/site/index.md", "mine.txt")
    subprocess.run(["git", "init", "--quiet"], check=True)
    Path(".git/info/exclude").write_text("mine.txt")
    Path(".gitignore").write_text("*.log\n!keep.log\nout/\n!docs/\ndocs/site\n")
    Path("sub/.gitignore").write_text("/local\n!c.log\n")
    names, _ = export()
    of_git = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], text=True).split()
    assert names == {name for name in of_git if not name.startswith((".", "envbuild.lock", "matrix.toml"))}
    assert "sub/c.log" in names and "docs/b.log" not in names


def test_a_named_folder_goes_in_although_it_is_ignored(export):
    touch("data/a.csv", "data/b.log", "data/.env")
    Path(".gitignore").write_text("data/\n*.log")
    assert export("data")[0] == {"data/a.csv"}


def test_a_link_is_no_way_round(export, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "notes"
    touch(outside.as_posix(), ".env", "private/plan", "src/a.py")
    Path(".dockerignore").write_text("private")
    for name, target in {"out": outside, "vars": ".env", "plan": "private/plan", "lib": "src", "up": "."}.items():
        Path(name).symlink_to(target)
    names, said = export()
    assert names == {"src/a.py", "lib/a.py"} and "leads out of the project" in said


def test_a_check_gets_linked_folders_lock_files_and_ignored_files_but_no_secrets(envbuild, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    touch(f"{outside}/test_far.py", "tests/.x.lock", "tests/uv.lock", "tests/test_a.py", "tests/.env")
    Path("tests/linked").symlink_to(outside)
    Path(".dockerignore").write_text("tests\n**/test_*")
    write_matrix('matrix.framework = "torch"\nsmoke.check = {name = "own", command = "pytest", files = "tests"}')
    selection = selection_of()
    settings = selection.project.suite
    found = set(user_files(subject_of(selection.cells[0], settings), settings))
    assert found == {"tests/linked/test_far.py", "tests/.x.lock", "tests/uv.lock", "tests/test_a.py"}


@pytest.mark.parametrize("name", ["Dockerfile", "rootfs.tar", "certificates.pem"])
def test_a_file_with_a_name_that_the_export_needs_is_refused(envbuild, name):
    touch(name)
    matrix(image=f'files = ["{name}"]\ndockerfile = "COPY . /app"')
    assert f"has a file named {name}" in envbuild("export", code=2).err
