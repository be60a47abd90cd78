"""Constants, shapes and casts."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from bnlab.codegen.operators.layout import expand
from bnlab.codegen.operators.trace import Trace, Unsupported, operator
from bnlab.codegen.operators.work import Map, Operand, Tensor, known
from bnlab.dtypes import DType

_CONSTANT_TYPES = {"value": None, "value_float": np.float32, "value_int": np.int64, "value_string": np.bytes_}


@operator("Constant")
def constant(t: Trace, **forms: Any) -> Tensor:
    """The attribute's name gives the type, and a list has it in the plural."""
    t.require(len(forms) == 1, "it needs exactly one attribute")
    ((form, value),) = forms.items()
    return known(np.asarray(value, _CONSTANT_TYPES[form.removesuffix("s")]))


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
    if to.kind == "O" or x.dtype.kind == "O":
        raise Unsupported("it casts strings")
    in_numpy = partial(_to_float8, to, bool(saturate), round_mode) if "float8" in to.name else np.asarray
    return t.add(Map(t.node, (Operand.over(x, x.shape),), Tensor(x.shape, to), "{0}", in_numpy))


def _to_float8(to: DType, saturate: bool, round_mode: str, x: np.ndarray) -> np.ndarray:
    from onnx.numpy_helper import saturate_cast, to_float8e8m0  # `batch_norm` starts without onnx

    if to == ml_dtypes.float8_e8m0fnu:
        return to_float8e8m0(x, saturate, round_mode)
    wide = x.astype(np.float64)  # a narrow type may not hold the limits
    return saturate_cast(wide, to) if saturate else wide


@operator("CastLike")
def cast_like(t: Trace, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(t, x, to=like.dtype, saturate=saturate, round_mode=round_mode)
