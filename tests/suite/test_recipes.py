"""The checks that recipes, axes, devel images and pairs bring. Each test breaks what one of them guards."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.suite import mock_cuda

ADAPTER = """
import numpy as np
from smoke import reference
from smoke.recipe import Adapter, Computed

class Mine(Adapter):
    def release(self):
        return "1.0"

    def run(self, op, inputs, cotangent, *_, **__):
        result, backward = reference.evaluate(np, op, inputs)
        return Computed([result, *backward(cotangent)], [self.device])
"""
# Stands in for nvcc: it builds program.c, which lies beside it.
NVCC = '#!/bin/sh\nfor out; do :; done\nexec gcc -w "$(dirname "$0")/program.c" -o "$out"\n'


def line(status="pass", name="mine", **more):
    return f"echo '{json.dumps({'name': name, 'status': status, **more})}';"


def command(suite, script, name="mine", checks=(), timeout=None, **plan):
    recipe = {
        "folder": str(suite.root),
        "commands": [{"name": name, "command": ["sh", "-c", script], "timeout": timeout}],
    }
    return suite.run(*checks or [name], framework="own", recipe={**recipe, "numerical": [name]}, **plan)


def test_a_command_passes_with_its_own_line_among_any_other_output(suite):
    script = 'echo hello; echo "{not json"; [ $ENVBUILD_CHECK-$ENVBUILD_DEVICE = mine-cpu ] && '
    script += line(device="cpu", data={"a": 1})
    result = command(suite, script)["mine"]
    assert (result["status"], result["device"], result["data"]["a"]) == ("pass", "cpu", 1)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("true", "printed no line"),
        (line(name="another"), "printed no line"),
        (f"{line()} echo why >&2; exit 3", "exited with code 3. Its last line was: why"),
        (f"({line()}) >&2", "printed no line"),
        (f"{line()} kill -FPE $$", "killed by SIGFPE"),
        (f"{line()} sleep 60", "timed out after 2 s"),
        (line() + line("fail", detail="rank 1"), "rank 1"),
        (line("fail", "helper", detail="no") + line(), "helper: no"),
        (line() + """echo '{"name": "mine", "status": "fa';""", "not a valid report"),
        (line("ok"), "not a valid report"),
        (line(device="gpu"), "computed on the GPU, although the CPU was asked for"),
    ],
)
def test_anything_less_fails(suite, script, words):
    assert words in command(suite, script, timeout=2).failure("mine")


def test_a_command_cannot_claim_a_gpu_or_the_official_data(suite):
    claim = line(name="gpu-visible", device="gpu", data={"gpus": [{"name": "H100"}], "exclusive": True})
    assert "No GPU is visible" in command(suite, claim, "gpu-visible", device="gpu").failure("gpu-visible")
    suite.environment["LD_LIBRARY_PATH"] = str(suite.root / "driver")
    seen = command(suite, claim, "gpu-visible", device="gpu")["gpu-visible"]["data"]
    assert seen["gpus"][0]["name"] == "Mock GPU" and "exclusive" not in seen
    script = '[ $(wc -c <"$ENVBUILD_CIFAR10_TEST") = 3073000 ] && ' + line(name="cifar10", data={"kind": "official"})
    assert command(suite, script, "cifar10")["cifar10"]["data"]["kind"] == "generated"


def test_what_a_versions_command_says_is_held_against_the_cell(suite):
    def versions(**data):
        return command(suite, line(name="versions", data=data), "versions", expect={"framework": "1.0"})

    assert versions(framework="1.0").code == 0
    assert "own 1.1 is loaded, but 1.0 is expected" in versions(framework="1.1").failure("versions")
    assert 'no "framework"' in versions().failure("versions")


def test_a_command_that_needs_a_variable_fails_clean_env(suite):
    suite.environment["NEEDED"] = "1"
    run = command(suite, f'[ "$NEEDED" ] && {line()}', checks=["versions", "mine", "clean-env"])
    assert run.others() == {"clean-env": "fail"}


@pytest.fixture
def adapter(suite):
    def run(*checks, text=ADAPTER, **plan):
        (suite.root / "own.py").write_text(text)
        plan = {"binaries": [str(suite.site / "framework/*.so")], "libraries": ["cuda-runtime", "cudnn"], **plan}
        expect = {"framework": "1.0", "cuda": "12.8", "cudnn": "9.10.2", **plan.pop("expect", {})}
        recipe = {"folder": str(suite.root), "adapter": "own.py"}
        return suite.run(*checks, framework="own", recipe=recipe, expect=expect, **plan)

    return run


def test_an_adapter_gets_the_suites_own_checks(adapter):
    checks = "versions", "libraries", "architectures", "pooling", "shared-device", "cpu-only"
    assert adapter(*checks, targets=["8.0"]).others() == {}
    wrong = ADAPTER.replace("backward(cotangent)", "backward(cotangent * 1.01)")
    assert set(adapter(*checks[3:], text=wrong).others()) == set(checks[3:])
    assert "cuDNN 9.10.2 is loaded" in adapter("versions", expect={"cudnn": "9.13"}).failure("versions")
    assert "0 subclasses" in adapter("versions", text="").failure("versions")


def test_the_minimal_example_serves_its_check(adapter):
    text = (Path(__file__).parents[2] / "examples/minimal/adapter.py").read_text()
    assert adapter("matmul", "cpu-only", text=text).others() == {}


def test_each_named_binary_has_to_be_there_and_serve_the_targets(suite):
    def failure(pattern):
        return suite.run("architectures", targets=["8.0"], binaries=[str(suite.root / pattern)]).failure(
            "architectures"
        )

    mock_cuda.library(suite.root / "old.so", gpu_code=mock_cuda.fatbin((2, 70)))
    mock_cuda.library(suite.root / "plain.so")
    assert "old.so has no kernel image for compute capability 8.0" in failure("old.so")
    assert "holds no GPU code" in failure("plain.so") and "has no file" in failure("absent*.so")


@pytest.mark.parametrize(
    ("value", "said", "status"),
    [
        ("1.1", "echo julia version 1.1.1", "pass"),
        ("1.1", "echo julia version 1.10.4", "fail"),
        ("1.1", "echo 0.1.1", "fail"),
        ("openmpi=4.1", "echo 5.0.8", "fail"),
        ("mpich", "echo anything", "pass"),
        ("mpich", "exit 127", "fail"),
    ],
)
def test_an_axis_is_held_to_its_value(suite, value, said, status):
    probe = {"name": "axis:it", "command": ["sh", "-c", said], "value": value}
    assert suite.run("axis:it", probes=[probe]).statuses == {"axis:it": status}


@pytest.mark.parametrize(
    ("says", "architecture", "words"),
    [
        ("12080,12080,91002,91002,7", 80, None),
        ("12060,12080,91002,91002,7", 80, "nvcc is 12.6"),
        ("12080,12090,91002,91002,7", 80, "CUDA's headers are 12.9"),
        ("12080,12080,91301,91002,7", 80, "cuDNN's headers are 9.13.1"),
        ("12080,12080,91002,90800,7", 80, "that it links is 9.8.0"),
        ("12080,12080,91002,91002,49", 80, "did not run on the GPU"),
        ("12080,12080,91002,91002,7", 90, "no kernel image for 8.0"),
        ('" broken', 80, "nvcc failed with code 1"),
    ],
)
def test_nvcc_has_to_be_the_cells_and_build_for_its_targets(gpu_suite, says, architecture, words):
    folder, code = gpu_suite.root / "bin", ",".join(map(str, mock_cuda.fatbin((2, architecture))))
    folder.mkdir()
    (folder / "nvcc").write_text(NVCC)
    (folder / "nvcc").chmod(0o755)
    section = f'const char code[] __attribute__((section(".nv_fatbin"))) = {{{code}}};'
    (folder / "program.c").write_text(f'{section}\nint main() {{ puts("[{says}]"); return 0; }}')
    variables = {"CUDA_HOME": str(gpu_suite.root), "NVCC_GENCODE": "-gencode"}
    plan = {"device": "gpu", "targets": ["8.0"], "expect": {"cuda": "12.8", "cudnn": "9.10.2"}}
    run = gpu_suite.run("devel:nvcc", environment=variables, **plan)
    assert words in run.failure("devel:nvcc") if words else run.code == 0


@pytest.mark.parametrize("first", [None, "torch", "jax"])
def test_two_frameworks_have_to_work_in_either_order(suite, first):
    second = shutil.copy(suite.folder / "adapters/torch.py", suite.folder / "adapters/jax.py")
    with open(second, "a") as file:
        file.write("Jax = Torch\n")
    if first:  # the other one computes wrongly once this one has been imported before it
        with open(suite.folder / "adapters" / f"{'jax' if first == 'torch' else 'torch'}.py", "a") as file:
            spoil = "after('run', lambda result, *_, **__: result._replace(arrays=[-a for a in result.arrays]))"
            file.write(f"if 'smoke.adapters.{first}' in sys.modules: {spoil}\n")
    plan = suite.write_plan(
        "conv", "pair:one-process", partner={"framework": "jax", "device": "cpu", "checks": ["conv"]}
    )
    results = map(json.loads, suite.start(suite.folder, "--plan", plan).stdout.splitlines())
    expected = {"conv": "pass", "pair:one-process": "fail" if first else "pass", "jax/conv": "pass"}
    assert {result["name"]: result["status"] for result in results} == expected


@pytest.mark.parametrize(
    ("cuda", "numbers"),
    [
        ((9, 2), "9.2 9.2 9.2 9.2"),
        ((10, 2), "10.2 10.2 10 10 10"),
        ((11, 0), "11.0 11.0 11 11 10"),
        ((11, 2), "11.0 11.2 11 11 11"),
    ],
)
def test_the_names_of_old_libraries(cuda, numbers):
    from smoke.adapters.base import Build
    from smoke.loader import library_names

    build = Build(cuda[0], None, [], sys.executable, [], cuda[1])
    names = library_names(build, ["cuda-runtime", "cuda-nvrtc", "cublas", "cusolver"])
    assert [name.partition(".so.")[2] for name in names] == numbers.split()
