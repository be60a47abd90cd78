"""Helpers that build the lists of faults."""

from typing import Any

import numpy as np

from bnlab.dtypes import FLOAT32, FLOAT64, DType
from bnlab.verify.diagnosis.formula import Change, Fault, Formula


def fault(text: str, hooks: str, change: Change) -> Fault:
    """The same change at each of the comma-separated hooks."""
    return Fault(text, dict.fromkeys(hooks.split(", "), change))


def rounded(dtype: DType) -> Change:
    """A rounding step. Rounding to float32 is a fault only if x is float64."""

    def change(v: Any, f: Formula) -> Any:
        harmless = dtype == FLOAT32 and f.inputs["x"].dtype != FLOAT64
        return v if harmless else np.asarray(v).astype(dtype).astype(np.float64)

    return change


def swap(a: str, b: str) -> Fault:
    return Fault(f"{a} and {b} are swapped", {a: lambda v, f: f.right[b], b: lambda v, f: f.right[a]})


def zero(v: Any, f: Formula) -> Any:
    return v * 0


def one(v: Any, f: Formula) -> Any:
    return v * 0 + 1
