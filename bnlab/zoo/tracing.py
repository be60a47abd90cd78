"""Traces a private copy of a module into ONNX.

It uses PyTorch's TorchScript exporter, which writes the opset that it is asked for, in milliseconds.
"""

import copy
import io
import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import onnx
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bnlab.errors import InputError, ModelError
from bnlab.runtime.arrays import from_numpy

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (torch.__path__[0], Path(__file__).parents[1]))
# Frames between a line of the user's and its warning.
_RELAYS = ("record", "__torch_function__", "handle_torch_function", "__len__", "__iter__")


def trace(module: torch.nn.Module, example: Any, opset: int, dynamic_batch: bool) -> onnx.ModelProto:
    inputs = _tensors(example)
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    try:
        with torch.no_grad():
            results = tree_leaves(_private(module)(*(x.clone() for x in inputs)))
    except Exception as error:
        given = ", ".join(f"{tuple(x.shape)} {x.dtype}" for x in inputs)
        raise InputError(
            f"The module fails on the example ({given}): {error}\n"
            "Pass an example that module(example) accepts."
        ) from error
    outputs = sum(isinstance(result, torch.Tensor) for result in results)
    if not outputs:
        raise InputError(
            "The module returns no tensor. Make it return one, or a tuple, list or dict of them."
        )
    batched = _batched(inputs) if dynamic_batch else []
    model, doubts = _trace_once(module, inputs, batched, outputs, opset)
    if doubts and batched:
        # The module turned a tensor into a Python value. If that was the batch size, the file would be
        # wrong for other batches, and a trace of a larger batch shows it.
        larger = [torch.cat([x, x[:1]]) if i in batched else x for i, x in enumerate(inputs)]
        if _trace_once(module, larger, batched, outputs, opset)[0].graph.node != model.graph.node:
            raise ModelError(
                f"The trace depends on the example's batch ({doubts[0].filename}, line {doubts[0].lineno}). "
                "Write x.shape[0] in place of len(x) or int(...), or pass dynamic_batch=False."
            )
    for doubt in doubts:
        warnings.warn_explicit(doubt.message, doubt.category, doubt.filename, doubt.lineno)
    return model


def _trace_once(
    module: torch.nn.Module, inputs: Sequence[torch.Tensor], batched: Sequence[int], outputs: int, opset: int
) -> tuple[onnx.ModelProto, list[warnings.WarningMessage]]:
    names = _numbered("X", len(inputs))
    file: Any = io.BytesIO()
    try:
        with _tracer_warnings() as doubts, torch.no_grad(), _Rewrites():
            torch.onnx.export(
                _private(module),
                tuple(x.clone() for x in inputs),
                file,
                dynamo=False,
                opset_version=opset,
                do_constant_folding=False,  # it would fold BN into a Conv
                keep_initializers_as_inputs=True,  # or else equal weights are merged and lose their names
                input_names=names,
                output_names=_numbered("Y", outputs),
                dynamic_axes={names[i]: {0: "batch"} for i in batched},
            )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"PyTorch can't export this module at opset {opset}: {reason}\n"
            "Try another opset=, or dynamic_batch=False, or replace the operation that it names."
        ) from error
    model = onnx.load_from_string(file.getvalue())
    model.ir_version = max(model.ir_version, 4)  # from IR 4, a weight need not be an input too
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in weights]:
        model.graph.input.remove(value)
    return model, doubts


@contextmanager
def _tracer_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """Collects the tracer's warnings about the user's own lines, and silences the exporter's chatter."""
    found = []

    def record(message: Any, category: Any, *details: Any) -> None:
        stack = reversed(traceback.extract_stack())
        frame = next(f for f in stack if f.name not in _RELAYS and not f.filename.endswith("warnings.py"))
        # PyTorch's and our own checks of shapes are rightly constant.
        if category is torch.jit.TracerWarning and not frame.filename.startswith(_LIBRARIES):
            found.append(warnings.WarningMessage(message, category, frame.filename, frame.lineno or 0))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = record  # type: ignore[assignment]
        yield found


class _Rewrites(TorchFunctionMode):
    """Replaces the calls that the exporter handles poorly when the batch size is free."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _REWRITES.get(func, func)(*args, **kwargs or {})


def _batch_norm(
    x: torch.Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """Gives the node all four parameters."""
    if training and x.dtype in (torch.float16, torch.bfloat16):  # their squares would overflow or round
        weight, bias = (None if p is None else p.float() for p in (weight, bias))
        return _batch_norm(x.float(), None, None, weight, bias, training, momentum, eps).to(x.dtype)
    mean, var = running_mean, running_var
    if training:  # track_running_stats=False: the batch's own statistics, in eval mode too
        axes = [0, *range(2, x.dim())]
        mean = x.mean(axes)
        centred = x - mean.reshape(-1, *[1] * (x.dim() - 2))
        var = (centred * centred).mean(axes)
    like = next(p for p in (weight, bias, mean) if p is not None)
    weight, bias = (
        torch.tensor([fill] * int(x.shape[1]), dtype=like.dtype, device=x.device) if given is None else given
        for given, fill in ((weight, 1.0), (bias, 0.0))
    )
    return torch.batch_norm(x, weight, bias, mean, var, False, momentum, eps, False)


def _unflatten(input: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    dim %= input.dim()
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim + 1 :])


_REWRITES: dict[Any, Callable[..., torch.Tensor]] = {
    torch.nn.functional.batch_norm: _batch_norm,
    torch.Tensor.unflatten: _unflatten,
    torch.unflatten: _unflatten,
}


def _private(module: torch.nn.Module) -> torch.nn.Module:
    """A copy to run, since forward may change a module. Locks, process groups and the like are shared."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, torch.Tensor):
                memo[id(value)] = value.detach().clone()  # deepcopy refuses a computed tensor
            elif not isinstance(value, dict | list | tuple | set | np.ndarray | MethodType | torch.nn.Module):
                memo[id(value)] = value
    return copy.deepcopy(module, {} if isinstance(module, torch.jit.ScriptModule) else memo)


def _tensors(example: Any) -> list[torch.Tensor]:
    parts = example if isinstance(example, tuple | list) else [example]
    for part in parts or [example]:
        if not isinstance(part, torch.Tensor | np.ndarray):
            raise InputError(
                f"example must be a tensor or a NumPy array, or a tuple of them, not {type(part).__name__}."
            )
    try:
        return [from_numpy(x.copy(), "torch") if isinstance(x, np.ndarray) else x.detach() for x in parts]
    except (TypeError, ValueError) as error:
        raise InputError(f"PyTorch can't hold the example: {error} Pass it as float32.") from error


def _batched(inputs: Sequence[torch.Tensor]) -> list[int]:
    """The inputs that share the first one's axis 0. A vector beside images is taken to be per channel."""
    first = inputs[0]
    least = min(first.dim(), 2) or 1
    return [i for i, x in enumerate(inputs) if x.dim() >= least and x.shape[:1] == first.shape[:1]]


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{i}" for i in range(count)]
