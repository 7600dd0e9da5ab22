"""The least that an adapter has."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from smoke.recipe import Adapter, Array, Computed, Op


class Plain(Adapter):
    def release(self) -> str:
        return str(np.__version__)

    def run(
        self,
        op: Op,
        inputs: Sequence[Array],
        cotangent: Array,
        dtype: str = "float32",
        compiled: bool = False,
        index: int = 0,
    ) -> Computed:
        a, b, dy = (array.astype(dtype) for array in (*inputs, cotangent))  # op.kind is "matmul", its one check
        result = a @ b
        return Computed([result, dy @ b.T, a.T @ dy], ["cpu"], str(result.dtype))
