"""A module and its example, as a function of flat lists of named tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnlab import torch_private
from bnlab.errors import InputError, ModelError
from bnlab.exporting.places import first_line, origin, quote
from bnlab.runtime.arrays import from_numpy
from bnlab.torch_modules import Keys, cpu_copy, leaves, name_of, replace


class Flat(torch.nn.Module):
    """A copy of the module on the CPU. It takes the example's tensors in a row, and returns a row."""

    def __init__(self, module: torch.nn.Module, arguments: Any) -> None:
        super().__init__()
        self.module = cpu_copy(torch_private.uncompiled(module))
        self.arguments = replace(arguments, Tensor, lambda keys, tensor: _Slot())

    def named(self, *inputs: Tensor) -> dict[Keys, Tensor]:
        given = iter(inputs)
        args, kwargs = replace(self.arguments, _Slot, lambda keys, slot: next(given))
        return leaves(self.module(*args, **kwargs), Tensor)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(*inputs).values())


class _Slot:
    """Where a tensor goes among the arguments."""


class Example:
    def __init__(self, module: torch.nn.Module, example: Any, kwargs: Any, dynamic_batch: bool) -> None:
        if not isinstance(kwargs, Mapping):
            raise InputError(f"kwargs must be a dict of keyword arguments, not {type(kwargs).__name__}.")
        if isinstance(example, Mapping):
            example, kwargs = (), {**example, **kwargs}
        args = tuple(example) if isinstance(example, tuple | list) else (example,)
        self.module, self.arguments = module, replace((args, dict(kwargs)), Tensor | np.ndarray, _as_tensor)
        if not (found := leaves(self.arguments, Tensor)):
            raise InputError("example must be a tensor or a NumPy array, or a tuple or dict that holds one.")
        self.inputs = list(found.values())
        self.input_names = _names("X", [keys[1:] for keys in found])
        self.output_names = _names("Y", self._output_keys(), self.input_names)
        self.batch = len(self.inputs[0]) if dynamic_batch and self.inputs[0].dim() else None
        self.batched: list[int] = []
        if self.batch is not None:
            self._find_batched(max(self.batch + 1, 2))

    def copy(self) -> Flat:
        return Flat(self.module, self.arguments)

    def at(self, batch: int | None) -> list[Tensor]:
        """The inputs, with their samples repeated or dropped."""
        inputs = [x.clone() for x in self.inputs]
        for i in self.batched:
            x, shape = inputs[i], (batch or 0, *inputs[i].shape[1:])
            inputs[i] = x[torch.arange(shape[0]) % len(x)] if len(x) else x.new_zeros(shape)
        return inputs

    def _output_keys(self) -> list[Keys]:
        try:
            outputs = self.copy().named(*(x.clone() for x in self.inputs))
        except Exception as error:
            given = ", ".join(f"{tuple(x.shape)} {x.dtype}" for x in self.inputs)
            raise InputError(
                f"The module fails on the example ({given}): {error}\n"
                "Pass an example that module(example) accepts on the CPU."
            ) from error
        if not outputs:
            raise InputError(
                "The module returns no tensor. Make it return one, or a tuple, list or dict of them."
            )
        return list(outputs)

    def _find_batched(self, batch: int) -> None:
        """Which inputs grow with the batch: the first guess that the module accepts."""
        first = self.inputs[0]
        alike = [i for i, x in enumerate(self.inputs) if x.shape[:1] == first.shape[:1]]
        # Beside images, a vector of floats is more often per channel, and one of integers per sample.
        rank = min(first.dim(), 2)
        likely = [i for i in alike if self.inputs[i].dim() >= rank or not self.inputs[i].is_floating_point()]
        failures = []
        for self.batched in likely, alike, [0]:
            try:
                self.copy()(*self.at(batch))
                return
            except Exception as error:
                failures.append(error)
        raise self.one_batch_only(batch, failures[0]) from failures[0]

    def one_batch_only(self, batch: int | None, error: Exception) -> ModelError:
        return ModelError(
            f"The module takes the example's batch of {self.batch}, but fails on a batch of {batch}: "
            f"{first_line(error)}{quote(origin(error))}\nPass dynamic_batch=False."
        )


def _as_tensor(keys: Keys, array: Any) -> Tensor:
    try:
        tensor = from_numpy(array.copy(), "torch") if isinstance(array, np.ndarray) else array
        return tensor.detach().cpu().contiguous()
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"PyTorch can't hold the example: {error} Pass it as float32.") from error


def _names(stem: str, places: Sequence[Keys], taken: Sequence[str] = ()) -> list[str]:
    """A tensor under a key is named by it. The others are numbered."""
    keyed = [name_of(keys) for keys in places]
    numbered = (f"{stem}{i}" if keyed.count("") > 1 else stem for i in range(len(keyed)))
    names: list[str] = []
    for name in keyed:
        name = name or next(numbered)
        while name in (*names, *taken):
            name += "_"
        names.append(name)
    return names
