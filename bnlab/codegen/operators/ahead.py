"""Shape arithmetic and casts. Nodes whose inputs are all constant never get here: the tracer folds them."""

import numpy as np

from bnlab.codegen.operators.layout import expand
from bnlab.codegen.operators.trace import Trace, numbers_of, operator
from bnlab.codegen.operators.work import Map, Operand, Tensor, known
from bnlab.dtypes import DType


@operator("Shape")
def shape(t: Trace, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return known(np.array(x.shape[start:end], object), np.dtype(np.int64))


@operator("ConstantOfShape")
def constant_of_shape(t: Trace, shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    return expand(t, known(np.zeros((), np.float32) if value is None else value.reshape(())), shape)


@operator("Cast")
def cast(t: Trace, x: Tensor, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if to == x.dtype:
        return x
    if x.value is None:
        return t.add(Map.copy(t.node, Operand.over(x, x.shape), Tensor(x.shape, to)))
    if to.kind in "iu" and to.itemsize >= 4 and x.value.dtype == object:
        return known(x.value, to)
    return known(numbers_of(x, "its input").astype(to))


@operator("CastLike")
def cast_like(t: Trace, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(t, x, to=like.dtype)
