"""Handling users' PyTorch modules: a private copy to run, and the tensors in what it takes and returns."""

import copy
import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

StockLayer: Any = torch.nn.BatchNorm1d.__base__  # what all of PyTorch's BatchNorms derive from
Keys = tuple[int | str, ...]
_COPIED = (dict, list, tuple, set, np.ndarray, MethodType, partial, torch.nn.Module)


def leaves(value: Any, kinds: Any) -> dict[Keys, Any]:
    """The items of these kinds in `value`, under the keys that lead to each."""
    found: dict[Keys, Any] = {}
    replace(value, kinds, found.setdefault)
    return found


def name_of(keys: Keys) -> str:
    """Empty for a place that is given by position alone."""
    return ".".join(map(str, keys)) if any(isinstance(key, str) for key in keys) else ""


def replace(value: Any, kinds: Any, function: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """`value` with `function` applied to each item of `kinds` in its tuples, lists, dicts and dataclasses."""
    if isinstance(value, kinds):
        return function(keys, value)
    if isinstance(value, Mapping):
        return {key: replace(item, kinds, function, (*keys, str(key))) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [replace(item, kinds, function, (*keys, i)) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(value, name, replace(getattr(value, name), kinds, function, (*keys, name)))
    return value


@contextmanager
def kept_random_states() -> Iterator[None]:
    """Puts back the global generators that users' code may draw from: PyTorch's, NumPy's and Python's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def cpu_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy to run, since forward may change a module."""
    return private_copy(module, "cpu").cpu()


def private_copy(module: torch.nn.Module, device: str | None = None, share: bool = False) -> torch.nn.Module:
    """Locks, process groups and the like are shared. With `share`, so are the tensors.

    `device` is for the tensors that are neither parameters nor buffers, which Module.to() leaves.
    """
    shared: dict[int, Any] = {id(t): t for t in (*module.parameters(), *module.buffers())} if share else {}
    memo = dict(shared)
    cells: list[tuple[CellType, CellType]] = []
    for value in (value for part in module.modules() for value in vars(part).values()):
        if isinstance(value, Tensor):
            # deepcopy refuses a computed tensor
            memo[id(value)] = value if share else value.detach().to(device, copy=True)
        elif not isinstance(value, _COPIED):
            memo[id(value)] = value
        # A hook that closes over the module must reach the copy. deepcopy would share it.
        for old in value.values() if isinstance(value, dict) else [value]:
            if isinstance(old, Tensor) and not old.is_leaf:  # such as what a hook has kept
                memo[id(old)] = old.detach().to(device, copy=True)
            elif isinstance(old, FunctionType) and old.__closure__:
                fresh = tuple(CellType() for _ in old.__closure__)
                memo[id(old)] = new = FunctionType(
                    old.__code__, old.__globals__, None, old.__defaults__, fresh
                )
                new.__kwdefaults__ = old.__kwdefaults__
                cells += zip(old.__closure__, fresh, strict=True)
    # TorchScript keeps its state out of sight, and copies it itself.
    result = copy.deepcopy(module, shared if hasattr(type(module), "__deepcopy__") else memo)
    for old_cell, cell in cells:
        with suppress(ValueError):  # an empty cell
            cell.cell_contents = memo.get(id(old_cell.cell_contents), old_cell.cell_contents)
    return result
