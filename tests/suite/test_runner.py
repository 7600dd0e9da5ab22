"""Whatever becomes of a check's process, it gets one honest result and the rest still run."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from smoke import cgroup
from smoke.checks import CHECKS, default_checks
from tests.suite.harness import ends_soon

SMALL = {"images": 1000}


def during_conv(statement):
    return f"""
        def fault(computed, self, op, *rest):
            if op.kind == "conv":
                {statement}
            return computed
        after("run", fault)
    """


def test_a_sound_framework_passes_everything_on_the_cpu(suite):
    run = suite.run(*default_checks("cpu"), "clean-env", targets=["8.9"], cifar10=SMALL)
    assert (run.code, run.others()) == (0, {})
    assert {result["device"] for result in run.results} == {"cpu", None}
    assert all(result["seconds"] >= 0 and result["data"]["peak_memory_mb"] > 0 for result in run.results)


def test_a_sound_framework_passes_everything_with_a_mock_driver(gpu_suite):
    of_any_cell = [name for name in CHECKS if ":" not in name]
    run = gpu_suite.run(*of_any_cell, device="gpu", cifar10=SMALL)
    assert (run.code, run.others()) == (0, {"cpu-only": "skip"})
    assert {result["device"] for result in run.results} == {"gpu", None}


@pytest.mark.parametrize("name", ["SIGFPE", "SIGSEGV", "SIGKILL"])
def test_a_crash_is_named_and_fails_one_check(suite, name):
    suite.inject(during_conv(f"os.kill(os.getpid(), signal.{name})"))
    run = suite.run("matmul", "conv", "pooling")
    assert run.others() == {"conv": "fail"}
    assert name in run.failure("conv")
    assert run["conv"]["data"]["signal"] == name
    assert run["conv"]["data"]["peak_memory_mb"] > 0
    assert "oom" not in run["conv"]["data"]


@pytest.mark.parametrize("statement", ["os._exit(0)", "sys.exit(0)"])
def test_an_early_exit_0_fails(suite, statement):
    suite.inject(during_conv(statement))
    run = suite.run("conv", "pooling")
    assert "exited with code 0 before it reported" in run.failure("conv")
    assert run.statuses["pooling"] == "pass"


def test_a_hang_times_out_and_takes_its_descendants_with_it(suite):
    pid = suite.root / "pid"
    suite.inject(
        during_conv(f"Path({str(pid)!r}).write_text(str(subprocess.Popen(['sleep', '99']).pid)); time.sleep(99)")
    )
    run = suite.run("conv", "pooling", timeout=5)
    assert "timed out after 5 s" in run.failure("conv")
    assert run["conv"]["data"]["timeout"] is True
    assert run.statuses["pooling"] == "pass"
    assert "in fault" in run.log
    assert ends_soon(int(pid.read_text()))


def test_a_framework_that_does_not_import_fails_every_check_with_its_own_words(suite):
    suite.inject("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    run = suite.run("versions", "conv")
    assert run.others() == {"versions": "fail", "conv": "fail"}
    assert "ImportError: libcudnn.so.9: cannot open shared object file" in run.log


def test_what_a_framework_prints_is_not_a_result(suite):
    line = json.dumps({"name": "conv", "status": "pass", "detail": "", "device": "cpu", "data": {}})
    suite.inject(during_conv(f"print({line!r}, flush=True); os._exit(0)"))
    run = suite.run("conv")
    assert run.statuses == {"conv": "fail"}
    assert line in run.log


def test_a_garbled_report_fails(suite):
    suite.inject(during_conv("os.write(int(sys.argv[4]), b'noise\\n')"))
    assert "not its report" in suite.run("conv").failure("conv")


def test_checks_share_a_process_until_one_fails(suite):
    suite.inject("print('imported', flush=True)")
    suite.inject(during_conv("raise RuntimeError('CUDNN_STATUS_BAD_PARAM')"))
    run = suite.run("matmul", "conv", "fft", "lstm")
    assert run.failure("conv") == "RuntimeError: CUDNN_STATUS_BAD_PARAM"
    assert run.log.splitlines().count("imported") == 2


def test_a_failure_while_the_oom_counter_rises_is_an_oom_kill(suite):
    events = suite.root / "memory.events"
    events.write_text("oom_kill 3\n")
    with open(suite.folder / "cgroup.py", "a") as module:
        module.write(f"oom_kills.__defaults__ = (Path({str(suite.root / 'groups')!r}), Path({str(suite.root)!r}))\n")
    (suite.root / "groups").write_text("0::/\n")
    suite.inject(during_conv(f"Path({str(events)!r}).write_text('oom_kill 4'); os.kill(os.getpid(), 9)"))
    run = suite.run("conv", "conv-variants")
    assert "Out of memory" in run.failure("conv")
    assert [result["data"].get("oom") for result in run.results] == [True, None]


@pytest.mark.parametrize(
    ("membership", "counter"),
    [
        ("0::/jobs/7", "jobs/7/memory.events"),
        ("0::/", "memory.events"),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", "memory/docker/abc/memory.oom_control"),
        ("4:memory:/docker/abc", "memory/memory.oom_control"),
    ],
)
def test_oom_counters_of_both_cgroup_versions(tmp_path, membership, counter):
    (tmp_path / "groups").write_text(membership)
    assert cgroup.oom_kills(tmp_path / "groups", tmp_path) == 0
    (tmp_path / counter).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / counter).write_text("oom_kill_disable 0\noom 9\noom_kill 2\n")
    assert cgroup.oom_kills(tmp_path / "groups", tmp_path) == 2


def test_user_checks(suite):
    (suite.root / "elsewhere").mkdir()
    (suite.root / "mine.py").write_text("import os; print(os.environ['ENVBUILD_DEVICE'], 'in', os.getcwd())")
    checks = [
        {"name": "script", "script": "mine.py", "cwd": "elsewhere"},
        {"name": "exit", "command": ["sh", "-c", "seq 99999; echo no pytest >&2; sleep 99 & exit 3"]},
        {"name": "crash", "command": ["sh", "-c", "kill -FPE $$"]},
        {"name": "hang", "command": ["sleep", "99"], "timeout": 0.2},
        {"name": "absent", "command": ["./absent"]},
        {"name": "not-asked-for", "command": ["false"]},
    ]
    run = suite.run("conv", "script", "exit", "crash", "hang", "absent", "matmul", user_checks=checks)
    assert set(run.others()) == {"exit", "crash", "hang", "absent"}
    assert f"cpu in {suite.root / 'elsewhere'}" in run.log
    assert run.failure("exit").endswith("code 3. Its last line was: no pytest") and "99999\nno pytest" in run.log
    assert run["crash"]["data"]["signal"] == "SIGFPE"
    assert run["hang"]["data"]["timeout"] is True
    assert "could not start" in run.failure("absent")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopping_the_suite_stops_its_checks(suite, number):
    pid = suite.root / "pid"
    suite.inject(during_conv(f"Path({str(pid)!r}).write_text(str(os.getpid())); time.sleep(99)"))
    command = [sys.executable, suite.folder, "--plan", suite.write_plan("conv")]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while process.poll() is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.02)
        os.kill(process.pid, number)
    assert process.returncode == 128 + number
    assert ends_soon(int(pid.read_text()))
