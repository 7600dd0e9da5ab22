"""The tools and files behind the frameworks' run-time compilers: ptxas, libdevice, NVRTC and a C compiler."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Iterable, Sequence

from smoke.outcome import Failed

# ptxas builds PTX for any architecture from its target upwards.
_PTX = """
.version 6.0
.target sm_35
.address_size 64
.visible .entry smoke_kernel(.param .u64 address) {
    .reg .u64 %pointer;
    .reg .f32 %value;
    ld.param.u64 %pointer, [address];
    ld.f32 %value, [%pointer];
    sin.approx.f32 %value, %value;
    st.f32 [%pointer], %value;
    ret;
}
"""
_CUDA = 'extern "C" __global__ void smoke_kernel(float* x) { x[threadIdx.x] = sinf(x[threadIdx.x]); }'

_BITCODE_MAGIC = b"BC\xc0\xde"
_BITCODE_ENTER_BLOCK = 1
_BITCODE_MODULE_BLOCK = 8


def architecture(target: str) -> int:
    """Return the number that compilers use for a compute capability: 89 for "8.9"."""
    return int(target.replace(".", ""))


def run(command: Sequence[str]) -> str:
    """Run a tool and return its output. If it fails, so does the check, with the end of that output."""
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    except OSError as error:
        raise Failed(f"{command[0]} can't run: {error}") from error
    if done.returncode:
        print(done.stdout, file=sys.stderr)
        raise Failed(f"{command[0]} failed with code {done.returncode}: {done.stdout[-400:]}")
    return done.stdout


def require_cubin(binary: bytes, compiler: str) -> None:
    """Fail unless a compiler's output is an ELF file that holds the suite's kernel."""
    if binary[:4] != b"\x7fELF" or b"smoke_kernel" not in binary:
        raise Failed(f"{compiler} produced no cubin that holds the kernel.")


def assemble(ptxas: str, target: str) -> None:
    """Have ptxas build a cubin for a compute capability."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        cubin = Path(folder, "kernel.cubin")
        source.write_text(_PTX)
        run([ptxas, f"-arch=sm_{architecture(target)}", str(source), "-o", str(cubin)])
        require_cubin(cubin.read_bytes() if cubin.exists() else b"", ptxas)


def require_libdevice(path: Path) -> None:
    """Fail unless a file is LLVM bitcode whose blocks are all there."""
    data = path.read_bytes()
    offset = len(_BITCODE_MAGIC)
    block_ids = []
    while data.startswith(_BITCODE_MAGIC) and offset + 8 <= len(data):
        # A block starts with two 4-byte words. The first holds its id, and the second its length in words.
        opening, words = struct.unpack_from("<II", data, offset)
        if opening & 3 != _BITCODE_ENTER_BLOCK:
            break
        block_ids.append(opening >> 2 & 0xFF)
        offset += 8 + 4 * words
    if _BITCODE_MODULE_BLOCK not in block_ids or offset > len(data):
        raise Failed(f"libdevice at {path} is damaged: it is not whole LLVM bitcode.")


def xla_compile(roots: Iterable[str], target: str) -> str:
    """Find ptxas and libdevice where XLA looks, and try them. Return a note of this as a stand-in for XLA.

    `roots` are the framework's own folders that may hold them.
    """
    from_flags = re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))
    folders = [*from_flags[-1:], *roots, "/usr/local/cuda", "/opt/cuda"]
    libdevices = [path for folder in folders for path in Path(folder).glob("nvvm/libdevice/libdevice.10.bc")]
    if not libdevices:
        raise Failed(f"libdevice not found: no nvvm/libdevice/libdevice.10.bc under {', '.join(folders)}.")
    require_libdevice(libdevices[0])
    bin_folders = [os.path.join(folder, "bin") for folder in folders]
    ptxas = shutil.which("ptxas", path=os.pathsep.join([*bin_folders, os.environ.get("PATH", "")]))
    if not ptxas:
        raise Failed(f"ptxas not found on PATH or under {', '.join(folders)}.")
    assemble(ptxas, target)
    return "XLA's ptxas assembled it and its libdevice is whole; this XLA compiles only for a GPU that is present"


def nvrtc_compile(library: str, target: str, source: str = _CUDA, options: Sequence[str] = ()) -> None:
    """Have the NVRTC at this path build a cubin for a compute capability, or PTX if it is too old for that."""
    nvrtc = ctypes.CDLL(library)
    program = ctypes.c_void_p()
    size = ctypes.c_size_t()
    form = "CUBIN" if hasattr(nvrtc, "nvrtcGetCUBIN") else "PTX"  # cubins came with 11.1
    kind = "sm" if form == "CUBIN" else "compute"
    flags = [os.fsencode(flag) for flag in (*options, f"--gpu-architecture={kind}_{architecture(target)}")]
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    status = status or nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    # This calls nvrtcGetProgramLog, nvrtcGetCUBIN or nvrtcGetPTX, after the function that gives its size.
    part = "ProgramLog" if status else form
    getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value + 1)
    getattr(nvrtc, f"nvrtcGet{part}")(program, output)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if status:
        log = output.value.decode(errors="replace")
        print(log, file=sys.stderr)
        raise Failed(f"NVRTC failed with error {status} for {target}: {log}")
    if form == "CUBIN":
        require_cubin(output.raw, "NVRTC")
    elif b".entry smoke_kernel" not in output.raw:
        raise Failed("NVRTC produced no PTX that holds the kernel.")


def nvrtc_version(library: str) -> str:
    """Return the version of the NVRTC at this path, such as 12.8."""
    major = ctypes.c_int()
    minor = ctypes.c_int()
    ctypes.CDLL(library).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"
