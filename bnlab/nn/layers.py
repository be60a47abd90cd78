"""The layers. They inherit PyTorch's constructor and state, and replace only the forward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from bnlab.errors import InputError
from bnlab.nn.base import Layer
from bnlab.nn.conversion import replaces, synchronize
from bnlab.torch_modules import StockLayer


@replaces(torch.nn.BatchNorm1d)
class BatchNorm1d(Layer, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on bnlab's kernels, for (N, C) or (N, C, L)."""


@replaces(torch.nn.BatchNorm2d)
class BatchNorm2d(Layer, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on bnlab's kernels, for (N, C, H, W) in either memory format."""


@replaces(torch.nn.BatchNorm3d)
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


@replaces(torch.nn.SyncBatchNorm)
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
        return synchronize(module, process_group)
