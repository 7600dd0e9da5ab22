"""The adapter for JAX."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any, Callable, Sequence
from unittest import mock

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np

from smoke import loader, network, toolchain
from smoke.adapters.base import Adapter, Build, Computed, Peers, Trainer, Versions, cudnn_version, release
from smoke.outcome import Failed
from smoke.reference import Array, Op

_COMPONENTS = ["cuda-runtime", "cublas", "cudnn", "cufft", "cusolver", "cusparse", "cuda-cupti", "nccl"]

# XLA can compile for a GPU that is only described. The limits are modest ones that every GPU has.
_DESCRIBED_GPU = """
platform_name: "CUDA"
device_description_str: "target"
gpu_device_info {
  cuda_compute_capability { major: %(major)d minor: %(minor)d }
  core_count: 8  fpus_per_core: 64  clock_rate_ghz: 1
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 1024
  block_dim_limit_x: 65535  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 49152  shared_memory_per_core: 65536
  l2_cache_size: 1048576  device_memory_size: 2147483648  memory_bandwidth: 100000000000
}
"""


def _lstm(x: Array, h: Array, c: Array, wx: Array, wh: Array, b: Array) -> Array:
    i, f, g, o = jnp.split(x @ wx.T + h @ wh.T + b, 4, axis=1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jnp.stack([jax.nn.sigmoid(o) * jnp.tanh(c), c])


def _fft(x: Array) -> Array:
    spectrum = jnp.fft.rfft(x)
    return jnp.stack([spectrum.real, spectrum.imag], axis=-1)


def _apply(op: Op, *inputs: Array) -> Array:
    """Apply an operation with JAX's own functions."""
    spatial_dims = inputs[0].ndim - 2
    windows = ((1, 1, op.window, op.window), (1, 1, op.stride, op.stride), "VALID")
    functions: dict[str, Callable[..., Array]] = {
        "conv": lambda x, w: jax.lax.conv_general_dilated(
            x, w, [op.stride] * spatial_dims, [(op.padding, op.padding)] * spatial_dims, feature_group_count=op.groups
        ),
        "max_pool": lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, *windows),
        "avg_pool": lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, *windows) / op.window**2,
        "matmul": jnp.matmul,
        "fft": _fft,
        "lstm": _lstm,
        "pointwise": lambda a, b: jnp.sin(a) * b + a,
    }
    return functions[op.kind](*inputs)


def _with_gradients(op: Op, inputs: Sequence[Array], cotangent: Array) -> list[Array]:
    """Return an operation's result, followed by the gradient of each input."""
    result, backward = jax.vjp(functools.partial(_apply, op), *inputs)
    return [result, *backward(cotangent)]


def _compile(op: Op, inputs: Sequence[Array], cotangent: Array) -> Any:
    """Return `_with_gradients` for an operation, compiled for arguments like these."""
    return jax.jit(functools.partial(_with_gradients, op)).lower(inputs, cotangent).compile()


def _computed(arrays: Sequence[Array]) -> Computed:
    """Copy arrays to NumPy and note where they were."""
    platforms = [device.platform for array in arrays for device in array.devices()]
    devices = ["gpu" if platform == "cuda" else platform for platform in platforms]
    return Computed([np.asarray(array).astype(np.float32) for array in arrays], devices, str(arrays[0].dtype))


def _cuda_support() -> tuple[Any, Any]:
    """Return JAX's extension that asks CUDA for its versions, and the module that holds XLA's GPU backend."""
    jax.devices()  # JAX loads its plugins, and they their libraries
    for major in (13, 12, 11):
        if importlib.util.find_spec(f"jax_cuda{major}_plugin"):
            version = importlib.import_module(f"jax_cuda{major}_plugin.version").__version__
            if release(version) != release(jaxlib.version.__version__):
                raise Failed(f"JAX's CUDA plugin {version} is not compatible with jaxlib {jaxlib.version.__version__}.")
            backend = importlib.import_module(f"jax_plugins.xla_cuda{major}")
            return importlib.import_module(f"jax_cuda{major}_plugin._versions"), backend
    try:
        return importlib.import_module("jaxlib.cuda._versions"), jaxlib
    except ModuleNotFoundError:
        raise Failed("JAX has no CUDA plugin: a CUDA-enabled jaxlib is not installed.") from None


def _compiles_without_gpu(target: str) -> bool:
    """Have XLA compile for a described GPU. Return False if this release can't be seen to do that."""
    from jax.experimental import topologies

    major, minor = release(target)
    description = _DESCRIBED_GPU % {"major": major, "minor": minor}
    try:
        (gpu,) = topologies.get_topology_desc("smoke", "cuda", target_config=description, topology="1x1x1").devices
    except (RuntimeError, ValueError) as error:
        print(f"smoke: XLA takes no description of a GPU: {error}", file=sys.stderr)
        return False
    mesh = jax.sharding.Mesh(np.array([gpu]), ("gpu",))
    on_gpu = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    shape = jax.ShapeDtypeStruct((64,), np.float32, sharding=on_gpu)
    executable = jax.jit(lambda x: jnp.sin(x)).lower(shape).compile().runtime_executable()
    return re.search(rb"\x7fELF\x02\x01\x01[3A]", executable.serialize()) is not None  # how a cubin starts


class Jax(Adapter):
    """JAX, held to one platform and to full float32 precision."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if device == "cpu":  # the plugin's test of its libraries ends by asking for a driver; `versions` runs it
            os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
        jax.config.update("jax_platforms", "cuda" if device == "gpu" else "cpu")
        jax.config.update("jax_default_matmul_precision", "float32")
        if "jax_enable_compilation_cache" in jax.config.values:  # a cached kernel would prove nothing
            jax.config.update("jax_enable_compilation_cache", False)

    def put(self, array: Array, dtype: str = "float32", index: int = 0) -> Array:
        """Copy a NumPy array to device number `index`."""
        return jax.device_put(np.asarray(array).astype(getattr(jnp, dtype)), jax.local_devices()[index])

    def build(self) -> Build:
        extension, backend = _cuda_support()
        folder = Path(backend.__file__).parent
        kernels = [str(path) for name in ("xla_cuda_plugin.so", "xla_extension.so") for path in folder.glob(name)]
        if not kernels:
            raise Failed(f"JAX's CUDA plugin is incomplete: {folder} has no xla_cuda_plugin.so.")
        cudnn_major = release(cudnn_version(extension.cudnn_build_version()))[0]
        return Build(extension.cuda_runtime_build_version() // 1000, cudnn_major, _COMPONENTS, kernels[0], kernels)

    def versions(self) -> Versions:
        extension, backend = _cuda_support()
        build = self.build()
        loader.load(build.loader)
        cudnn = cudnn_version(extension.cudnn_get_version())
        if self.device == "gpu" or build.cuda_major > 11:  # CUDA 11 answers only with a driver
            self._run_own_library_test(extension, backend)
        return Versions(jax.__version__, loader.runtime_version(build), cudnn)

    def _run_own_library_test(self, extension: Any, backend: Any) -> None:
        """Run JAX's own test of its CUDA libraries, and let any error through.

        Where this test fails at start-up, JAX only logs that and computes on the CPU.
        """
        # It ends by counting GPUs, which takes a driver.
        count_gpus = extension.cuda_device_count if self.device == "gpu" else lambda: 0
        for module in (backend, importlib.import_module("jax._src.xla_bridge")):
            if hasattr(module, "_check_cuda_versions") and module.cuda_versions:
                with mock.patch.object(extension, "cuda_device_count", count_gpus):
                    module._check_cuda_versions()

    def gpu_count(self) -> int:
        return len(jax.devices("gpu"))

    def run(
        self,
        op: Op,
        inputs: Sequence[Array],
        cotangent: Array,
        dtype: str = "float32",
        compiled: bool = False,
        index: int = 0,
    ) -> Computed:
        arrays = [self.put(array, dtype, index) for array in inputs]
        dy = self.put(cotangent, dtype, index)
        if compiled:
            program = _compile(op, arrays, dy)
            return _computed(program(arrays, dy))
        return _computed(_with_gradients(op, arrays, dy))

    def trainer(self, weights: Sequence[Array]) -> Trainer:
        return _Trainer(self, weights)

    def compile_kernel(self, target: str) -> str | None:
        """Try XLA's tools, then XLA itself. The tools stand in if XLA can't compile for the target here."""
        cuda_path = getattr(importlib.import_module("jax._src.lib"), "cuda_path", None)
        wheels = Path(self.build().loader).parents[2] / "nvidia"
        roots = [*filter(None, [cuda_path]), str(wheels / "cuda_nvcc"), str(wheels / "cu13")]
        stand_in = toolchain.xla_compile(roots, target)
        compiled = self.compiles_on_gpu(target) if self.device == "gpu" else _compiles_without_gpu(target)
        return None if compiled else stand_in

    def cudnn_calls(self, op: Op, inputs: Sequence[Array], cotangent: Array) -> list[str]:
        """Return the calls into cuDNN that appear in the operation's compiled program."""
        program = _compile(op, [self.put(array) for array in inputs], self.put(cotangent))
        return re.findall(r"__cudnn\$\w+", program.as_text())

    def join(self, peers: Peers) -> str | None:
        """Join JAX's distributed runtime, with rank 0 as the coordinator. On the CPU that takes Gloo."""
        if self.device == "cpu":
            try:
                socket.getaddrinfo(socket.gethostname(), None)
            except OSError:
                return "this host's name doesn't resolve, and JAX's Gloo crashes without that"
            if "jax_cpu_collectives_implementation" in jax.config.values:
                jax.config.update("jax_cpu_collectives_implementation", "gloo")
            elif "jax_cpu_enable_gloo_collectives" in jax.config.values:
                jax.config.update("jax_cpu_enable_gloo_collectives", True)
            else:
                return "this JAX has no collectives on the CPU"
        address = f"127.0.0.1:{peers.ports[0]}"
        can_bind = "coordinator_bind_address" in inspect.signature(jax.distributed.initialize).parameters
        options = {"coordinator_bind_address": address} if can_bind else {}
        jax.distributed.initialize(address, peers.size, peers.rank, local_device_ids=[0], **options)
        return None

    def all_reduce(self, array: Array) -> Computed:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("ranks",))
        split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("ranks"))
        everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        stacked = jax.make_array_from_single_device_arrays((mesh.size, *array.shape), split, [self.put(array[None])])
        total = jax.jit(lambda x: x.sum(axis=0), out_shardings=everywhere)(stacked)
        return _computed([total.addressable_data(0)])


def _logits(weights: Sequence[Array], images: Array) -> Array:
    return network.forward(_apply, jax.nn.relu, weights, images)


def _step(weights: Sequence[Array], velocities: Sequence[Array], images: Array, labels: Array) -> tuple[Array, ...]:
    """Return a batch's loss, and the weights and the velocities after one step of training on it."""

    def loss_of(weights: Sequence[Array]) -> Array:
        return -(jax.nn.log_softmax(_logits(weights, images)) * labels).sum() / len(labels)

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return (loss, *network.descend(weights, velocities, gradients))


class _Trainer(Trainer):
    """The suite's network, compiled with `jax.jit`."""

    def __init__(self, adapter: Jax, weights: Sequence[Array]) -> None:
        self._put = adapter.put
        self._weights = [self._put(weight * 1) for weight in weights]
        self._velocities = [self._put(weight * 0) for weight in weights]
        self._step = jax.jit(_step)
        self._logits = jax.jit(_logits)

    def step(self, images: Array, labels: Array) -> float:
        outputs = self._step(self._weights, self._velocities, self._put(images), self._put(labels))
        loss, self._weights, self._velocities = jax.block_until_ready(outputs)
        return float(loss)

    def logits(self, images: Array) -> Computed:
        return _computed([self._logits(self._weights, self._put(images))])
