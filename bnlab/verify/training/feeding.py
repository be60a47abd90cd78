"""Calls a user's module on a batch."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from bnlab import torch_private
from bnlab.errors import BnlabError, InputError
from bnlab.runtime.arrays import from_numpy
from bnlab.torch_modules import kept_random_states, leaves, replace
from bnlab.verify.training.batches import Batch, Parameters


def require_plain(module: torch.nn.Module) -> None:
    """Refuse a module whose layers can't be watched, or that holds no values."""
    if any(
        "ScriptModule" in type(part).__name__ or "TracedModule" in type(part).__name__
        for part in module.modules()
    ):
        raise InputError(
            "TorchScript hides a module's layers. Pass the module from before it was scripted or traced."
        )
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if is_lazy(tensor) or tensor.is_meta:
            raise InputError(
                f"The module's {name!r} has no values yet. Load its weights, or run a lazy module once."
            )


@contextmanager
def isolated() -> Iterator[None]:
    """For running a copy, and for reading a DataLoader, which draws its seed from the global generator."""
    with kept_random_states(), torch_private.eagerly():
        yield


def storages(module: torch.nn.Module) -> set[int]:
    """Where the tensors that a module holds lie. Statistics anywhere else are computed in each run."""
    plain = (x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor))
    return set(map(storage_of, chain(module.parameters(), module.buffers(), plain)))


def storage_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() if x.layout is torch.strided else 0


def parameters_of(module: torch.nn.Module) -> Parameters:
    found = list(inspect.signature(module.forward).parameters.values())
    children = list(module.children())
    if found and found[0].kind is found[0].VAR_POSITIONAL and len(children) == 1:
        return parameters_of(children[0])  # a wrapper, such as DataParallel or AveragedModel
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = sum(p.default is p.empty and p.kind is not p.KEYWORD_ONLY for p in named)
    any_keyword = not named and any(p.kind is p.VAR_KEYWORD for p in found)
    return Parameters([p.name for p in named] or ["input"], max(required, 1), any_keyword)


def owned(batch: Batch, device: torch.device | str) -> Batch:
    """With tensors of its own, since a module may change its input, and a loader reuse its buffer."""

    def own(_: Any, x: Any) -> Tensor:
        tensor: Tensor = x.detach() if isinstance(x, Tensor) else from_numpy(x, "torch")
        return tensor.to(device, copy=True)

    return Batch(
        batch.number, *(replace(part, Tensor | np.ndarray, own) for part in (batch.args, batch.kwargs))
    )


def tensors_of(batch: Batch) -> dict[str, Tensor]:
    return {".".join(map(str, keys)): x for keys, x in leaves(batch.named, Tensor).items()}


def require_finite(batch: Batch) -> None:
    for name, x in tensors_of(batch).items():
        if x.is_floating_point() and x.isnan().any():  # a mask may well hold infinities
            raise InputError(f"The input {name!r} of batch {batch.number} holds NaN. Pass finite data.")


def run(module: torch.nn.Module, batch: Batch, device: torch.device | str = "cpu") -> Any:
    batch = owned(batch, device)
    try:
        with torch.no_grad():
            return module(*batch.args.values(), **batch.kwargs)
    except BnlabError:
        raise
    except Exception as error:  # it is the user's code
        given = [f"{name!r} is {x.dtype} of shape {tuple(x.shape)}" for name, x in tensors_of(batch).items()]
        raise InputError(
            f"The module fails on batch {batch.number}, where {', '.join(given) or 'no input is a tensor'}: "
            f"{type(error).__name__}: {error}"
        ) from error
