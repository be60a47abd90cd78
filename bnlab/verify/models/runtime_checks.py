"""Findings that need inputs: each top-level BN runs through the generated kernels on its real activations."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab import functional, reference
from bnlab.dtypes import FLOAT16, FLOATS, Array
from bnlab.errors import InputError, ModelError
from bnlab.graph import batchnorm
from bnlab.peers.any_engine import RunFailed, Unavailable
from bnlab.verify.models.activations import Activations
from bnlab.verify.models.report import Finding, Layer
from bnlab.verify.models.static_checks import FLOAT16_MAX, KEEP_WIDE, parameter_findings
from bnlab.verify.tolerance import for_models

_OUTLIER = 20  # standard deviations: with matching statistics, no channel is this far out


def run(
    activations: Activations, nodes: Mapping[ir.Node, Layer], backend: str, findings: list[Finding]
) -> None:
    """Check the nodes in turn, and add to `findings`."""
    for node, layer in nodes.items():
        try:
            with np.errstate(all="ignore"):
                _check(activations, node, layer, backend, findings)
        except Unavailable as error:
            findings.append(_not_run(layer, error))
        except (ModelError, InputError) as error:
            findings.append(layer.finding("error", "malformed", str(error), ""))
        activations.skip(node)


def _not_run(layer: Layer, error: Unavailable) -> Finding:
    if isinstance(error, RunFailed):
        message = f"The nodes before it fail on the given inputs: {error}"
        return layer.finding("error", "not_run", message, "Check the inputs' shapes and values.")
    cause = (
        f"onnxruntime can't load the nodes before it: {error}" if error.args else "its input is unavailable."
    )
    remedy = "To check it, cut the model after the node at fault, with onnx.utils.extract_model."
    return layer.finding("note", "not_run", f"It was not run, since {cause}", remedy)


def _check(
    activations: Activations, node: ir.Node, layer: Layer, backend: str, findings: list[Finding]
) -> None:
    given, *parameters = activations.arguments(node)
    spec = batchnorm.parse(node, layer.opset)
    per_element = spec.per_element(given.shape, [parameter.shape for parameter in parameters])
    if any(array.dtype not in FLOATS for array in (given, *parameters)):
        raise ModelError("Its input or a parameter is not of a floating-point type. Cast it to float32.")
    layer.shape, layer.dtype = given.shape, given.dtype.name
    flat = [np.ascontiguousarray(parameter).ravel() for parameter in parameters]
    inner = 1 if per_element else int(np.prod(given.shape[2:]))
    x = given.reshape(len(given), flat[0].size, inner)
    values = {role: p.astype(np.float64) for role, p in zip(batchnorm.PARAMETERS, flat, strict=True)}
    findings += parameter_findings(layer, node, values)
    layer.values = values

    wide = x.astype(np.float64)
    if x.size:
        values["batch_mean"], values["batch_var"] = wide.mean(axis=(0, 2)), wide.var(axis=(0, 2))
    if spec.mode == "train":
        exact = reference.batch_norm_train(wide, *flat[:2], eps=spec.eps)[0]
    else:
        exact = reference.batch_norm(wide, *flat, eps=spec.eps)
    del wide
    rounded = exact.astype(x.dtype)
    theirs = None
    try:
        theirs = activations.result(node, rounded.reshape(given.shape)).reshape(x.shape)
    except Unavailable as error:
        message = f"onnxruntime can't run this node, so later nodes got the float64 result, rounded: {error}"
        findings.append(layer.finding("note", "onnxruntime", message, "Other engines may refuse it too."))
    if x.size:
        findings += _range_findings(layer, x, exact, rounded)
        if spec.mode == "inference":
            findings += _fit_findings(layer, spec.eps, x.size // x.shape[1])
        if 0 <= spec.eps < np.inf and (spec.mode == "inference" or x.size > x.shape[1]):
            findings += _accuracy_findings(
                layer, _ours(spec, x, flat, backend), theirs, exact, rounded, backend
            )


def _ours(spec: batchnorm.Spec, x: Array, parameters: list[Array], backend: str) -> Any:
    options: dict[str, Any] = {"eps": spec.eps, "backend": backend, "poison": True}
    if spec.mode == "train":
        return functional.batch_norm_train(x, *parameters[:2], **options)[0]
    return functional.batch_norm(x, *parameters, **options)


def _accuracy_findings(
    layer: Layer, ours: Array, theirs: Array | None, exact: Array, rounded: Array, backend: str
) -> Iterator[Finding]:
    finite = np.isfinite(rounded)  # the rest has its own finding, and no right answer
    largest = _largest(exact, finite)
    allowed = for_models.kernel_bound(ours.dtype, largest, layer.values["bias"])
    errors = _largest(ours - exact, finite)
    layer.error = float(errors.max() / (largest.max() or 1))
    if (wrong := ~(errors <= allowed)).any():
        message = f"The generated kernel on {backend} is off from float64 by {errors.max():.3g}, in {{}}."
        yield layer.finding(
            "error", "kernel_mismatch", message, "Report this fault in bnlab, with the model.", wrong
        )
    if theirs is not None:
        errors = _largest(theirs - exact, finite)
        layer.onnxruntime_error = float(errors.max() / (largest.max() or 1))
        if (wrong := ~(errors <= for_models.peer_bound(allowed))).any():
            message = f"onnxruntime is off from float64 by {errors.max():.3g}, in {{}}."
            remedy = "Its form x*a + b loses digits at a large mean: centre the input, or use bnlab.compile."
            yield layer.finding("note", "onnxruntime", message, remedy, wrong)


def _range_findings(layer: Layer, x: Array, exact: Array, rounded: Array) -> Iterator[Finding]:
    if (bad := ~np.isfinite(x).all(axis=(0, 2))).any():
        message = "Its input is non-finite (NaN or infinite) in {}."
        remedy = "Check the inputs, and the nodes before the first one with this finding."
        yield layer.finding("error", "non_finite", message, remedy, bad)
    finite = np.isfinite(exact)
    sizes = np.maximum(_largest(x, finite), _largest(exact, finite))
    if (over := (finite & ~np.isfinite(rounded)).any(axis=(0, 2))).any():
        message = (
            f"Its output overflows in {x.dtype} on the given inputs: it reaches {sizes.max():.3g}, in {{}}."
        )
        kind = "float16_overflow" if x.dtype == FLOAT16 else "non_finite"
        yield layer.finding("error", kind, message, "Run this part of the model in a wider type.", over)
    elif (over := sizes > FLOAT16_MAX).any():
        message = f"Its activations would overflow in float16: they reach {sizes.max():.3g}, in {{}}."
        yield layer.finding("note", "float16_overflow", message, KEEP_WIDE, over)


def _fit_findings(layer: Layer, eps: float, count: int) -> Iterator[Finding]:
    """One sample may sit far from the mean in a few channels, so most must be off, or one very far."""
    values = layer.values
    shift = np.abs(values["batch_mean"] - values["mean"]) / np.sqrt(values["var"] + eps)
    spread = np.sqrt((values["batch_var"] + eps) / (values["var"] + eps))
    off = (shift > 2 + 3 / count**0.5) | (spread > 3) | ((spread < 0.1) & (count >= 16))
    outliers = np.hypot(shift, spread) > _OUTLIER
    if (misfit := off if 2 * off.sum() >= off.size else outliers).any():
        yield layer.finding(
            "note",
            "statistics_mismatch",
            f"The stored statistics don't fit the given inputs in {{}}: the mean is typically "
            f"{np.median(shift[misfit]):.3g} standard deviations away, and the spread is "
            f"{np.median(spread[misfit]):.3g} times the stored one.",
            "Check the preprocessing (range, mean, channel order), or call bnlab.recalibrate.",
            misfit,
        )


def _largest(array: Array, where: Array) -> Array:
    """Each channel's largest magnitude. NaN propagates."""
    size = np.abs(array) if where.all() else np.where(where, np.abs(array), 0)
    return np.asarray(size.max(axis=0).max(axis=1), np.float64)
