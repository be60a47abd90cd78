"""Convolution and pooling."""

from collections.abc import Sequence

import numpy as np

from bnlab.codegen.expr import Expr, Size, maximum, minimum
from bnlab.codegen.operators.dims import Shape, is_static, text
from bnlab.codegen.operators.trace import Trace, Undecided, one_type, operator
from bnlab.codegen.operators.window import Axis, Window
from bnlab.codegen.operators.work import Convolve, Locate, Operand, Pool, Tensor

Ints = Sequence[int] | None

MAX_EXTENT = 2**24  # of a kernel, a stride, a dilation or a pad along one axis
MAX_PHASES = 4096  # the product of a transposed convolution's strides


@operator("Conv", "ConvTranspose")
def conv(
    t: Trace,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:
    transposed = t.node.op_type == "ConvTranspose"
    problem = f"weights of shape {text(w.shape)} don't fit an input of {text(x.shape)}, with group={group}"
    t.require(w.rank == x.rank > 2 and group > 0, problem)
    if not is_static(w.shape):
        raise Undecided("the shape of a convolution's weights is dynamic")
    filters, depth, *kernel = (size for size in w.shape if isinstance(size, int))
    inputs, outputs = (filters, depth * group) if transposed else (depth * group, filters)
    t.require(filters % group == 0, problem)
    x = x.view((x.shape[0], t.same(x.shape[1], inputs, problem), *x.shape[2:]))
    t.require(list(kernel_shape or kernel) == kernel, f"kernel_shape is not the weights' {text(kernel)}")
    window = _as_asked(t, x.shape[2:], kernel, strides, dilations, pads, auto_pad)
    if transposed:
        window = _spread(t, window, auto_pad, output_padding, output_shape)
    else:
        window = tuple(_slide(t, axis, auto_pad) for axis in window)
    shape = (x.shape[0], outputs, *(axis.size if transposed else axis.count for axis in window))
    operands = Operand.over(x, x.shape), Operand.over(w, w.shape)
    y = t.add(Convolve(t.node, operands, Tensor(shape, one_type(x, w, bias or x)), window, group, transposed))
    if bias is None:
        return y
    problem = f"the bias has shape {text(bias.shape)}, but needs ({outputs},)"
    t.require(bias.rank == 1, problem)
    t.same(bias.size, outputs, problem)
    return t.map("{0} + {1}", np.add, y, bias.view((outputs, *(1 for _ in kernel))))


@operator("MaxPool", "AveragePool")
def pool(
    t: Trace,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> tuple[Tensor, Tensor | None]:
    t.require(x.rank > 2, f"an input of {text(x.shape)} has no spatial axis")
    if not is_static(x.shape[1:2]):
        raise Undecided("a pool's number of channels is dynamic")
    asked = _as_asked(t, x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = tuple(_slide(t, axis, auto_pad, bool(ceil_mode)) for axis in asked)
    out = Tensor((*x.shape[:2], *(axis.count for axis in window)), x.dtype)
    largest = t.node.op_type == "MaxPool"
    operands = (Operand.over(x, x.shape),)
    y = t.add(Pool(t.node, operands, out, window, largest, bool(count_include_pad)))
    if not (largest and any(t.used[1:])):
        return y, None
    t.require(storage_order in (0, 1), f"storage_order is {storage_order}, but must be 0 or 1")
    indices = Tensor(out.shape, np.dtype(np.int64))
    return y, t.add(Locate(t.node, operands, indices, window, bool(storage_order)))


def _per_axis(t: Trace, name: str, given: Ints, length: int, least: int) -> list[int]:
    values = list(given or [least] * length)
    t.require(len(values) == length, f"{name} is {values}, but this input needs {length} values")
    t.require(
        least <= min(values) and max(values) <= MAX_EXTENT, f"{name} {values} must lie in [{least}, 2^24]"
    )
    return values


def _as_asked(
    t: Trace, sizes: Shape, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> Window:
    """The window as the attributes give it, before `auto_pad`, and with no positions yet."""
    t.require(
        auto_pad in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad {auto_pad!r} is unknown"
    )
    rank = len(sizes)
    named = {"the kernel's shape": kernel, "strides": strides, "dilations": dilations}
    steps = [_per_axis(t, name, given, rank, 1) for name, given in named.items()]
    pads = _per_axis(t, "pads", pads, 2 * rank, 0)
    t.require(auto_pad != "VALID" or not any(pads), f"auto_pad is VALID, but pads is {pads}")
    return tuple(map(Axis, sizes, [0] * rank, *steps, pads[:rank], pads[rank:]))


def _slide(t: Trace, axis: Axis, auto_pad: str, ceil_mode: bool = False) -> Axis:
    size, stride, before, after = axis.size, axis.stride, axis.before, axis.after
    if auto_pad.startswith("SAME"):
        count = (size + (stride - 1)) // stride
        total = maximum((count - 1) * stride + axis.span - size, 0)
        before = (total + (auto_pad == "SAME_LOWER")) // 2
        return Axis(size, count, axis.taps, stride, axis.dilation, before, total - before)
    travel = size + (before + after - axis.span + (stride - 1) * ceil_mode)
    t.require(travel >= 0, f"its window of {axis.span} is wider than an axis of {size} with its padding")
    count = (travel + stride) // stride
    if ceil_mode:  # a window must start before the data ends
        count = minimum(count, (size + (before + stride - 1)) // stride)
    return Axis(size, count, axis.taps, stride, axis.dilation, before, after)


def _spread(t: Trace, window: Window, auto_pad: str, output_padding: Ints, output_shape: Ints) -> Window:
    """A transposed convolution's window, which has a position for each input."""
    rank, axes = len(window), []
    t.require(
        np.prod([axis.stride for axis in window], dtype=float) <= MAX_PHASES,
        "its strides multiply to over 4096",
    )
    extras = _per_axis(t, "output_padding", output_padding, rank, 0)
    wanted = _per_axis(t, "output_shape", output_shape[-rank:], rank, 1) if output_shape else [0] * rank
    for axis, extra, asked in zip(window, extras, wanted, strict=True):
        full: Size = axis.size * axis.stride + (axis.span + extra - axis.stride)
        before, after = axis.before, axis.after
        if asked or auto_pad.startswith("SAME"):
            if isinstance(total := full - (asked or axis.size * axis.stride), Expr):
                raise Undecided("a ConvTranspose's padding depends on a dynamic size")
            before = max((total + (auto_pad != "SAME_UPPER")) // 2, 0)  # a larger output grows at its end
            after = total - before
        size = full - (before + after)
        t.require(size >= 1, f"its pads leave nothing of an axis of {full}")
        axes.append(Axis(size, axis.size, axis.taps, axis.stride, axis.dilation, before, after))
    return tuple(axes)
