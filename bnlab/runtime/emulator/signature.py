"""A kernel's parameters, as native/signature.h reports them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bnlab.dtypes import BFLOAT16, DType


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType | None  # of the value, or of what is pointed at; None for void and structs
    pointer: bool
    const: bool
    size: int  # of a value, in bytes
    stream: bool = False  # it is a cudaStream_t

    def __str__(self) -> str:
        kind = self.dtype.name if self.dtype is not None else "any" if self.pointer else "struct"
        return f"{self.name}: {kind}{' array' * self.pointer}"


def decode(codes: Sequence[int], names: Sequence[str]) -> tuple[Parameter, ...]:
    if len(names) != len(codes):  # a parameter pack hid them
        names = [""] * len(codes)
    return tuple(
        Parameter(
            name or f"argument {i + 1}",
            _dtype(code),
            bool(code >> 16 & 1),
            bool(code >> 17 & 1),
            code >> 18,
            chr(code & 0xFF) == "S",
        )
        for i, (code, name) in enumerate(zip(codes, names, strict=True))
    )


def _dtype(code: int) -> DType | None:
    kind, size = chr(code & 0xFF), code >> 8 & 0xFF
    return None if kind in "VS" else BFLOAT16 if kind == "E" else np.dtype(f"{kind}{size}")


def plain(name: str) -> str:
    """`ns::scale<float>` without its template arguments."""
    return name.partition("<")[0].strip().removeprefix("::")
