"""The errors that `audit` and `export` allow in a layer of a model, and in a whole network."""

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from bnlab.dtypes import FLOAT32, FLOAT64, FLOATS, DType, compute_type
from bnlab.magnitudes import scale_of
from bnlab.verify.comparing.difference import Array
from bnlab.verify.tolerance.from_outputs import LIMITS

# One BN node, against float64 on the same input.
KERNEL_EPSILONS = 32  # of a channel's largest term
PEER_FACTOR = 16  # times a kernel's bound, before onnxruntime's error gets a note

# A BN node, against the module's layer. Activations are judged relative to the tensor's largest value.
ACTIVATION_RTOL = 1e-4  # how far two right float32 engines may drift apart
ACTIVATION_EPSILONS = 16  # the same for 16-bit types
LAYER_OUTPUT_FACTOR = 4  # a layer may amplify its input's error by this much
PARAMETER_RTOL = 1e-6  # ONNX stores eps, and most parameters, as float32
HALF_PARAMETER_ATOL = 1e-7  # tiny values underflow in 16 bits

# A network's outputs, where the module's own rounding error is measured.
HALF_ERROR_FACTOR = 4  # times the module's error in 16 bits, against its float32 run
HALF_ERROR_LIMIT = 0.1  # a larger mean relative error is not rounding
SENSITIVITY_RUNS = 6  # with perturbed inputs and weights
SENSITIVITY_EPSILONS = 2  # the perturbation's relative standard deviation
SENSITIVITY_FACTOR = 8  # times the largest change in an output over those runs


def working_dtype(dtypes: Iterable[DType]) -> DType:
    """The coarsest float type. ONNX stores eps as float32, so no model is more exact than that."""
    present = {FLOAT32, *dtypes}
    return next(dtype for dtype in LIMITS if dtype in present)


def kernel_bound(dtype: DType, largest: Array, bias: Array) -> Array:
    """For each channel, given its largest |y|: the arithmetic's error, plus one rounding to `dtype`."""
    output, compute = ml_dtypes.finfo(dtype), np.finfo(compute_type(dtype))
    terms = largest + np.abs(np.nan_to_num(bias))
    return KERNEL_EPSILONS * float(compute.eps) * terms + float(output.eps) * largest + float(output.tiny)


def peer_bound(kernel_bounds: Array) -> Array:
    return np.asarray(PEER_FACTOR * np.maximum(kernel_bounds, np.median(kernel_bounds)))


def activation_rtol(dtype: DType) -> float:
    return max(ACTIVATION_RTOL, ACTIVATION_EPSILONS * float(ml_dtypes.finfo(dtype).eps))


def same_parameter(a: Array, b: Array, dtype: DType) -> bool:
    """Whether a node and a module hold the same values, in a model whose activations are of `dtype`."""
    half = dtype.itemsize == 2
    rtol, atol = (float(ml_dtypes.finfo(dtype).eps), HALF_PARAMETER_ATOL) if half else (PARAMETER_RTOL, 0)
    return a.shape == b.shape and np.allclose(a, b, rtol=rtol, atol=atol, equal_nan=True)


def half_bound(actual: Array, narrow: Array, wide: Array) -> Array | None:
    """A bound from the module's runs in 16 bits and in float32. None if `actual` errs more on average."""
    exact = wide.astype(FLOAT64)
    scale = scale_of(exact)
    with np.errstate(all="ignore"):
        errors, own = (np.abs(y.astype(FLOAT64) - exact) / scale for y in (actual, narrow))
    if not errors.mean() <= HALF_ERROR_FACTOR * own.mean() <= HALF_ERROR_FACTOR * HALF_ERROR_LIMIT:
        return None
    return np.asarray(HALF_ERROR_FACTOR * own.max() * scale)


def sensitivity_bound(expected: Array, moved: Array) -> Array:
    """The extra error allowed in an output that `moved` this far when inputs and weights were perturbed."""
    if expected.dtype in FLOATS and moved.any():  # a few runs may leave one element unchanged by chance
        scale = scale_of(expected.astype(FLOAT64))
        moved = moved + scale * np.median(moved[moved > 0] / scale[moved > 0])
    return SENSITIVITY_FACTOR * moved
