"""Kernels work on floats, so a boolean is 0 or 1 in the type of the data around it, and fuses like data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bnlab.codegen.operators.work import Locate, Map, Operand, Tensor, Work, known
from bnlab.dtypes import FLOAT32, FLOAT64, FLOATS, DType


def as_numbers(work: Sequence[Work], outputs: Sequence[Tensor]) -> tuple[list[Work], list[Tensor]]:
    """The same work and outputs, with a tensor of floats in the place of each of booleans or indices."""
    numbers: dict[Tensor, Tensor] = {}
    result: list[Work] = []

    def computed(tensor: Tensor) -> Tensor:
        return numbers[tensor.memory].view(tensor.shape) if tensor.memory in numbers else tensor

    def read(item: Work, tensor: Tensor, dtype: DType) -> Tensor:
        if tensor.value is not None and tensor.dtype == np.bool_:
            return known(tensor.value.astype(dtype))
        tensor = computed(tensor)
        if isinstance(item, Map) or tensor.dtype == dtype:
            return tensor
        result.append(Map.copy(item.node, Operand.over(tensor, tensor.shape), Tensor(tensor.shape, dtype)))
        return result[-1].out

    for item in work:
        tensors = [item.out, *(operand.tensor for operand in item.operands)]
        if any(tensor.dtype == np.bool_ for tensor in tensors):
            dtype = next((each.dtype for each in map(computed, tensors) if each.dtype in FLOATS), FLOAT32)
            if item.out.dtype == np.bool_:
                numbers[item.out] = Tensor(item.out.shape, dtype)
                if isinstance(item, Map) and item.formula == "{0}" and not item.moves:  # a Cast
                    item = replace(item, formula="indicator<V>({0} != 0)", plain="{0} != 0")
            operands = tuple(replace(each, tensor=read(item, each.tensor, dtype)) for each in item.operands)
            item = replace(item, operands=operands, out=computed(item.out))
        if isinstance(item, Locate):  # a double holds any index exactly
            numbers[item.out] = Tensor(item.out.shape, FLOAT64)
            item = replace(item, out=computed(item.out))
        result.append(item)
    return result, [computed(tensor) for tensor in outputs]
