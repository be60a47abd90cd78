"""A layer's fast path: a step on tensors like those of an earlier one skips the checks.

Between other work Python runs from cold caches, where the checks would cost as much as a small layer's BN.
"""

import math
from typing import Any

import torch
from torch import Tensor

from bnlab.nn import eager
from bnlab.runtime.arrays.call_cache import CallCache
from bnlab.torch_private import stored_tensors

_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_checked: CallCache[eager.PreparedCall] = CallCache()


def _arguments(layer: Any, x: Tensor, residual: Tensor | None, activation: str | None) -> tuple[Any, ...]:
    """The options and tensors that the checks depend on, and the batch counter.

    Raises KeyError if a tensor is computed, as by a parametrization.
    """
    parameters, buffers = stored_tensors(layer)
    mean, var, batches = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    unshadowed = vars(layer).keys().isdisjoint(_TENSORS)
    options = (
        type(layer),
        layer.training,
        layer.track_running_stats,
        layer.synchronized,
        type(batches),
        unshadowed,
        activation,
    )
    return options, (x, parameters["weight"], parameters["bias"], residual, mean, var), batches


def _has_plain_attributes(layer: Any) -> bool:
    cls = type(layer)
    return (
        cls.__getattr__ is torch.nn.Module.__getattr__
        and cls.__getattribute__ is object.__getattribute__
        and not any(hasattr(cls, name) or name in vars(layer) for name in _TENSORS)
    )


def remember(layer: Any, x: Tensor, residual: Tensor | None, activation: str | None) -> None:
    """Note that the layer's checks have passed these tensors, and that x was already dense."""
    try:
        options, tensors, batches = _arguments(layer, x, residual, activation)
    except KeyError:
        return
    if _checked.find(options, tensors):
        return
    _, weight, bias, _, mean, var = tensors
    usual = (
        layer.track_running_stats
        and not layer.synchronized
        and _has_plain_attributes(layer)
        and type(mean) is type(var) is type(batches) is Tensor
    )
    if usual:
        call = eager.prepare(x, weight, bias, residual, (mean, var), layer.training, activation)
        _checked.add(options, tensors, call)


def step(layer: Any, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor | None:
    """The layer's output, or None if no such step has been checked yet."""
    try:
        options, tensors, batches = _arguments(layer, x, residual, activation)
    except KeyError:
        return None
    call, momentum, eps = _checked.find(options, tensors), layer.momentum, layer.eps
    if not (call and type(eps) is type(momentum) is float and 0 < eps < math.inf and 0 <= momentum <= 1):
        return None
    _, weight, bias, _, mean, var = tensors
    if training := layer.training:
        batches.add_(1)
    return eager.run(call, x, weight, bias, residual, ((mean, var), training, momentum, eps, activation))
