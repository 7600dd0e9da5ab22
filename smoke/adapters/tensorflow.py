"""The adapter for TensorFlow, whose images are channels-last where the suite's are channels-first."""

from __future__ import annotations

import ctypes
import functools
import json
import os
from pathlib import Path
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from smoke import loader, network, toolchain
from smoke.adapters.base import Adapter, Build, Computed, Peers, Trainer, Versions, release
from smoke.outcome import Failed, Unavailable
from smoke.reference import Array, Op

_COMPONENTS = ["cuda-runtime", "cublas", "cudnn", "cufft", "cusolver", "cusparse"]
_PACKAGE = Path(tf.__file__).parent
_FRAMEWORK = str(_PACKAGE / "libtensorflow_framework.so.2")


def _lstm(x: Array, h: Array, c: Array, wx: Array, wh: Array, b: Array) -> Array:
    z = tf.matmul(x, wx, transpose_b=True) + tf.matmul(h, wh, transpose_b=True) + b
    i, f, g, o = tf.split(z, 4, axis=1)
    c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
    return tf.stack([tf.sigmoid(o) * tf.tanh(c), c])


def _fft(x: Array) -> Array:
    """Take the real FFT. Fail if eager execution moved it to another device."""
    spectrum = tf.signal.rfft(x)
    # Soft placement moves an operation that has no GPU kernel, and the ones that follow would hide that.
    if tf.executing_eagerly() and spectrum.backing_device != x.backing_device:
        raise Failed(f"The FFT was computed on {spectrum.backing_device}, not on {x.backing_device}.")
    return tf.stack([tf.math.real(spectrum), tf.math.imag(spectrum)], axis=-1)


def _conv(op: Op, x: Array, w: Array) -> Array:
    """Convolve channels-last images in two or three dimensions."""
    spatial_dims = len(x.shape) - 2
    padded = tf.pad(x, [(0, 0), *[(op.padding, op.padding)] * spatial_dims, (0, 0)])
    conv = tf.nn.conv3d if spatial_dims == 3 else tf.nn.conv2d
    return conv(padded, w, [1, *[op.stride] * spatial_dims, 1], "VALID")


def _apply(op: Op, *inputs: Array) -> Array:
    """Apply an operation to inputs in TensorFlow's own layout."""
    functions: dict[str, Callable[..., Array]] = {
        "conv": functools.partial(_conv, op),
        "max_pool": lambda x: tf.nn.max_pool2d(x, op.window, op.stride, "VALID"),
        "avg_pool": lambda x: tf.nn.avg_pool2d(x, op.window, op.stride, "VALID"),
        "matmul": tf.matmul,
        "fft": _fft,
        "lstm": _lstm,
        "pointwise": lambda a, b: tf.sin(a) * b + a,
    }
    return functions[op.kind](*inputs)


def _with_gradients(op: Op, inputs: Sequence[Array], cotangent: Array) -> list[Array]:
    """Return an operation's result, followed by the gradient of each input."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        result = _apply(op, *inputs)
    return [result, *tape.gradient(result, inputs, cotangent)]


def _axes(rank: int, is_filter: bool = False) -> list[int]:
    """Return the order that takes a channels-first image or filter to TensorFlow's layout."""
    if rank < 4:
        return list(range(rank))
    return [*range(2, rank), 1, 0] if is_filter else [0, *range(2, rank), 1]


def _computed(tensors: Sequence[Array]) -> Computed:
    """Copy tensors to NumPy and note where they were."""
    devices = [tf.DeviceSpec.from_string(tensor.backing_device).device_type.lower() for tensor in tensors]
    return Computed([tensor.numpy().astype(np.float32) for tensor in tensors], devices, tensors[0].dtype.name)


class TensorFlow(Adapter):
    """TensorFlow without TF32, taking GPU memory only as it needs it."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        if device == "cpu":
            tf.config.set_visible_devices([], "GPU")
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)

    def place(self, index: int = 0) -> Array:
        """Return a context in which operations run on device number `index`."""
        return tf.device(f"/{self.device.upper()}:{index}")

    def build(self) -> Build:
        if not tf.test.is_built_with_cuda():
            raise Failed(f"tensorflow {tf.__version__} is a CPU-only build.")
        info = tf.sysconfig.get_build_info()
        if "cuda_version" in info:
            cuda, cudnn = info["cuda_version"], info["cudnn_version"]
        else:  # from 2.22 the build doesn't say; cuDNN, as TensorFlow finds it, does
            cudnn = loader.cudnn_version_of(_FRAMEWORK)
            get_cuda = ctypes.CDLL(loader.locate(f"libcudnn.so.{release(cudnn)[0]}", _FRAMEWORK)).cudnnGetCudartVersion
            cuda = str(get_cuda() // 1000)
        kernels = [_PACKAGE / "libtensorflow_cc.so.2", _PACKAGE / "python" / "_pywrap_tensorflow_internal.so"]
        binary = next(str(path) for path in kernels if path.exists())
        return Build(release(cuda)[0], release(cudnn)[0], _COMPONENTS, _FRAMEWORK, [binary])

    def versions(self) -> Versions:
        build = self.build()
        cudnn = loader.locate(f"libcudnn.so.{build.cudnn_major}", _FRAMEWORK)
        # Where TensorFlow exports its own way into cuDNN, ask through that.
        asked_library = _FRAMEWORK if hasattr(ctypes.CDLL(_FRAMEWORK), "cudnnGetVersion") else cudnn
        return Versions(tf.__version__, loader.runtime_version(build), loader.cudnn_version_of(asked_library))

    def gpu_count(self) -> int:
        return len(tf.config.list_logical_devices("GPU"))

    def run(
        self,
        op: Op,
        inputs: Sequence[Array],
        cotangent: Array,
        dtype: str = "float32",
        compiled: bool = False,
        index: int = 0,
    ) -> Computed:
        if dtype == "bfloat16" and release(tf.__version__) < (2, 12):
            raise Unavailable("TensorFlow has bfloat16 kernels for GPUs from 2.12.")
        function = functools.partial(_with_gradients, op)
        if compiled or op.groups > 1:  # only XLA has a grouped conv's gradients on the CPU; Keras does the same
            function = tf.function(function, jit_compile=True, autograph=False)
        # The result has the layout of the cotangent, and each gradient that of its input.
        orders = [_axes(cotangent.ndim)]
        orders += [_axes(array.ndim, is_filter=position == 1) for position, array in enumerate(inputs)]
        with self.place(index):
            dy, *tensors = (
                tf.cast(array.transpose(order).astype(np.float32), dtype)
                for array, order in zip([cotangent, *inputs], orders)
            )
            computed = _computed(function(tensors, dy))
        channels_first = [array.transpose(np.argsort(order)) for array, order in zip(computed.arrays, orders)]
        return computed._replace(arrays=channels_first)

    def trainer(self, weights: Sequence[Array]) -> Trainer:
        return _Trainer(self, weights)

    def compile_kernel(self, target: str) -> str | None:
        """Try XLA's tools, then XLA itself. The tools stand in unless the GPU in use is the target."""
        stand_in = toolchain.xla_compile([str(_PACKAGE.parent / "nvidia" / "cuda_nvcc")], target)
        return None if self.compiles_on_gpu(target) else stand_in

    def join(self, peers: Peers) -> str | None:
        """Join a MultiWorkerMirroredStrategy, over NCCL on GPUs and over a ring on the CPU."""
        workers = [f"127.0.0.1:{port}" for port in peers.ports]
        task = {"type": "worker", "index": peers.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        kinds = tf.distribute.experimental.CommunicationImplementation
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=kinds.NCCL if self.device == "gpu" else kinds.RING
        )
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        return None

    def all_reduce(self, array: Array) -> Computed:
        def on_replica() -> Array:
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(array))

        total = tf.function(lambda: self._strategy.run(on_replica), autograph=False)()
        return _computed(self._strategy.experimental_local_results(total))


def _logits(weights: Sequence[Array], x: Array) -> Array:
    """Return the network's outputs for channels-first images."""
    x = tf.transpose(x, _axes(4))
    for filters in weights[:2]:
        x = _apply(network.CONV, x, tf.transpose(filters, _axes(4, is_filter=True)))
        x = tf.nn.relu(_apply(network.POOL, x))
    return tf.reshape(tf.transpose(x, [0, 3, 1, 2]), (-1, network.FEATURES)) @ weights[2]


def _step(weights: Sequence[Array], velocities: Sequence[Array], images: Array, labels: Array) -> tuple[Array, ...]:
    """Return a batch's loss, and the weights and the velocities after one step of training on it."""
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, _logits(weights, images)))
    return (loss, *network.descend(weights, velocities, tape.gradient(loss, weights)))


class _Trainer(Trainer):
    """The suite's network, with its training step traced by `tf.function`."""

    def __init__(self, adapter: TensorFlow, weights: Sequence[Array]) -> None:
        self._place = adapter.place
        with self._place():
            self._weights = [tf.identity(weight * 1) for weight in weights]
            self._velocities = [tf.identity(weight * 0) for weight in weights]
        self._step = tf.function(_step, autograph=False)

    def step(self, images: Array, labels: Array) -> float:
        with self._place():
            outputs = self._step(self._weights, self._velocities, tf.constant(images), tf.constant(labels))
        loss, self._weights, self._velocities = outputs
        return float(loss)

    def logits(self, images: Array) -> Computed:
        with self._place():
            return _computed([_logits(self._weights, tf.constant(images))])
