"""Gives tensors their buffers. An intermediate's buffer is used again once its last reader has run."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bnlab.codegen.expr import Size
from bnlab.codegen.operators.work import Tensor
from bnlab.codegen.program import Buffer
from bnlab.dtypes import DType


class Memory:
    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], padding: int) -> None:
        """Constants end in `padding` zeros, so that a vector load may run past their last value."""
        self._padding = padding
        self.inputs = tuple(Buffer(f"input{i}", x.dtype, x.size, "input") for i, x in enumerate(inputs))
        self.outputs = tuple(Buffer(f"output{i}", y.dtype, y.size, "output") for i, y in enumerate(outputs))
        owners = (tensor.memory for tensor in (*inputs, *outputs))
        self._buffers = dict(zip(owners, (*self.inputs, *self.outputs), strict=True))
        self._free: dict[tuple[DType, Size], list[Buffer]] = defaultdict(list)
        self._made = 0

    def __getitem__(self, tensor: Tensor) -> Buffer:
        owner = tensor.memory
        if owner not in self._buffers:
            if owner.value is not None:
                self._buffers[owner] = self.constant("constant", owner.value)
            elif free := self._free[owner.dtype, owner.size]:
                self._buffers[owner] = free.pop()
            else:
                self._buffers[owner] = Buffer(self._name("tensor"), owner.dtype, owner.size, "scratch")
        return self._buffers[owner]

    def constant(self, kind: str, data: np.ndarray) -> Buffer:
        flat = np.concatenate([data.reshape(-1), np.zeros(self._padding, data.dtype)])
        return Buffer(self._name(kind), flat.dtype, flat.size, "constant", flat)

    def release(self, tensor: Tensor) -> None:
        buffer = self._buffers.get(tensor)
        if buffer and buffer.role == "scratch":
            self._free[tensor.dtype, tensor.size].append(self._buffers.pop(tensor))

    def _name(self, kind: str) -> str:
        self._made += 1
        return f"{kind}{self._made}"
