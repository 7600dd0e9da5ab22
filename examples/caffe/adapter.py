"""Caffe 1.0 in CPU mode."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Callable, Sequence

import caffe
import numpy as np
from caffe import layers, params

from smoke.recipe import Adapter, Array, Computed, Op, Trainer, network


def layer(op: Op, x: Any, filters: Array = None) -> Any:
    if op.kind == "conv":
        count, _, height, width = filters.shape
        shape = {"num_output": count, "kernel_h": height, "kernel_w": width}
        return layers.Convolution(x, **shape, pad=op.padding, stride=op.stride, bias_term=False)
    pool = params.Pooling.MAX if op.kind == "max_pool" else params.Pooling.AVE
    return layers.Pooling(x, pool=pool, kernel_size=op.window, stride=op.stride)


def from_text(make: Callable[[str], Any], text: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)
        return make(str(Path(folder, "text")))


class Caffe(Adapter):
    def __init__(self, plan: Any) -> None:
        super().__init__(plan)
        caffe.set_mode_cpu()

    def release(self) -> str:
        return str(caffe.__version__)

    def run(
        self,
        op: Op,
        inputs: Sequence[Array],
        cotangent: Array,
        dtype: str = "float32",
        compiled: bool = False,
        index: int = 0,
    ) -> Computed:
        whole, *filters = inputs
        # Caffe pools a window that hangs over the edge, which the reference doesn't. So it gets only whole ones.
        height, width = (size - (size - op.window) % op.stride for size in whole.shape[2:])
        x, spec = whole[..., :height, :width], caffe.NetSpec()
        spec.x = layers.Input(shape={"dim": list(x.shape)})
        spec.y = layer(op, spec.x, *filters)
        net = from_text(lambda path: caffe.Net(path, caffe.TRAIN), f"force_backward: true\n{spec.to_proto()}")
        weights = list(net.params.get("y", ()))
        for weight, values in zip(weights, filters):
            weight.data[...] = values
        result, gradient = net.forward(x=x)["y"].copy(), np.zeros(whole.shape, np.float32)
        gradient[..., :height, :width] = net.backward(y=cotangent)["x"]
        return Computed([result, gradient, *(weight.diff.copy() for weight in weights)], ["cpu"], str(result.dtype))

    def trainer(self, weights: Sequence[Array]) -> Trainer:
        return _Trainer(weights)


class _Trainer(Trainer):
    def __init__(self, weights: Sequence[Array]) -> None:
        spec = caffe.NetSpec()
        spec.images, spec.labels = layers.Input(shape=[{"dim": [1, 3, 32, 32]}, {"dim": [1]}], ntop=2)
        x = spec.images
        for filters in weights[:2]:
            x = layers.ReLU(layer(network.POOL, layer(network.CONV, x, filters)))
        spec.logits = layers.InnerProduct(x, num_output=network.CLASSES, bias_term=False)
        spec.loss = layers.SoftmaxWithLoss(spec.logits, spec.labels)
        settings = f'base_lr: {network.LEARNING_RATE} momentum: {network.MOMENTUM} lr_policy: "fixed"'
        self._solver = from_text(caffe.SGDSolver, f"{settings} net_param {{ {spec.to_proto()} }}")
        self._net = self._solver.net
        for (blob,), values in zip(self._net.params.values(), [*weights[:2], weights[2].T]):
            blob.data[...] = values

    def _feed(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            self._net.blobs[name].reshape(*array.shape)
            self._net.blobs[name].data[...] = array

    def step(self, images: Array, labels: Array) -> float:
        self._feed(images=images, labels=labels.argmax(axis=1))
        self._solver.step(1)
        return float(self._net.blobs["loss"].data)

    def logits(self, images: Array) -> Computed:
        self._feed(images=images, labels=np.zeros(len(images)))
        self._net.forward()
        return Computed([self._net.blobs["logits"].data.copy()], ["cpu"])
