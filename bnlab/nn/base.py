"""The layers' base class, and the choice of a path for its forward pass."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from bnlab import torch_private
from bnlab.nn import compiled, eager, fast_path, sync
from bnlab.nn.inputs import LayerError, check_parameter, dense, is_recorded, needs_stock, one_value_error
from bnlab.torch_modules import StockLayer


class Layer(StockLayer):
    """What the layers share."""

    synchronized = False
    process_group: Any = None

    # TorchScript has no super(), but it can compile PyTorch's method under another name.
    _stock_forward = FunctionType(
        StockLayer.forward.__code__, StockLayer.forward.__globals__, "_stock_forward"
    )

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, None, None)

    def _normalize(self, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        if not torch.jit.is_scripting():
            return run_layer(self, x, residual, activation)
        return _finish(self._stock_forward(x), residual, activation)


def run_layer(layer: Layer, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    """A layer's forward pass, by the path that suits the input and whatever is tracing it."""
    try:
        if not is_recorded() and (y := fast_path.step(layer, x, residual, activation)) is not None:
            return y
    except ValueError as error:
        raise _layer_error(layer, error) from None
    if type(x) is not Tensor:
        if isinstance(x, torch.fx.Proxy):  # one node, as for PyTorch's layers, whose checks can't be traced
            return x.tracer.create_proxy("call_method", "_normalize", (layer, x, residual, activation), {})
        if not isinstance(x, Tensor):
            raise LayerError(f"The input is a {type(x).__name__}. Make it a tensor with torch.as_tensor.")
    across_ranks = layer.synchronized and layer.training and sync.has_peers(layer.process_group)
    if not across_ranks and needs_stock(x):
        return _finish(StockLayer.forward(layer, x), residual, activation)
    if residual is not None and (
        across_ranks or residual.shape != x.shape or residual.dtype is not x.dtype or needs_stock(residual)
    ):
        return _finish(run_layer(layer, x, None, None), residual, activation)
    try:
        torch_private.check_rank(layer, x)
        weight, bias = layer.weight, layer.bias
        settings = _begin_step(layer, x, weight, activation, across_ranks)
        if across_ranks:
            return _finish(
                sync.normalize(dense(x), weight, bias, settings, layer.process_group), None, activation
            )
        dense_x = dense(x)
        if torch.compiler.is_compiling():
            return compiled.normalize(dense_x, weight, bias, residual, settings)
        y = eager.normalize(dense_x, weight, bias, residual, settings)
        if dense_x is x:
            fast_path.remember(layer, x, residual, activation)
        return y
    except ValueError as error:
        raise _layer_error(layer, error) from None


def _layer_error(layer: Layer, error: ValueError) -> LayerError:
    return LayerError(f"{type(layer).__name__}({layer.num_features}): {error}")


def _begin_step(
    layer: Layer, x: Tensor, weight: Tensor | None, activation: str | None, across_ranks: bool
) -> eager.Settings:
    """Check the input, count the batch, and choose the statistics by PyTorch's rules."""
    mean, var, eps = layer.running_mean, layer.running_var, layer.eps
    parameter = mean if weight is None else weight
    if parameter is not None:
        check_parameter(x, parameter)
    stored = None if mean is None and var is None else (mean, var)
    if stored is not None and not layer.training:
        return stored, False, 0.0, eps, activation
    if eps <= 0:
        raise LayerError(f"eps must be positive during training, but got {eps}.")
    if not across_ranks and x.numel() == x.size(1) > 0:
        raise one_value_error(x)
    if not (layer.training and layer.track_running_stats):
        return None, True, 0.0, eps, activation
    momentum: Any = layer.momentum
    batches = layer.num_batches_tracked
    if batches is not None:
        batches.add_(1)
    if momentum is None:
        if batches is None:
            momentum = 0.0
        elif across_ranks or torch.compiler.is_compiling():
            momentum = 1 / batches.double()  # reading its value would break the graph
        else:
            momentum = 1 / batches.item()
    return stored, True, momentum, eps, activation


def _finish(y: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    """The residual and the activation, unfused."""
    if residual is not None:
        y = y + residual
    return y if activation is None else torch.relu(y)
