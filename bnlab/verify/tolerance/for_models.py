"""The errors that `audit`, `diff` and `export` allow in a layer of a model, and in a whole network."""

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

# A layer of one model against another's, on the same input: root-mean-square errors in each channel.
LAYER_EPSILONS = {2: 2, 4: 64}  # of the channel's scale, by the size of the type
SMALL_CHANNEL = 1 / 4  # of the median channel's size, which counts towards each one's scale
CURVE_EPSILONS = 4  # absolute, in float32: activations subtract from 1
DISTURBANCE_EPSILONS = {2: 1 / 2, 4: 16}  # how far each step's inputs are moved, to measure a sensitivity
LAYER_SENSITIVITY_RUNS = 4  # if channels have few values, and else one
LAYER_SENSITIVITY_FACTOR = 3  # times a channel's change in those runs
OUTPUT_SENSITIVITY_FACTOR = 8  # the same for each element of a network's outputs
ELEMENT_FACTOR = 4  # an element's error, against its channel's root mean square
CAUSE_FACTOR = 4  # times a layer's limit: how near an experiment must come to the wrong values
CAUSE_REMAINDER = 0.5  # of the layer's error, which it may leave at most
EPS_RTOL = 0.01  # a file may hold eps in 16 bits
GAIN_EPSILONS = 8  # of float32: how far a fold's gains must be off, to be read as another eps
GAIN_REMAINDER = 0.2  # of that, which this eps may leave unexplained
GROSS_ERROR = 0.05  # no fault this large leaves a network's outputs as they were

# An export's outputs, where the module's own rounding error is measured.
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


def channel_scale(sizes: Array) -> Array:
    """From each channel's root mean square. A large one hides no other, and a dead one is no alarm."""
    live = sizes[sizes > 0]
    return np.asarray(sizes + SMALL_CHANNEL * (np.median(live) if live.size else np.finfo(FLOAT32).tiny))


def layer_bound(dtype: DType, scale: Array, curved: bool) -> Array:
    """For each channel. A `curved` layer computes a function such as a sigmoid."""
    info = ml_dtypes.finfo(dtype)
    floor = float(info.smallest_subnormal) + curved * CURVE_EPSILONS * float(np.finfo(FLOAT32).eps)
    return LAYER_EPSILONS[dtype.itemsize] * float(info.eps) * scale + floor


def disturbance(dtype: DType) -> float:
    return DISTURBANCE_EPSILONS[dtype.itemsize] * float(ml_dtypes.finfo(dtype).eps)


def sensitivity_bound(expected: Array, moved: Array) -> Array:
    """The extra error allowed in an output that `moved` this far when inputs and weights were perturbed."""
    if expected.dtype in FLOATS and moved.any():  # a few runs may leave one element unchanged by chance
        scale = scale_of(expected.astype(FLOAT64))
        moved = moved + scale * np.median(moved[moved > 0] / scale[moved > 0])
    return SENSITIVITY_FACTOR * moved
