"""The kernels as PyTorch operators, `torch.ops.bnlab.*`, which `torch.compile` keeps whole in its graph.

None changes its inputs. Each takes a dense x, and gives results of x's size in x's layout.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bnlab import functional


def _operator(results: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function as an operator. `results` makes empty tensors like those it returns."""

    def register(function: Callable[..., Any]) -> Any:
        name = f"bnlab::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, ("cpu", "cuda"), function)
        torch.library.register_fake(name, results)
        return getattr(torch.ops.bnlab, function.__name__).default

    return register


def _like(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def _per_channel(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.size(1), dtype=torch.float64) for _ in range(count))


@_operator(_like)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    activation: str | None,
    mean: Tensor,
    var: Tensor,
) -> Tensor:
    return functional.batch_norm(
        x, weight, bias, mean, var, eps=eps, residual=residual, activation=activation
    )


@_operator(lambda x, *_: (_like(x), *_per_channel(x, 3)))
def batch_norm_train(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return functional.batch_norm_train(x, weight, bias, eps=eps, residual=residual, activation=activation)


@_operator(lambda x, residual_grad, *_: [_like(x), *_per_channel(x, 2), _like(x)][: 3 + residual_grad])
def batch_norm_backward(
    x: Tensor,
    residual_grad: bool,
    dy: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    y: Tensor | None,
    training: bool,
    activation: str | None,
) -> list[Tensor]:
    dx, dscale, dbias, *dresidual = functional.batch_norm_backward(
        dy,
        x,
        weight,
        mean,
        inv_std,
        training=training,
        y=y,
        activation=activation,
        residual_grad=residual_grad,
    )
    return [dx, dscale.double(), dbias.double(), *dresidual]


@_operator(lambda x: _per_channel(x, 2))
def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return functional.moments(x)


@_operator(lambda x, *_: _per_channel(x, 2))
def gradient_sums(x: Tensor, dy: Tensor, mean: Tensor, inv_std: Tensor) -> tuple[Tensor, Tensor]:
    return functional.gradient_sums(dy, x, mean, inv_std)


@_operator(_like)
def input_gradient(
    x: Tensor, dy: Tensor, weight: Tensor | None, mean: Tensor, inv_std: Tensor, averages: Tensor
) -> Tensor:
    """dx from averages over a larger batch than x: a (2, C) tensor of dscale / n and dbias / n."""
    pair = averages[0], averages[1]
    return functional.batch_norm_backward(dy, x, weight, mean, inv_std, averages=pair)[0]
