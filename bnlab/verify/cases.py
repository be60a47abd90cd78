"""A test case: a short description from which the same inputs can always be made again."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from bnlab import reference
from bnlab.dtypes import FLOATS, compute_type
from bnlab.errors import InputError
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite import data, modes
from bnlab.verify.suite.layouts import LAYOUTS
from bnlab.verify.suite.modes import MODES, TENSORS, one_of

DTYPES = {dtype.name: dtype for dtype in FLOATS}


@dataclass(frozen=True, repr=False)
class Case:
    """`shape` is (N, C, ...) in every layout. `mixed` gives float32 parameters to a 16-bit x.

    `magnitude` multiplies the offset of "offset" data, and what the kinds in `data.STRETCHED` stretch.
    `fused` lists what follows the normalisation, in order: "residual", "relu".
    """

    mode: str
    shape: tuple[int, ...]
    data: str = "plain"
    dtype: str = "float32"
    layout: str = "contiguous"
    dy_layout: str | None = None
    eps: float = 1e-5
    momentum: float = 0.1
    convention: str = "pytorch"
    mixed: bool = True
    absent: tuple[str, ...] = ()
    opset: int | None = None  # these two are for ONNX back ends
    spatial: bool = True
    seed: int = 0
    magnitude: float = 1.0
    fused: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        one_of(self.mode, MODES, "mode")
        one_of(self.data, data.KINDS, "kind of data")
        one_of(self.dtype, DTYPES, "dtype")
        one_of(self.layout, LAYOUTS, "layout")
        one_of(self.convention, modes.CONVENTIONS, "convention")
        object.__setattr__(self, "fused", modes.check_fused(self.fused, self.mode))
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        if len(self.shape) < 2 or min(self.shape) < 0 or not self.shape[1]:
            raise InputError(
                f"A case can't have shape {self.shape}. Give (N, C, ...) with at least one channel."
            )

    def __repr__(self) -> str:
        given = (f"{f.name}={v!r}" for f in fields(self)[2:] if (v := getattr(self, f.name)) != f.default)
        return f"Case({', '.join([repr(self.mode), repr(self.shape), *given])})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def count(self) -> int:
        return modes.count_of(self.shape)

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    def inputs(self) -> dict[str, Any]:
        """The arguments by name, in order: contiguous, channels-first arrays, then eps or momentum."""
        mode, dtype = MODES[self.mode], DTYPES[self.dtype]
        shape = (*self.shape[:-1], data.PERIOD) if self.data == "periodic" else self.shape
        values: dict[str, Any] = data.draw(self.data, self.mode, shape, self.dtype, self.seed, self.magnitude)
        if self.mode == "backward":
            x = values["x"].astype(dtype)
            _, values["mean"], values["var"], _ = reference.batch_norm_train(x, None, None)
        with np.errstate(divide="ignore"):
            values["inv_std"] = (values["var"] + self.eps) ** -0.5
        values["running_mean"], values["running_var"] = values["mean"], values["var"]
        narrow = compute_type(dtype) if self.mixed else dtype
        inputs: dict[str, Any] = {
            name: None
            if name in self.absent
            else np.array(values[name], dtype if name in TENSORS else narrow, order="C")
            for name in mode.inputs
        }
        if self.data == "periodic":
            rows = inputs["x"].reshape(-1, data.PERIOD)
            inputs["x"] = np.empty(self.shape, dtype)
            for row, pattern in zip(inputs["x"].reshape(len(rows), -1), rows, strict=True):
                whole = len(row) - len(row) % data.PERIOD
                row[:whole].reshape(-1, data.PERIOD)[:], row[whole:] = pattern, pattern[: len(row) - whole]
        if mode.keyword:
            inputs[mode.keyword] = getattr(self, mode.keyword)
        for step in self.fused:
            inputs[step] = True if step == "relu" else data.residual(inputs, self.seed)
        return inputs

    def expected(self) -> dict[str, Array]:
        """The right results by name, in float64."""
        return modes.expected(self.mode, self.inputs(), self.convention)
