"""A user's shell command fails if any part of it does."""

import subprocess

import pytest

from envbuild.config.tables import CommandTable


def run(script):
    return subprocess.run(CommandTable(name="own", command=script).arguments, capture_output=True, text=True)


@pytest.mark.parametrize(
    "script",
    [
        "false\necho done",
        "false; echo done",
        "false | cat",
        "false && echo no\necho done",
        "true && false && echo no\n\n# a comment\necho done",
        "! true\necho done",
        "x=$(false; echo a)\necho done",
        "for x in 1 2; do\n  test $x = 2\ndone\necho done",
        "cat <<END | false\ntext\nEND\necho done",
        "if true; then\necho done",
        "set +e\nfalse\nif [ $? != 0 ]; then exit 3; fi\necho done",
        "set +e\nfalse\n\n# the status outlasts a comment",
    ],
)
def test_a_failure_anywhere_fails(script):
    done = run(script)
    assert done.returncode and "done" not in done.stdout


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("false || true\necho a", "a\n"),
        ("if false\nthen echo a\nelse echo b\nfi", "b\n"),
        ("echo a \\\n  b &&\n  echo c |\n  cat", "a b\nc\n"),
        ("cat <<'END'\n$x 'q' {0} \\\nfalse\nEND\necho b", "$x 'q' {0} \\\nfalse\nb\n"),
        ("f() {\n  echo a\n}\nf", "a\n"),
        ("printf %s 'a\nb'", "a\nb"),
        ("case x in\n  x) echo a ;;\nesac\ntrue &\nwait", "a\n"),
        ("echo -n a; echo $#", "a0\n"),
    ],
)
def test_a_sound_script_does_what_it_says(script, printed):
    done = run(script)
    assert (done.returncode, done.stdout, done.stderr) == (0, printed, "")
