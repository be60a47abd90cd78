"""The eager path: one `autograd.Function`, which costs half as much per call as a custom operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bnlab import functional, torch_private
from bnlab.functional.prepare import prepared
from bnlab.functional.programs import TASKS
from bnlab.functional.running import running_factors
from bnlab.functional.validate import checked_eps, pair
from bnlab.nn.inputs import has_memory, is_recorded

# What a call needs besides the four tensors that get gradients: the running mean and variance (or None),
# whether to use the batch's statistics, momentum, eps and the activation. Function.apply pays per argument.
Settings = tuple[Any, bool, Any, float, str | None]
PreparedCall = Callable[..., Any]
Gradients = tuple[Tensor | None, ...]

_for_inference = TASKS["inference"].reorder("x", "scale", "bias", "residual", "mean", "var")
_for_training = TASKS["train"].reorder("x", "scale", "bias", "residual", "running_mean", "running_var")


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, settings: Settings
) -> Tensor:
    running, training, momentum, eps, activation = settings
    if training and running is not None:
        running, momentum = pair(running, "running"), running_factors(momentum, "pytorch")[0]
    settings = running, training, momentum, checked_eps(eps), activation
    call = prepare(x, weight, bias, residual, running, training, activation)
    return run(call, x, weight, bias, residual, settings)


def prepare(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: Any,
    training: bool,
    activation: str | None,
) -> PreparedCall:
    """The prepared call of the forward pass, for any tensors like these."""
    tensors = x, weight, bias, residual, *(running or (None, None))
    if training:
        return prepared(_for_training(tensors), "train", activation)
    return prepared(_for_inference(tensors), "inference", activation)


def run(
    call: PreparedCall,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
) -> Tensor:
    """`call` is what `prepare` gave for the other arguments, and they have been checked."""
    if torch.is_grad_enabled():
        return _apply(x, weight, bias, residual, (call, settings))
    return _forward(call, x, weight, bias, residual, settings)[0]


def _forward(
    call: PreparedCall,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
) -> tuple[Any, ...]:
    running, training, momentum, eps, _ = settings
    if not training:
        return (call(*_for_inference((x, weight, bias, residual, running[0], running[1])), eps),)
    if running is None:
        return call(*_for_training((x, weight, bias, residual, None, None)), eps)
    # `.data` leaves their version counters alone, as PyTorch does, so a graph that saved them still runs.
    mean, var = running[0].data, running[1].data
    return call(*_for_training((x, weight, bias, residual, mean, var)), eps, momentum, 1.0)  # ddof = 1


def stored_statistics(mean: Tensor, var: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Mean and inv_std for backward. They are copies: a training step may move the buffers before it runs."""
    return mean.to(torch.float64, copy=True), (var.double() + eps).rsqrt()


class BnlabBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        step: tuple[PreparedCall, Settings],
    ) -> Tensor:
        call, settings = step
        running, training, _, eps, activation = ctx.settings = settings
        results = _forward(call, x, weight, bias, residual, settings)
        y = results[0]
        if training:
            ctx.save_for_backward(x, weight, results[1], results[3], y if activation else None)
        elif any(ctx.needs_input_grad):
            mean, inv_std = stored_statistics(running[0], running[1], eps)
            ctx.save_for_backward(x, weight, mean, inv_std, y if activation else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, weight, mean, inv_std, y = ctx.saved_tensors
        _, training, _, eps, activation = ctx.settings
        for_x, for_weight, for_bias, for_residual, _ = ctx.needs_input_grad
        if torch.is_grad_enabled() or is_recorded() or not has_memory(dy):  # grad mode: create_graph=True
            found = _differentiable_backward(dy, x, weight, mean, inv_std, y, training, eps)
        elif for_x or for_residual:
            found = functional.batch_norm_backward(
                dy,
                x,
                weight,
                mean,
                inv_std,
                training=training,
                y=y,
                activation=activation,
                residual_grad=for_residual,
            )
        else:
            found = None, *functional.gradient_sums(dy, x, mean, inv_std, y=y, activation=activation)
        return (
            found[0] if for_x else None,
            found[1] if for_weight else None,
            found[2] if for_bias else None,
            found[3] if for_residual else None,
            None,
        )


_apply = torch_private.bare_apply(BnlabBatchNorm)


def _differentiable_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    y: Tensor | None,
    training: bool,
    eps: float,
) -> Gradients:
    """The backward pass in PyTorch's operators, so that autograd can differentiate it again.

    It works in float64, to stay as exact as the kernels; autograd casts each result to its input's dtype.
    """
    others = [0, *range(2, x.dim())]
    per_channel = [-1] + [1] * (x.dim() - 2)
    g = (dy if y is None else dy.masked_fill(y <= 0, 0)).double()
    if training and x.numel():
        # The saved statistics are constants to autograd, but second derivatives flow through them.
        var, mean = torch.var_mean(x.double(), others, correction=0)
        inv_std = (var + eps).rsqrt()
    x_hat = (x.double() - mean.view(per_channel)) * inv_std.view(per_channel)
    dscale, dbias = (g * x_hat).sum(others), g.sum(others)
    direct = g
    if training and x.numel():
        count = x.numel() // x.size(1)
        direct = g - (dbias.view(per_channel) + x_hat * dscale.view(per_channel)) / count
    factor = inv_std if weight is None else inv_std * weight
    return direct * factor.view(per_channel), dscale, dbias, g
