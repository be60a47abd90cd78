"""The path under `torch.compile`: pure operators, with the running statistics updated in the graph."""

from typing import Any

import torch
from torch import Tensor

from bnlab.nn import operators
from bnlab.nn.eager import Gradients, Settings, stored_statistics


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, settings: Settings
) -> Tensor:
    running, training, momentum, eps, activation = settings
    if not training:
        return operators.batch_norm(x, weight, bias, residual, eps, activation, *running)
    y, mean, var, _ = operators.batch_norm_train(x, weight, bias, residual, eps, activation)
    if running is not None:
        track(running, mean, var, mean.new_full((), x.numel() // x.size(1)), momentum)
    return y


@torch.no_grad()
def track(running: tuple[Tensor, Tensor], mean: Tensor, var: Tensor, count: Tensor, momentum: Any) -> None:
    """PyTorch's update of the running statistics, in place, without reading a tensor's value on the host."""
    for old, new in zip(running, (mean, var * count / (count - 1)), strict=True):
        old.copy_(torch.where(count > 0, (1 - momentum) * old.double() + momentum * new, old))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, _, _, eps, ctx.activation, *stored = inputs
    ctx.training = not stored
    if stored:
        y, (mean, inv_std) = output, stored_statistics(stored[0], stored[1], eps)
    else:
        y, mean, _, inv_std = output
        ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, weight, mean, inv_std, y if ctx.activation else None)


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> Gradients:
    x, weight, mean, inv_std, y = ctx.saved_tensors
    needed = ctx.needs_input_grad
    found = operators.batch_norm_backward(
        x, needed[3], dy, weight, mean, inv_std, y, ctx.training, ctx.activation
    )
    return tuple(found[i] if wanted else None for i, wanted in enumerate(needed))


torch.library.register_autograd(operators.batch_norm, _backward, setup_context=_save)
torch.library.register_autograd(operators.batch_norm_train, _backward, setup_context=_save)
