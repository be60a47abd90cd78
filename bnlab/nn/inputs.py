"""Which tensors the kernels take, and in what layout."""

import torch
from torch import Tensor

from bnlab.errors import InputError
from bnlab.torch_private import is_exporting, is_traced, is_transformed

_PLAIN = (Tensor, torch.nn.Parameter)
_HALVES = (torch.float16, torch.bfloat16)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class LayerError(InputError, RuntimeError):
    """Bad input to a layer. PyTorch raises ValueError or RuntimeError there; a handler for either works."""


def is_plain(x: Tensor) -> bool:
    """Whether x is ordinary memory that a kernel can be pointed at."""
    return type(x) in _PLAIN and (x.is_cpu or x.is_cuda) and x.layout is torch.strided


def has_memory(x: Tensor) -> bool:
    """False for vmap's batched gradients and for autograd's ZeroTensor, which have no data pointer."""
    try:
        return is_plain(x) and (x.data_ptr() != 0 or not x.numel())
    except RuntimeError:
        return False


def is_recorded() -> bool:
    """Whether a compiler, a tracer or a transform is watching the operators that run."""
    return torch.compiler.is_compiling() or is_transformed() or is_traced()


def needs_stock(x: Tensor) -> bool:
    """Whether to fall back on PyTorch's operators. Of the tracers, only torch.compile can record ours."""
    if not is_plain(x):
        return True
    if torch.compiler.is_compiling():
        return is_transformed() or is_exporting()
    return is_recorded()


def check_parameter(x: Tensor, parameter: Tensor) -> None:
    """Refuse the mixtures that PyTorch refuses, so that a model runs with either library's layers."""
    if parameter.numel() != x.size(1):
        raise LayerError(
            f"The input {list(x.shape)} has {x.size(1)} channels on axis 1, but the layer has "
            f"{parameter.numel()}. Change num_features, or move the channels to axis 1."
        )
    if parameter.device != x.device:
        raise LayerError(
            f"The input is on {x.device} and the layer on {parameter.device}, but they must be on the "
            "same device. Move one with .to(device)."
        )
    if parameter.dtype is not x.dtype and not (parameter.dtype is torch.float32 and x.dtype in _HALVES):
        raise LayerError(
            f"The input has dtype {x.dtype} and the layer {parameter.dtype}. They must match, except that "
            "a float32 layer also takes float16 and bfloat16. Convert one with .to(dtype)."
        )


def one_value_error(x: Tensor) -> LayerError:
    return LayerError(
        f"Expected more than 1 value per channel when training, got input size {list(x.shape)}. "
        "Use a larger batch (drop_last=True in the DataLoader), or call .eval()."
    )


def dense(x: Tensor) -> Tensor:
    """x in the layout of PyTorch's result, which callers rely on when they `.view` it.

    A contiguous or channels-last x is returned as it is, and a slice of either keeps its order of axes.
    """
    if x.is_contiguous():
        return x
    if x.dim() in _CHANNELS_LAST and (
        x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()]) or _has_channels_last_strides(x)
    ):
        return x.contiguous(memory_format=_CHANNELS_LAST[x.dim()])
    return x.contiguous()


def _has_channels_last_strides(x: Tensor) -> bool:
    """PyTorch's test for a slice of a channels-last tensor: each axis steps over all those inside it."""
    span = x.stride(1)
    for axis in (1, *range(x.dim() - 1, 1, -1), 0):
        if not 0 < span <= x.stride(axis) or (axis == 0 and span == x.stride(1)):
            return False
        span = x.stride(axis) * x.size(axis)
    return True
