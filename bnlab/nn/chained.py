"""Subclasses that write out BatchNorm's forward pass and then apply their children, as timm's layers do."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from bnlab.torch_modules import StockLayer, cpu_copy

_STOCK_ATTRIBUTES = frozenset(dir(torch.nn.BatchNorm2d(1, device="meta")))
_RANKS = {torch.nn.BatchNorm1d: 3, torch.nn.BatchNorm2d: 4, torch.nn.BatchNorm3d: 5}


class Chained(torch.nn.Module):
    """Goes first among the bases, so that this forward pass replaces the subclass's."""

    def forward(self, x: Tensor) -> Tensor:
        x = self._normalize(x, None, None)  # type: ignore[operator]
        for child in self.children():
            x = child(x)
        return x


def is_chained(layer: torch.nn.Module) -> bool:
    """Whether Chained's forward pass does what this layer's own does, to the result and to its state."""
    forward = inspect.unwrap(type(layer).forward)
    rank = next((rank for stock, rank in _RANKS.items() if isinstance(layer, stock)), None)
    if rank is None or isinstance(layer, LazyModuleMixin) or not inspect.isfunction(forward):
        return False
    # A trial shows nothing of a switch that is off now, or of another argument.
    known = _STOCK_ATTRIBUTES | {name for name, _ in layer.named_children()}
    switches = [name for name in forward.__code__.co_names if name not in known and hasattr(layer, name)]
    if switches or len(inspect.signature(forward).parameters) != 2:
        return False
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for training in (True, False):
                torch.testing.assert_close(
                    *(_trial(layer, f, rank, training) for f in (forward, _stock_chain))
                )
    except Exception:  # they differ, or the user's code refuses the trial
        return False
    return True


def _stock_chain(layer: torch.nn.Module, x: Tensor) -> Tensor:
    x = StockLayer.forward(layer, x)
    for child in layer.children():
        x = child(x)
    return x


class _Marker(torch.nn.Module):
    """Stands in for a child. Markers don't commute, so the result shows their order."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(x + self.number) * 20


def _trial(layer: Any, forward: Callable[..., Tensor], rank: int, training: bool) -> dict[str, Tensor]:
    copy = cpu_copy(layer).double()
    copy.training = training
    for number, (name, _) in enumerate(list(copy.named_children()), 1):
        setattr(copy, name, _Marker(number))
    random = torch.Generator().manual_seed(0)
    for tensor in copy.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2, generator=random)
    x = torch.randn(6, layer.num_features, *[2] * (rank - 2), generator=random, dtype=torch.float64)
    return {"": forward(copy, x), **copy.state_dict()}
