"""Tries Triton, the compiler behind torch.compile on a GPU, in ways that need no GPU."""

from __future__ import annotations

import importlib
import importlib.util
import os
import secrets
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from smoke import toolchain
from smoke.adapters.base import release
from smoke.outcome import Failed

# tl.erf comes from libdevice. The random number keeps any cache from answering.
_KERNEL = """
import triton
import triton.language as tl

@triton.jit
def smoke_kernel(x):
    at = x + tl.arange(0, 64)
    tl.store(at, tl.erf(tl.load(at)) + {number})
"""
_WARP_SIZE = 32
_LAUNCHER = "#include <Python.h>\nPyObject *launch(void) { return PyLong_FromLong(0); }\n"


def installed() -> bool:
    """Tell whether Triton is installed, without importing it."""
    return importlib.util.find_spec("triton") is not None


def compile_kernel(target: str) -> str | None:
    """Build a kernel for a compute capability. Return what stood in for Triton's compiler, or None."""
    import triton

    if release(triton.__version__) < (3,):
        return _try_tools(Path(triton.__file__).parent, target)
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "smoke_triton_kernel.py")  # Triton reads a kernel's source from its file
        path.write_text(_KERNEL.format(number=secrets.randbits(30)))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[path.stem] = module
        spec.loader.exec_module(module)
        source = ASTSource(module.smoke_kernel, {"x": "*fp32"})
        kernel = triton.compile(source, target=GPUTarget("cuda", toolchain.architecture(target), _WARP_SIZE))
        toolchain.require_cubin(kernel.asm["cubin"], "Triton")
    return None


def _try_tools(package: Path, target: str) -> str:
    """Try the ptxas and the libdevice in Triton's package. Return a note of this as a stand-in for Triton."""
    ptxas = next(package.rglob("ptxas"), None)
    libdevice = next(package.rglob("libdevice.10.bc"), None)
    if not ptxas or not libdevice:
        raise Failed(f"{'libdevice' if ptxas else 'ptxas'} not found under {package}.")
    toolchain.require_libdevice(libdevice)
    toolchain.assemble(str(ptxas), target)
    return "Triton's ptxas assembled it and its libdevice is whole; Triton 2 itself compiles only with a driver"


def check_launcher_toolchain() -> None:
    """Fail unless a C extension can be built and ldconfig runs.

    Triton builds such an extension to launch each kernel, and finds the driver with ldconfig.
    """
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        raise Failed("Failed to find C compiler: Triton needs gcc or clang on PATH.")
    headers = {sysconfig.get_paths()["include"], sysconfig.get_config_var("INCLUDEPY")}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "launcher.c")
        source.write_text(_LAUNCHER)
        options = ["-shared", "-fPIC", *(f"-I{header}" for header in sorted(headers))]
        toolchain.run([compiler, str(source), *options, "-o", str(source.with_suffix(".so"))])
    toolchain.run(["/sbin/ldconfig", "-p"])
