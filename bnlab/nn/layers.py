"""The layers. They inherit PyTorch's constructor and state, and replace only the forward pass."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from bnlab import torch_private
from bnlab.errors import InputError
from bnlab.nn import compiled, eager, repeat, sync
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


class BatchNorm1d(Layer, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on bnlab's kernels, for (N, C) or (N, C, L)."""


class BatchNorm2d(Layer, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on bnlab's kernels, for (N, C, H, W) in either memory format."""


class BatchNorm3d(Layer, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on bnlab's kernels, for (N, C, D, H, W) in either memory format."""


class BatchNormAct2d(BatchNorm2d):
    """`activation(batch_norm(input) + residual)`, fused in both directions.

    It takes BatchNorm2d's arguments, and has its state dict. `activation` is "relu" or None.
    """

    def __init__(self, *args: Any, activation: str | None = "relu", **kwargs: Any) -> None:
        if activation not in ("relu", None):
            raise InputError(f"BatchNormAct2d can't fuse the activation {activation!r}. Use 'relu' or None.")
        super().__init__(*args, **kwargs)
        self.activation = activation

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._normalize(input, residual, self.activation)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "activation":
            self.fused = Fused(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.activation = self.activation  # a pickle may lack `fused`


class Fused(torch.nn.Module):
    """Marks a BatchNormAct2d, and is never called.

    PyTorch's `convert_sync_batchnorm` rebuilds each BatchNorm as its own class, and keeps only the children.
    """

    def __init__(self, activation: str | None) -> None:
        super().__init__()
        self.activation = activation

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _keep_fusion(parent: Any, name: str, child: Any) -> None:
    """Turn such a rebuilt layer into a synchronised BatchNormAct2d."""
    if isinstance(child, Fused) and not isinstance(parent, BatchNormAct2d) and isinstance(parent, StockLayer):
        synchronized = isinstance(parent, torch.nn.SyncBatchNorm)
        parent.__class__ = BatchNormAct2d
        vars(parent).update(activation=child.activation, synchronized=synchronized)


register_module_module_registration_hook(_keep_fusion)


class SyncBatchNorm(Layer):
    """`torch.nn.SyncBatchNorm` on bnlab's kernels: training statistics span a process group, on CPUs too.

    It is not a subclass of PyTorch's, which DistributedDataParallel refuses on a CPU.
    """

    synchronized = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **kwargs)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    @classmethod
    def convert_sync_batchnorm(cls, module: torch.nn.Module, process_group: Any = None) -> torch.nn.Module:
        """Make every BatchNorm in `module` synchronise its statistics, in place."""
        from bnlab.nn.conversion import synchronize

        return synchronize(module, process_group)


def run_layer(layer: Layer, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    """A layer's forward pass, by the path that suits the input and whatever is tracing it."""
    try:
        if not is_recorded() and (y := repeat.step(layer, x, residual, activation)) is not None:
            return y
    except ValueError as error:
        raise _named(layer, error) from None
    if type(x) is not Tensor:
        if isinstance(x, torch.fx.Proxy):  # one node, as for PyTorch's layers, whose checks can't be traced
            return x.tracer.create_proxy("call_method", "_normalize", (layer, x, residual, activation), {})
        if not isinstance(x, Tensor):
            raise LayerError(f"The input is a {type(x).__name__}. Make it a tensor with torch.as_tensor.")
    shared = layer.synchronized and layer.training and sync.has_peers(layer.process_group)
    if not shared and needs_stock(x):
        return _finish(layer._stock_forward(x), residual, activation)
    if residual is not None and (
        shared or residual.shape != x.shape or residual.dtype is not x.dtype or needs_stock(residual)
    ):
        return _finish(run_layer(layer, x, None, None), residual, activation)
    try:
        torch_private.check_rank(layer, x)
        weight, bias = layer.weight, layer.bias
        settings = _begin_step(layer, x, weight, activation, shared)
        if shared:
            return _finish(
                sync.normalize(dense(x), weight, bias, settings, layer.process_group), None, activation
            )
        arranged = dense(x)
        if torch.compiler.is_compiling():
            return compiled.normalize(arranged, weight, bias, residual, settings)
        y = eager.normalize(arranged, weight, bias, residual, settings)
        if arranged is x:
            repeat.remember(layer, x, residual, activation)
        return y
    except ValueError as error:
        raise _named(layer, error) from None


def _named(layer: Layer, error: ValueError) -> LayerError:
    return LayerError(f"{type(layer).__name__}({layer.num_features}): {error}")


def _begin_step(
    layer: Layer, x: Tensor, weight: Tensor | None, activation: str | None, shared: bool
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
    if not shared and x.numel() == x.size(1) > 0:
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
        elif shared or torch.compiler.is_compiling():
            momentum = 1 / batches.double()  # reading its value would break the graph
        else:
            momentum = 1 / batches.item()
    return stored, True, momentum, eps, activation


def _finish(y: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    """The residual and the activation, unfused."""
    if residual is not None:
        y = y + residual
    return y if activation is None else torch.relu(y)
