"""The four floating-point types, and their names in generated code."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bnlab.errors import InputError

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

C_NAMES = {FLOAT32: "float", FLOAT64: "double", FLOAT16: "__half", BFLOAT16: "__nv_bfloat16"}
SHORT_NAMES = {FLOAT32: "f32", FLOAT64: "f64", FLOAT16: "f16", BFLOAT16: "bf16"}
FLOATS = tuple(C_NAMES)


def require_float(dtype: DType, what: str) -> DType:
    """Return `dtype` if kernels can work on it; `what` names the array in the error."""
    if dtype not in C_NAMES:
        raise InputError(
            f"{what} has dtype {dtype}, but bnlab works on float32, float64, float16 and bfloat16. "
            "Convert it first, for example to float32."
        )
    return dtype


def compute_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: halves are widened to float32."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32
