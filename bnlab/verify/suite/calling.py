"""Calls the function under test, and gathers what it returned and what else it did."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bnlab.errors import InputError
from bnlab.verify.adapters import Target
from bnlab.verify.cases import Case
from bnlab.verify.comparing import patterns
from bnlab.verify.comparing.compare import host_array
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.layouts import channels_first, place
from bnlab.verify.suite.modes import MODES, TENSORS, Inputs


class BadReturn(Exception):
    """The function's result is not what its mode asks for."""


@dataclass
class CallResult:
    outputs: dict[str, Array]
    changed: list[str] = field(default_factory=list)


class Caller:
    """`third` names the last of three training results, which engines disagree on."""

    def __init__(self, target: Target, mode: str) -> None:
        self.target, self.mode, self.kind = target, MODES[mode], target.arrays
        self.third = "var"
        self._convert(np.zeros(1, np.float32))  # a missing package is bad input, not the function's fault

    def call(self, case: Case, inputs: Inputs) -> CallResult:
        given = {name: self._place(case, name, inputs[name]) for name in self.mode.inputs}
        keywords = {self.mode.keyword: inputs[self.mode.keyword]} if self.mode.keyword else {}
        beside = (
            {"residual": self._place(case, "residual", inputs["residual"])} if "residual" in inputs else {}
        )
        if case.size < 1 << 16:
            # The allocator hands freed memory out again: an output that is never written then shows as such.
            _ = [patterns.poisoned(shape, inputs["x"].dtype) for shape in (case.shape, case.shape[1:2]) * 8]
            del _
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            result = self.target.function(case)(*given.values(), **keywords, **beside)
        if case.mode == "running":
            in_place = given.pop("running_mean"), given.pop("running_var")
            result = in_place if result is None else result
        outputs = {name: self._output(case, name, value) for name, value in self._named(result).items()}
        changed = [
            name
            for name, value in (given | beside).items()
            if value is not None
            and not same_bits(channels_first(host_array(value, name), _layout(case, name)), inputs[name])
        ]
        return CallResult(outputs, changed)

    def _named(self, result: Any) -> dict[str, Any]:
        names: Sequence[str] = self.mode.outputs
        values = list(result) if isinstance(result, tuple | list) else [result]
        if names[0] == "y" and len(values) == 3 < len(names):
            names = ("y", "mean", self.third)
        if not values or values[0] is None:
            raise BadReturn(f"returns nothing, where it should return {', '.join(names)}")
        if len(values) != len(names) and (len(values) > 1 or names[0] not in TENSORS):
            raise BadReturn(f"returns {len(values)} results, where it should return {', '.join(names)}")
        return {name: value for name, value in zip(names, values, strict=False) if value is not None}

    def _output(self, case: Case, name: str, value: Any) -> Array:
        try:
            array = host_array(value.detach() if hasattr(value, "detach") else value, name)
        except InputError as error:
            raise BadReturn(f"returns no array: {error}") from error
        if name not in TENSORS:
            return array.reshape(-1).copy() if array.size == case.shape[1] else array.copy()
        array = channels_first(array, case.layout)
        return array if case.data == "periodic" else array.copy()  # the function may reuse its buffer

    def _place(self, case: Case, name: str, array: Array | None) -> Any:
        return None if array is None else place(array, _layout(case, name), self._convert)

    def _convert(self, array: Array) -> Any:
        if self.kind == "numpy":
            return array
        from bnlab.runtime.arrays import from_numpy

        return from_numpy(array, self.kind)


def same_bits(a: Array, b: Array) -> bool:
    bits = f"u{a.dtype.itemsize}"
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return (
        a.tobytes() == b.tobytes() if a.size < 1 << 16 else bool(np.array_equal(a.view(bits), b.view(bits)))
    )


def _layout(case: Case, name: str) -> str:
    return "contiguous" if name not in TENSORS else (name == "dy" and case.dy_layout) or case.layout
