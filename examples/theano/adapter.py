"""Theano 1.0 with its pygpu back end."""

from __future__ import annotations

import os
import re
from typing import Any, Sequence

from smoke.recipe import Adapter, Array, Computed, Failed, Op, Trainer, network


def import_theano(device: str) -> Any:
    """A GPU run takes the image's own setting, so that a lost one fails."""
    os.environ.pop("THEANO_GPU_IS_ALREADY_ACTIVE", None)  # meant for forks, and this is a new process
    if device == "cpu":
        os.environ["THEANO_FLAGS"] = os.environ.get("THEANO_FLAGS", "") + ",device=cpu"
    import theano
    import theano.tensor.signal.pool

    return theano


def operations(function: Any) -> list[str]:
    """Return the names of a compiled function's operations, with those inside its loops."""
    ops = [node.op for node in function.maker.fgraph.toposort()]
    inner = [name for op in ops if hasattr(getattr(op, "fn", None), "maker") for name in operations(op.fn)]
    return [type(op).__name__ for op in ops] + inner


def devices(function: Any) -> list[str]:
    """Theano goes on with the CPU where it can't use the GPU. The compiled graph tells which it took."""
    heavy = [name for name in operations(function) if re.search("Conv|Corr|Pool|Dot|Gemm", name)]
    return ["gpu" if name.startswith("Gpu") else "cpu" for name in heavy]


class Theano(Adapter):
    def __init__(self, plan: Any) -> None:
        super().__init__(plan)
        self.theano = import_theano(self.device)

    def release(self) -> str:
        return str(self.theano.__version__)

    def apply(self, op: Op, *inputs: Array) -> Array:
        tensor, stride = self.theano.tensor, (op.stride, op.stride)
        if op.kind == "conv":
            return tensor.nnet.conv2d(*inputs, border_mode=op.padding, subsample=stride, filter_flip=False)
        if op.kind == "matmul":
            return tensor.dot(*inputs)
        mode = "max" if op.kind == "max_pool" else "average_inc_pad"
        return tensor.signal.pool.pool_2d(*inputs, (op.window, op.window), True, stride, mode=mode)

    def compile(self, op: Op, arrays: Sequence[Array], index: int = 0) -> Any:
        variables = [self.theano.tensor.TensorType("float32", [False] * array.ndim)() for array in arrays]
        cotangent, *inputs = variables
        if index:
            context = f"gpu{index}"
            self.theano.gpuarray.init_dev(f"cuda{index}", context)
            cotangent, *inputs = (variable.transfer(context) for variable in variables)
        result = self.apply(op, *inputs)
        gradients = self.theano.grad(None, inputs, known_grads={result: cotangent})
        outputs = [output.transfer("cpu") for output in (result, *gradients)]
        return self.theano.function(variables, outputs, allow_input_downcast=True)

    def run(
        self,
        op: Op,
        inputs: Sequence[Array],
        cotangent: Array,
        dtype: str = "float32",
        compiled: bool = False,
        index: int = 0,
    ) -> Computed:
        function = self.compile(op, [cotangent, *inputs], index)
        arrays = function(cotangent, *inputs)
        return Computed(arrays, devices(function), str(arrays[0].dtype))

    def cudnn_calls(self, op: Op, inputs: Sequence[Array], cotangent: Array) -> list[str]:
        return [name for name in operations(self.compile(op, [cotangent, *inputs])) if name.startswith("GpuDnnConv")]

    def compile_kernel(self, target: str) -> str | None:
        import pygpu  # noqa: F401 (Theano hides why it can't)
        from theano.gpuarray import dnn

        if not dnn.dnn_present():  # compiles and links a program against cudnn.h
            raise Failed(f"This image can't use cuDNN: {dnn.dnn_present.msg}")
        dnn.version()  # builds and runs an operation that holds the header against the library
        self.compile_with_nvrtc(target)
        return "NVRTC called directly, as pygpu compiles only for a GPU; Theano itself compiled and linked with cuDNN"

    def trainer(self, weights: Sequence[Array]) -> Trainer:
        return _Trainer(self, weights)


class _Trainer(Trainer):
    def __init__(self, adapter: Theano, initial: Sequence[Array]) -> None:
        theano, tensor = adapter.theano, adapter.theano.tensor
        weights, velocities = ([theano.shared(weight * scale) for weight in initial] for scale in (1, 0))
        x = images = tensor.ftensor4()
        labels = tensor.fmatrix()
        for filters in weights[:2]:
            x = tensor.nnet.relu(adapter.apply(network.POOL, adapter.apply(network.CONV, x, filters)))
        logits = tensor.dot(x.flatten(2), weights[2])
        loss = -(tensor.nnet.logsoftmax(logits) * labels).sum(axis=1).mean()
        moved = network.descend(weights, velocities, theano.grad(loss, weights))
        updates = list(zip([*weights, *velocities], [*moved[0], *moved[1]]))
        self._step = theano.function([images, labels], loss, updates=updates)
        self._logits = theano.function([images], logits)

    def step(self, images: Array, labels: Array) -> float:
        return float(self._step(images, labels))

    def logits(self, images: Array) -> Computed:
        return Computed([self._logits(images)], devices(self._step) + devices(self._logits))
