"""A model's inputs: what it declares, and whether a call fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bnlab.codegen.expr import Expr, Size, symbol
from bnlab.codegen.operators.dims import Shape, text
from bnlab.dtypes import FLOATS, DType
from bnlab.errors import InputError, ModelError
from bnlab.graph.nodes import dims_of, is_op


@dataclass(frozen=True)
class Input:
    """`shape` is None if the model doesn't give the rank. Code is specialised on a `by_value` input."""

    name: str
    dtype: DType
    shape: Shape | None
    by_value: bool


@dataclass(frozen=True)
class Signature:
    """`labels` maps each dynamic size, n0, n1, ..., to the model's own name for it."""

    inputs: tuple[Input, ...]
    labels: Mapping[Expr, str]

    def spell(self, shape: Shape | None) -> str:
        if shape is None:
            return "any shape"
        return text([self.labels.get(size, size) if isinstance(size, Expr) else size for size in shape])

    def bind(self, given: Sequence[tuple[tuple[int, ...], DType]]) -> dict[str, int]:
        """The dynamic sizes of a call with these shapes and types."""
        sizes: dict[str, int] = {}
        sources: dict[str, str] = {}
        for declared, (shape, dtype) in zip(self.inputs, given, strict=True):
            what = f"Input {declared.name!r}"
            if dtype != declared.dtype:
                raise InputError(
                    f"{what} has dtype {dtype}, but the model takes {declared.dtype}. Convert it first."
                )
            if declared.shape is None:
                continue
            pairs = list(zip(declared.shape, shape, strict=False))
            if len(shape) != len(declared.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
                raise InputError(
                    f"{what} has shape {text(shape)}, but the model takes {self.spell(declared.shape)}. "
                    "Pass that shape, or export the model with a dynamic size for the axis that differs."
                )
            for axis, (size, actual) in enumerate(pairs):
                if isinstance(size, Expr):
                    here = f"axis {axis} of input {declared.name!r}"
                    there = sources.setdefault(size.name, here)
                    if sizes.setdefault(size.name, actual) != actual:
                        raise InputError(
                            f"The model calls both {there} and {here} {self.labels[size]!r}, but they are "
                            f"{sizes[size.name]} and {actual}. Make them equal, or export the model with a "
                            "name for each."
                        )
        return sizes


def signature_of(graph: ir.Graph) -> Signature:
    labels: dict[Expr, str] = {}
    by_name: dict[str, Expr] = {}

    def size_of(dim: object) -> Size:
        if isinstance(dim, int):
            return dim
        name = "" if dim is None or str(dim) in ("?", "*", "None") else str(dim)
        if not name or name not in by_name:
            by_name[name] = fresh = symbol(f"n{len(labels)}")
            labels[fresh] = name or "?"
        return by_name[name]

    inputs = []
    for value in graph.inputs:
        if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.UNDEFINED):
            raise ModelError(
                f"Input {value.name!r} is not declared as a tensor of a known type, and bnlab compiles "
                "nothing else. Export the model with plain tensors as inputs."
            )
        dtype = np.dtype(value.type.dtype.numpy())
        dims = dims_of(value)
        shape = None if dims is None else tuple(map(size_of, dims))
        decides = any(_decides_code(use.node, use.idx) for use in value.uses())
        inputs.append(Input(value.name or "", dtype, shape, dtype not in FLOATS or decides))
    return Signature(tuple(inputs), labels)


def _decides_code(node: ir.Node, index: int) -> bool:
    """Whether a float input is a setting and not data: Dropout's ratio, or Resize's roi or scales."""
    if is_op(node, "Dropout"):
        return index == 1 and len(node.inputs) > 2
    return index > 0 and (is_op(node, "Resize") or is_op(node, "Upsample"))
