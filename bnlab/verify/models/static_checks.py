"""Findings that need no inputs: a node's mode, attributes, shapes and stored parameters."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.codegen.constants import Constants
from bnlab.dtypes import Array
from bnlab.errors import ModelError
from bnlab.graph import batchnorm
from bnlab.graph.nodes import has_reference, is_op
from bnlab.graph.shape_inference import Inferred
from bnlab.verify.models.report import Finding, Layer

FLOAT16_MAX = float(np.finfo(np.float16).max)
KEEP_WIDE = "Keep BatchNorm's parameters and arithmetic in float32, or use bfloat16."
_REESTIMATE = "Reset the running statistics and estimate them again on finite data, in float32."
_DEAD_SCALE = 1e-6  # of the layer's largest scale, or of 1 if that is less
_DEAD_SIGMAS = 6


def examine(layer: Layer, node: ir.Node, inferred: Inferred, constants: Constants) -> Iterator[Finding]:
    """Fill in `layer` from the node, and yield what is wrong with it."""
    if has_reference(node):  # in a function that nothing calls
        return
    try:
        spec = batchnorm.parse(node, layer.opset)
        layer.meaning, layer.mode, layer.eps, layer.momentum = (
            spec.meaning,
            spec.mode,
            spec.eps,
            spec.momentum,
        )
        dtype = inferred.dtype(node.inputs[0])
        layer.dtype, layer.shape = None if dtype is None else dtype.name, inferred.dims(node.inputs[0])
        found = {}
        for role, value in zip(batchnorm.PARAMETERS, node.inputs[1:], strict=True):
            if (array := constants.get(value)) is not None:
                found[role] = array
            layer.parameter_shapes[role] = inferred.dims(value) if array is None else array.shape
        per_element = spec.per_element(layer.shape, list(layer.parameter_shapes.values()))
    except ModelError as error:
        yield layer.finding("error", "malformed", str(error), "")
        return
    layer.values = {role: array.astype(np.float64).ravel() for role, array in found.items()}
    if spec.mode == "train":
        yield layer.finding(
            "error",
            "training_mode",
            f"Training mode was left on ({spec.meaning}), so each result depends on the rest of its batch.",
            "Call module.eval() and export again.",
        )
    if not spec.spatial and not per_element and len(layer.shape or "any") > 2:
        yield layer.finding(
            "note",
            "spatial",
            "spatial=0 asks for parameters per element, but these are per channel, and bnlab reads them so.",
            "Set spatial=1, since other engines refuse this node.",
        )
    if "mean" not in found and _is_batch_mean(node.inputs[3]):
        yield layer.finding(
            "note",
            "batch_statistics",
            "Its mean is computed from the batch, as track_running_stats=False does even in eval mode.",
            "Track running statistics if a sample's result must not depend on its batch.",
        )
    yield from parameter_findings(layer, node, layer.values)


def parameter_findings(layer: Layer, node: ir.Node, values: Mapping[str, Array]) -> list[Finding]:
    """`values` holds those parameters that are known, flat and in float64."""
    assert layer.eps is not None
    with np.errstate(all="ignore"):
        return [
            *_impossible(layer, values, layer.eps),
            *_degenerate(layer, node, values, layer.eps),
            *_half_range(layer, values, layer.eps),
        ]


def _impossible(layer: Layer, values: Mapping[str, Array], eps: float) -> Iterator[Finding]:
    if not 0 <= eps < np.inf:
        yield layer.finding("error", "epsilon", f"eps is {eps:g}.", "Use a small positive eps, such as 1e-5.")
    for role, array in values.items():
        if (bad := ~np.isfinite(array)).any():
            name = "variance" if role == "var" else role
            message = f"The {name} is non-finite (NaN or infinite) in {{}}."
            if layer.dtype == "float16" and np.isinf(array).any():
                message += (
                    f" That is how an overflow in float16 looks, whose largest value is {FLOAT16_MAX:g}."
                )
            remedy = (
                _REESTIMATE if role in ("mean", "var") else "Go back to a checkpoint with finite weights."
            )
            yield layer.finding("error", "non_finite", message, remedy, bad)
    var = values.get("var", np.empty(0))
    if (bad := var < 0).any():
        message = f"The variance is negative in {{}}, down to {var[bad].min():.3g}."
        remedy = f"Check that the mean and the variance are not swapped. {_REESTIMATE}"
        yield layer.finding("error", "negative_variance", message, remedy, bad)
    if eps == 0 and (bad := var == 0).any():
        message = "Both the variance and eps are zero in {}, which divides by zero."
        yield layer.finding("error", "zero_variance", message, "Use a positive eps, such as 1e-5.", bad)


def _degenerate(layer: Layer, node: ir.Node, values: Mapping[str, Array], eps: float) -> Iterator[Finding]:
    var = values.get("var", np.empty(0))
    if (low := (var >= 0) & (var < max(eps, 1e-12)) & (var + eps > 0)).any():
        yield layer.finding(
            "note",
            "near_zero_variance",
            f"The variance is near zero in {{}}, down to {var[low].min():.3g}, against an eps of {eps:.3g}.",
            "eps decides the result there: keep it exact when you port the model, or prune these channels.",
            low,
        )
    if "scale" not in values:
        return
    size = np.abs(values["scale"])
    if (dead := size <= _DEAD_SCALE * min(size.max(initial=0, where=np.isfinite(size)), 1)).any():
        message = "The scale is zero, or nearly, in {}: a dead channel gives its bias whatever the input."
        yield layer.finding("note", "dead_channels", message, "Such channels can be pruned.", dead)
    readers = node.outputs[0].consumers()
    if "bias" in values and readers and all(is_op(reader, "Relu") for reader in readers):
        shut = ~dead & (values["bias"] + _DEAD_SIGMAS * size < 0)
        if shut.any():
            message = f"The Relu after it leaves {{}} dead, since bias < -{_DEAD_SIGMAS} * |scale|."
            yield layer.finding("note", "dead_channels", message, "Such channels can be pruned.", shut)


def _half_range(layer: Layer, values: Mapping[str, Array], eps: float) -> Iterator[Finding]:
    terms: dict[str, Any] = dict(values)
    if "scale" in values and "var" in values:
        terms["scale / sqrt(var + eps)"] = gain = batchnorm.gain(values["scale"], values["var"], eps)
        terms["mean * scale / sqrt(var + eps)"] = gain * values.get("mean", 0)
    for what, array in terms.items():
        if (over := np.isfinite(array) & (np.abs(array) > FLOAT16_MAX)).any():
            message = (
                f"{what} would overflow in float16: it reaches {np.abs(array[over]).max():.3g}, in {{}}."
            )
            yield layer.finding("note", "float16_overflow", message, KEEP_WIDE, over)
            break
    total = values.get("var", np.empty(0)) + eps
    if (lost := (total > 0) & (total.astype(np.float16) == 0)).any():
        message = "var + eps would be 0 in float16 in {}, so the result would overflow."
        yield layer.finding("note", "float16_overflow", message, KEEP_WIDE, lost)


def _is_batch_mean(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None:
        if not is_op(node, "Reshape", "Squeeze", "Identity", "Cast", "CastLike"):
            return is_op(node, "ReduceMean")
        value = node.inputs[0]
    return False
