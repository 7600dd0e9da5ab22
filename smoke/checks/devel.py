"""devel:nvcc: nvcc builds a program for each target, against the cell's own headers and libraries."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path

from smoke import driver, elf, toolchain
from smoke.adapters.base import Adapter, cuda_version, cudnn_version
from smoke.checks.architectures import coverage, describe_code
from smoke.checks.versions import matches
from smoke.outcome import Failed, Passed
from smoke.plan import Plan

# The program prints a JSON list of four version numbers and a value. Its kernel, if launched, turns 49 into 7.
_KERNEL_RESULT = 7
_PROGRAM = r"""
#include <cuda_runtime.h>
#include <iostream>
#include <string>
#ifdef WITH_CUDNN
#include <cudnn.h>
#else
#define CUDNN_VERSION 0
#define cudnnGetVersion() 0
#endif

__global__ void smoke_kernel(float* x) { *x = sqrtf(*x); }

int main(int count, char** words) {
    float value = 49, *there;
    if (count > 1 && std::string(words[1]) == "launch" && cudaMalloc(&there, sizeof value) == cudaSuccess) {
        cudaMemcpy(there, &value, sizeof value, cudaMemcpyHostToDevice);
        smoke_kernel<<<1, 1>>>(there);
        cudaMemcpy(&value, there, sizeof value, cudaMemcpyDeviceToHost);
    }
    std::cout << "[" << __CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10 << "," << CUDART_VERSION << ","
              << CUDNN_VERSION << "," << cudnnGetVersion() << "," << value << "]" << std::endl;
}
"""


def nvcc(adapter: Adapter, plan: Plan) -> Passed:
    """Build a program with nvcc and run it, with its kernel if the GPU can. Check the versions that it prints."""
    if not (os.environ.get("CUDA_HOME") and os.environ.get("NVCC_GENCODE")):
        raise Failed("A devel image has to set CUDA_HOME and NVCC_GENCODE.")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "program.cu")
        program = os.path.join(folder, "program")
        source.write_text(_PROGRAM)
        options = os.environ["NVCC_GENCODE"].split()
        if plan.expect.cudnn:
            options += ["-DWITH_CUDNN", "-lcudnn"]
        toolchain.run([os.path.join(os.environ["CUDA_HOME"], "bin/nvcc"), str(source), *options, "-o", program])
        with elf.Library(program) as library:
            units = library.fatbins()
        missing = [target for target in plan.targets if not (units and coverage(units, target))]
        if missing or not units:
            raise Failed(f"What nvcc built has no kernel image for {', '.join(missing) or 'any GPU'}.")
        can_launch = plan.device == "gpu" and coverage(units, driver.gpus()[0]["capability"]) is not None
        output = toolchain.run([program, "launch"] if can_launch else [program])
    compiler, headers, cudnn_headers, cudnn, value = json.loads(output.splitlines()[-1])
    for title, found, expected in (
        ("nvcc is", cuda_version(compiler), plan.expect.cuda),
        ("CUDA's headers are", cuda_version(headers), plan.expect.cuda),
        ("cuDNN's headers are", cudnn_version(cudnn_headers), plan.expect.cudnn),
        ("The cuDNN that it links is", cudnn_version(cudnn), plan.expect.cudnn),
    ):
        if expected and not matches(found, expected):
            raise Failed(f"{title} {found}, but {expected} is expected.")
    if can_launch and value != _KERNEL_RESULT:
        raise Failed("The kernel that nvcc built did not run on the GPU.")
    held = describe_code(units)
    ran = "ran its kernel" if can_launch else "started it"
    return Passed(f"nvcc {cuda_version(compiler)} built a program with {held}, and the suite {ran}.")
