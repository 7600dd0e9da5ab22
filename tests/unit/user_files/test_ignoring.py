"""Ignore files, held against git itself and against what Docker documents."""

import random
import subprocess
from pathlib import Path

import pytest

from envbuild.user_files.collect import for_image

FILES = ["a.py", "b.csv", "src/a.py", "src/b.csv", "src/data/a.py", "data/b.csv", "data/src/b.csv", "data/src/data"]
GLOBS = [
    "*",
    "**",
    "*.py",
    "src",
    "src/",
    "/src",
    "src/*",
    "src/**",
    "**/data",
    "data/**/",
    "*/",
    "data/*/b.csv",
    "b\\",
]


def collected(top, files, ignore_files, named="."):
    for name, text in {**dict.fromkeys(files, ""), **ignore_files}.items():
        Path(top, name).parent.mkdir(parents=True, exist_ok=True)
        Path(top, name).write_text(text)
    return set(for_image(top, named).files) - set(ignore_files)


def test_random_gitignore_files_leave_out_what_git_does(tmp_path):
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    listing = ["git", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
    dice = random.Random(0)
    answers = set()
    for _ in range(300):
        ignore_files = {
            name: "\n".join(dice.choice(["", "!"]) + dice.choice(GLOBS) for _ in range(dice.randint(0, 4)))
            for name in (".gitignore", "data/.gitignore")
        }
        ours = collected(tmp_path, FILES, ignore_files)
        gits = subprocess.run(listing, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
        assert ours == set(gits) - set(ignore_files), ignore_files
        answers.add(frozenset(ours))
    assert len(answers) > 15


@pytest.mark.parametrize(
    "ignore_files",
    [
        {".gitignore": "conf/**\n!conf/example.yml"},
        {".gitignore": "*\n!example.yml"},
        {".dockerignore": "conf/**\n!conf/example.yml"},
        {".dockerignore": "conf\n!conf/example.yml"},
        {".dockerignore": "*\n!*/ex*"},
        {".dockerignore": "**\n!**/ex*"},
        {".dockerignore": "conf/prod.yml", "conf/.dockerignore": "*\n!*.yml"},
        {".gitignore": "prod.yml", "conf/.dockerignore": "!prod.yml"},
    ],
    ids=str,
)
def test_naming_a_folder_takes_nothing_that_the_ignore_files_pick_out_of_it(tmp_path, ignore_files):
    assert collected(tmp_path, ["conf/example.yml", "conf/prod.yml"], ignore_files, "conf") == {"conf/example.yml"}


@pytest.mark.parametrize("ignore_files", [{".gitignore": "conf/"}, {".dockerignore": "*\n!src/*.py"}], ids=str)
def test_a_folder_that_is_ignored_as_a_whole_goes_in_when_it_is_named(tmp_path, ignore_files):
    assert collected(tmp_path, ["conf/a/b.yml"], ignore_files, "conf") == {"conf/a/b.yml"}


def test_copies_and_variants_of_secrets_stay_out(tmp_path):
    secrets = [".env-prod", ".env_local", ".env~", ".netrc.bak", "id_rsa_work", ".hf_token", ".my.cnf", "tls.key.old"]
    harmless = {".env-example", "id_rsa.pub", "environment.yml", "notes.bak"}
    assert collected(tmp_path, [*secrets, *harmless], {}) == harmless
