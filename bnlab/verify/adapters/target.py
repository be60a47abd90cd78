"""What the suite needs to know of the thing it checks."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from bnlab.dtypes import compute_type
from bnlab.errors import InputError
from bnlab.verify.cases import Case
from bnlab.verify.comparing import patterns
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.entries import BUDGET, RANKS, Entry
from bnlab.verify.suite.layouts import LAYOUTS
from bnlab.verify.suite.modes import MODES, TENSORS, one_of

CUDA_SUFFIXES = (".cu", ".cuh")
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
    bindings: Mapping[str, str] = MappingProxyType({})
    fixed: Mapping[str, Any] = MappingProxyType({})  # the fields of a Case that it leaves no choice of
    layouts = tuple(LAYOUTS)
    repeat = True
    fuses = False  # whether it can be told of a ReLU or a residual
    default_mode = "inference"
    arrays = "numpy"
    dtypes: tuple[str, ...] = ("float32",)
    mixed = True
    budget = BUDGET
    convention: str | None = None
    ranks: tuple[int, ...] | None = RANKS  # None: found by trying

    def function(self, case: Case) -> Callable[..., Any]:
        """Something with the signature of the case's mode."""
        raise NotImplementedError

    def pinned(self, case: Case) -> Case:
        return case.but(**self.fixed) if self.fixed else case

    def adjust(self, entries: list[Entry]) -> list[Entry]:
        """Leaves out the groups that vary what is fixed."""
        idle = {"no scale or bias" if key == "absent" else key for key in self.fixed}
        kept: dict[Case, Entry] = {}
        for entry in entries:
            if entry.group not in idle and not (entry.case.data == "periodic" and self.fixed.get("fused")):
                kept.setdefault(case := self.pinned(entry.case), replace(entry, case=case))
        return list(kept.values())

    def launch_symptoms(self, case: Case) -> dict[str, str]:
        """What is wrong with the case's launch, whatever the values. The case may be far too large to run."""
        return {}

    def notes(self) -> list[str]:
        """Limits of the verdict that came to light during the runs."""
        notes = [
            f"it takes no {key}, so every case had {key} = {self.fixed[key]:g}"
            for key in ("eps", "momentum")
            if key in self.fixed
        ]
        if absent := self.fixed.get("absent"):
            notes.append(f"it takes no {' or '.join(absent)}, so it was judged without")
        if steps := self.fixed.get("fused"):
            words = {"relu": "a ReLU", "residual": "adding the residual"}
            notes.append(f"y was judged as BatchNorm, then {', then '.join(words[step] for step in steps)}")
        return notes

    def close(self) -> None:
        pass


class FunctionTarget(Target):
    kind = "a function"
    ranks = None
    fuses = True

    def __init__(self, fn: Callable[..., Any], mode: str, arrays: str, fused: tuple[str, ...] = ()) -> None:
        self.fixed = {"fused": fused} if fused else {}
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
            signature.bind(*spec.inputs, **dict.fromkeys(filter(None, {spec.keyword, *fused} - {"relu"})))
        except TypeError as error:
            raise InputError(
                f"Mode {mode!r} calls {spec.signature()}{' with residual=' * ('residual' in fused)}, "
                f"but {self.name} takes "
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

        def call(*arrays: Array, **keywords: Any) -> Any:
            values: dict[str, Any] = {
                **dict(zip(mode.inputs, arrays, strict=True)),
                **keywords,
                **sizes_of(case.shape),
            }
            x = values["x"]
            dtype = compute_type(x.dtype) if case.mixed else x.dtype
            for name in mode.outputs:
                values[name] = patterns.poisoned(
                    *((x.shape, x.dtype) if name in TENSORS else (case.shape[1:2], dtype))
                )
            present = set(self.run(case, values)) & set(mode.outputs)
            # With none, it has updated the running statistics in place.
            return [values[name] if name in present else None for name in mode.outputs] if present else None

        return call


def split_target(target: str) -> tuple[str, str]:
    """`file:ns::name` as the file and the name."""
    where, *name = [target] if Path(target).is_file() else re.split(r"(?<!:):(?!:)", target, maxsplit=1)
    return where, "".join(name)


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
