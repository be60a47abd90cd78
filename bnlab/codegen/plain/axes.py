"""Axes with names, and row-major indexing written with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent

from bnlab.codegen.expr import Size
from bnlab.codegen.operators.dims import Shape, product

_NAMES = ("", "n", "nc", "ncl", "nchw", "ncdhw")  # by rank, as PyTorch names them


@dataclass(frozen=True)
class Axis:
    """In C, `index` runs up to a parameter of the same name in capitals, whose value is `size`.

    The index `i` numbers the elements of a whole tensor, and runs up to `count`.
    """

    index: str
    size: Size

    @property
    def limit(self) -> str:
        return "count" if self.index == "i" else self.index.upper()


def tensor_axes(shape: Shape) -> list[Axis]:
    rank = len(shape)
    names = _NAMES[rank] if rank < len(_NAMES) else ["n", "c", *(f"d{i}" for i in range(rank - 2))]
    return [Axis(name, size) for name, size in zip(names, shape, strict=True)]


def stored_order(axes: Sequence[Axis], strides: Shape) -> list[Axis]:
    """The axes that an operand with these strides has, outermost first. It is broadcast along the rest."""
    by_stride = {stride: axis for axis, stride in zip(axes, strides, strict=True) if stride != 0}
    order: list[Axis] = []
    while by_stride:
        order.insert(0, by_stride.pop(product(axis.size for axis in order)))
    return order


def at(axes: Sequence[Axis]) -> str:
    """C for an element's place, such as `(n * C + c) * L + l`."""
    text = axes[0].index if axes else "0"
    for axis in axes[1:]:
        text = f"{bracketed(text)} * {axis.limit} + {axis.index}"
    return text


def count(axes: Sequence[Axis]) -> str:
    return " * ".join(axis.limit for axis in axes) or "1"


def coordinate(axes: Sequence[Axis], position: int) -> str:
    """C for the index along one axis of element number `i`, such as `i / (H * W) % C`."""
    inner = axes[position + 1 :]
    text = f"i / {bracketed(count(inner))}" if inner else "i"
    return f"{text} % {axes[position].limit}" if position else text


def loops(axes: Sequence[Axis], *lines: str) -> str:
    """C for some lines inside a loop for each axis."""
    text, braces = "\n".join(lines), len(lines) > 1
    for axis in reversed(axes):
        loop = f"for (long long {axis.index} = 0; {axis.index} < {axis.limit}; ++{axis.index})"
        text = f"{loop} {{\n{indent(text, '  ')}\n}}" if braces else f"{loop}\n{indent(text, '  ')}"
        braces = False
    return text


def bracketed(text: str) -> str:
    return f"({text})" if " " in text else text
