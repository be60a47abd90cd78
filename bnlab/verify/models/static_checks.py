"""Findings that need no inputs: a node's mode, attributes, shapes and stored parameters."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.codegen.constants import Constants
from bnlab.dtypes import Array
from bnlab.errors import ModelError
from bnlab.folding.lowered import Lowered, really, takes_batch_mean
from bnlab.graph import batchnorm
from bnlab.graph.nodes import has_reference, is_op
from bnlab.graph.shape_inference import Inferred
from bnlab.verify.models.report import Finding, Layer

FLOAT16_MAX = float(np.finfo(np.float16).max)
KEEP_WIDE = "Keep BatchNorm's parameters and arithmetic in float32, or use bfloat16."
_REESTIMATE = "Estimate the statistics again with bnlab.recalibrate, on finite data and in float32."
_PLACEHOLDER = (
    "If the source normalised by the batch (training mode), convert it again in inference mode, with its "
    "moving statistics. Otherwise estimate them, with bnlab.recalibrate."
)
_DEAD_SCALE = 1e-6  # of the layer's largest scale, or of 1 if that is less
_DEAD_SIGMAS = 6
_CONSTANT = 1e-4  # of eps: a channel with less variance moves by under 1% of its scale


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
    layer.really = really(node, spec.mode == "train", inferred, constants)
    if layer.really:
        yield layer.finding(
            "note",
            "other_norm",
            f"It is really {layer.really}, written as a BN over a batch of one: it uses the statistics of "
            "that batch, which are each sample's own.",
            "That is as meant in eval mode too. Neither fold it nor switch it to inference mode.",
        )
    elif spec.mode == "train":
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
    if "mean" not in found and takes_batch_mean(node) and not layer.really:
        yield layer.finding(
            "note",
            "batch_statistics",
            "Its mean is computed from the batch, as track_running_stats=False does even in eval mode.",
            "Track running statistics if a sample's result must not depend on its batch.",
        )
    yield from parameter_findings(layer, node, layer.values)


def examine_lowered(layer: Layer, lowered: Lowered, inferred: Inferred) -> Iterator[Finding]:
    """The same for a BN that was lowered to arithmetic, whose constants may no longer show the statistics."""
    dtype = inferred.dtype(lowered.x)
    layer.form, layer.mode, layer.eps = lowered.operators, "inference", lowered.eps
    layer.meaning = f"the lowered form {lowered.operators}"
    layer.dtype, layer.shape = None if dtype is None else dtype.name, inferred.dims(lowered.x)
    layer.values = lowered.values | {"gain": lowered.gain, "offset": lowered.offset}
    layer.parameter_shapes = {"gain": lowered.gain.shape, "offset": lowered.offset.shape}
    found = parameter_findings(layer, lowered.nodes[-1], lowered.values) if lowered.values else []
    yield from found
    bad = ~(np.isfinite(lowered.gain) & np.isfinite(lowered.offset))
    if bad.any() and all(finding.severity != "error" for finding in found):
        message = "Its factor or its offset is non-finite (NaN or infinite) in {}."
        remedy = "Repair the statistics in the source model, and convert it again."
        yield layer.finding("error", "non_finite", message, remedy, bad)


def uniform_statistics(instances: Mapping[ir.Node, Layer]) -> Iterator[Finding]:
    """Layers whose scale and bias were trained, while one mean and one variance serve all channels."""
    stored = {
        node: layer
        for node, layer in instances.items()
        if layer.mode == "inference" and layer.values.keys() >= set(batchnorm.PARAMETERS)
    }
    others_are_real = any(_vary(layer, ["mean", "var"]) for layer in stored.values())
    for node, layer in stored.items():
        if not _vary(layer, ["scale", "bias"]) or _vary(layer, ["mean"]) or _vary(layer, ["var"]):
            continue
        mean, var, eps = layer.values["mean"][0], layer.values["var"][0], layer.eps or 0
        follows_norm = batchnorm.is_batch_norm(x.producer() if (x := node.inputs[0]) else None)
        if not 0 < var < np.inf or follows_norm or (mean == 0 and abs(var + eps - 1) <= eps / 2):
            continue  # it has another finding, or is how converters write a plain scale and bias
        initial = (mean, var) == (0, 1)
        yield layer.finding(
            "note" if initial and not others_are_real else "error",
            "placeholder_statistics",
            f"Every channel has mean {mean:g} and variance {var:g}{', the initial values,' * initial} though "
            "the scale and bias vary. These are placeholders, unless the scale and bias absorbed the "
            "statistics.",
            "Load the statistics with the weights, or estimate them with bnlab.recalibrate.",
        )


def _vary(layer: Layer, roles: Sequence[str]) -> bool:
    return all((layer.values[role] != layer.values[role][:1]).any() for role in roles)


def parameter_findings(layer: Layer, node: ir.Node | None, values: Mapping[str, Array]) -> list[Finding]:
    """`values` holds those parameters that are known, flat and in float64."""
    assert layer.eps is not None
    var = values.get("var", np.empty(0))
    is_read = node is None or layer.mode != "train"
    if is_read and var.size and not var.any() and (var.size > 1 or not values.get("mean", var).any()):
        what = "mean and variance are" if "mean" in values and not values["mean"].any() else "variance is"
        message = f"The stored {what} all zero: the statistics are missing, and these are placeholders."
        return [layer.finding("error", "placeholder_statistics", message, _PLACEHOLDER)]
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
            elif role in ("mean", "var"):
                message += (
                    " One bad batch does that for good, such as one that overflows under float16 autocast."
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


def _degenerate(
    layer: Layer, node: ir.Node | None, values: Mapping[str, Array], eps: float
) -> Iterator[Finding]:
    var = values.get("var", np.empty(0))
    size = np.abs(values.get("scale", np.ones_like(var)))
    dead = size <= _DEAD_SCALE * min(size.max(initial=0, where=np.isfinite(size)), 1)
    if var.size and (low := (var >= 0) & (var < max(eps, 1e-12)) & (var + eps > 0) & ~dead).any():
        message = (
            f"The variance is near zero in {{}}, down to {var[low].min():.3g}, against an eps of {eps:.3g}."
        )
        if varying := int((var[low] > _CONSTANT * eps).sum()):
            remedy = (
                f"eps sets most of the divisor in {varying} that still vary: keep it exact when you "
                "port the model."
            )
        else:
            remedy = (
                "Their input was constant in training. While it stays so, they give their bias, and "
                "can be pruned."
            )
        yield layer.finding("note", "near_zero_variance", message, remedy, low)
    if dead.any():
        message = "The scale is zero, or nearly, in {}: a dead channel gives its bias whatever the input."
        yield layer.finding("note", "dead_channels", message, "Such channels can be pruned.", dead)
    readers = node.outputs[0].consumers() if node and "scale" in values else ()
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
