"""What the suite needs to know of the thing it checks."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bnlab.errors import InputError
from bnlab.verify.cases import Case
from bnlab.verify.comparing import patterns
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.entries import BUDGET, RANKS, Entry
from bnlab.verify.suite.layouts import LAYOUTS
from bnlab.verify.suite.modes import MODES, TENSORS, one_of

ARRAYS = {
    "numpy": "NumPy arrays",
    "torch": "torch tensors",
    "torch-cuda": "torch CUDA tensors",
    "cupy": "CuPy arrays",
}


class SetupError(InputError):
    """The thing can't be run at all, which is bad input and not a finding."""


class Target:
    """The attributes from `arrays` on are defaults, which the options of `check` override."""

    name: str
    kind: str
    backend: str
    arguments = ""  # the options that a reproduction must repeat, as Python
    layouts = tuple(LAYOUTS)
    repeat = True
    arrays = "numpy"
    dtypes: tuple[str, ...] = ("float32",)
    mixed = True
    budget = BUDGET
    convention: str | None = None
    ranks: tuple[int, ...] | None = RANKS  # None: found by trying

    def function(self, case: Case) -> Callable[..., Any]:
        """Something with the signature of the case's mode."""
        raise NotImplementedError

    def adjust(self, entries: list[Entry]) -> list[Entry]:
        return entries

    def launch_symptoms(self, case: Case) -> dict[str, str]:
        """What is wrong with the case's launch, whatever the values. The case may be far too large to run."""
        return {}

    def notes(self) -> list[str]:
        """Limits of the verdict that came to light during the runs."""
        return []

    def close(self) -> None:
        pass


class FunctionTarget(Target):
    kind = "a function"
    ranks = None

    def __init__(self, fn: Callable[..., Any], mode: str, arrays: str) -> None:
        self.fn, self.arrays = fn, one_of(arrays, ARRAYS, "kind of array")
        self.name = getattr(fn.func if isinstance(fn, partial) else fn, "__name__", type(fn).__name__)
        self.backend = f"called with {ARRAYS[arrays]}"
        self.arguments = "" if arrays == "numpy" else f", arrays={arrays!r}"
        spec = MODES[mode]
        try:
            signature = inspect.signature(fn)
        except ValueError:  # some built-in functions have none
            return
        try:
            signature.bind(*spec.inputs, **({spec.keyword: 0} if spec.keyword else {}))
        except TypeError as error:
            raise InputError(
                f"Mode {mode!r} calls {spec.signature()}, but {self.name} takes "
                f"({', '.join(signature.parameters)}): "
                f"{error}. Choose another mode, or wrap the function."
            ) from error

    def function(self, case: Case) -> Callable[..., Any]:
        return self.fn


class PointerTarget(Target):
    """Native code, which gets bare pointers and sizes, and fills outputs that start as poison."""

    layouts = ("contiguous", "nhwc", "unaligned")

    def run(self, case: Case, values: dict[str, Any]) -> list[str]:
        """Calls the code, and returns the names of the outputs that it has."""
        raise NotImplementedError

    def function(self, case: Case) -> Callable[..., Any]:
        mode = MODES[case.mode]

        def call(*arrays: Array, **keywords: float) -> Any:
            values: dict[str, Any] = {
                **dict(zip(mode.inputs, arrays, strict=True)),
                **keywords,
                **sizes_of(case.shape),
            }
            x, vector = values["x"], values[mode.inputs[-1]]
            if case.mode == "running":  # in place
                self.run(case, values)
                return None
            dtype = np.dtype(np.float32) if vector is None else vector.dtype
            for name in mode.outputs:
                values[name] = patterns.poisoned(
                    *((x.shape, x.dtype) if name in TENSORS else (case.shape[1:2], dtype))
                )
            present = self.run(case, values)
            return [values[name] if name in present else None for name in mode.outputs]

        return call


def sizes_of(shape: tuple[int, ...]) -> dict[str, int]:
    n, c, inner = *shape[:2], math.prod(shape[2:])
    width = shape[-1] if len(shape) > 2 else 1
    return {
        "N": n,
        "C": c,
        "inner": inner,
        "H": math.prod(shape[2:-1]),
        "W": width,
        "count": n * inner,
        "total": n * c * inner,
    }
