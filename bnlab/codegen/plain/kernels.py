"""One function for each kind of work: it names the axes and buffers for a template in templates/plain/."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import singledispatch

import numpy as np

from bnlab.codegen.expr import Expr, Size
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import Context
from bnlab.codegen.operators.work import (
    Map,
    Normalize,
    Operand,
    Product,
    Reduce,
    Resample,
    Softmax,
    Splice,
    Tensor,
    Train,
    Work,
)
from bnlab.codegen.plain.axes import Axis, stored_order, tensor_axes
from bnlab.codegen.plain.formulas import Formulas
from bnlab.codegen.plain.writer import launch
from bnlab.codegen.program import Buffer, Launch
from bnlab.dtypes import FLOAT64

_BN_INPUTS = ("x", "scale", "bias", "mean", "var")
_BN_STATISTICS = ("new_mean", "new_var", "saved_mean", "saved_var")


@singledispatch
def launches(work: Work, group: Group, context: Context) -> Iterator[Launch]:
    """`work` is the head of `group`."""
    raise NotImplementedError(f"{type(work).__name__} has no plain kernel")


@launches.register
def _elementwise(work: Map, group: Group, context: Context) -> Iterator[Launch]:
    axes = tensor_axes(work.out.shape)
    formulas = Formulas(group, axes)
    each = axes if formulas.needs_axes else [Axis("i", work.out.size)]
    yield launch(
        context, "elementwise", each, formulas.reads, {"y": group.out},
        label=_label(work), operator=work.node.op_type, axes_of_y=each, lines=formulas.lines,
        inputs=formulas.axes_of if formulas.needs_axes else {},
    )  # fmt: skip


@launches.register
def _product(work: Product, group: Group, context: Context) -> Iterator[Launch]:
    (a, b), (*sizes, rows, columns) = work.operands, work.out.shape
    batch = [Axis(f"batch{i if len(sizes) > 1 else ''}", size) for i, size in enumerate(sizes)]
    m, n, k = Axis("m", rows), Axis("n", columns), Axis("k", work.k)
    each = [*batch, m, n]
    formulas = Formulas(group, each, start="sum")
    yield launch(
        context, "product", each, {"a": a.tensor, "b": b.tensor, **formulas.reads}, {"y": group.out},
        axes=[*each, k], label=_label(work), axes_of_y=each, lines=formulas.lines,
        a=_matrix_axes([*batch, m, k], a), b=_matrix_axes([*batch, k, n], b),
    )  # fmt: skip


def _matrix_axes(axes: Sequence[Axis], operand: Operand) -> list[Axis]:
    """As they are stored. A matrix keeps both of its axes, even one of size 1."""
    *batch, rows, columns = axes
    order = stored_order(axes, operand.strides)
    if 1 in (rows.size, columns.size):  # either order would do, and the strides don't tell
        transposed = operand.tensor.shape[-2:] != (rows.size, columns.size)
    else:
        transposed = order[-2:] == [columns, rows]
    return [*(axis for axis in order if axis in batch), *((columns, rows) if transposed else (rows, columns))]


@launches.register
def _inference(work: Normalize, group: Group, context: Context) -> Iterator[Launch]:
    reads = dict(zip(_BN_INPUTS, (operand.tensor for operand in work.operands), strict=True))
    yield _normalise(work.out, reads, {"eps": float(work.eps)}, context)


@launches.register
def _training(work: Train, group: Group, context: Context) -> Iterator[Launch]:
    x, scale, bias, old_mean, old_var = (operand.tensor for operand in work.operands)
    axes = n, c, *rest = tensor_axes(x.shape)
    batch = {name: Buffer(name, FLOAT64, c.size, "scratch") for name in ("batch_mean", "batch_std")}
    wanted = {name: tensor for name, tensor in zip(_BN_STATISTICS, work.statistics, strict=True) if tensor}
    old = {"old_mean": old_mean, "old_var": old_var}
    reads = {"x": x, **{name: tensor for name, tensor in old.items() if name.replace("old", "new") in wanted}}
    yield launch(
        context, "batch_statistics", [c], reads, {**batch, **wanted},
        {"eps": float(work.eps), "momentum": float(work.momentum)},
        axes=axes, x=axes, over=[n, *rest], wanted=wanted, may_be_empty=_may_be_empty([n, *rest]),
    )  # fmt: skip
    yield _normalise(work.out, {"x": x, "scale": scale, "bias": bias, **batch}, {}, context)


def _normalise(
    y: Tensor, reads: Mapping[str, Tensor | Buffer], numbers: dict[str, float], context: Context
) -> Launch:
    axes = tensor_axes(y.shape)
    return launch(
        context, "batch_norm", axes, reads, {"y": y}, numbers,
        x=axes, training="batch_mean" in reads, float64_scale=reads["scale"].dtype == FLOAT64,
    )  # fmt: skip


@launches.register
def _softmax(work: Softmax, group: Group, context: Context) -> Iterator[Launch]:
    outer, k, inner = map(Axis, ("outer", "k", "inner"), work.out.shape)
    row, after = (Axis("n", outer.size), []) if inner.size == 1 else (outer, [inner])
    yield launch(
        context, "softmax", [row, *after],
        {"x": work.operands[0].tensor}, {"y": work.out},
        label=_label(work), log=work.log, axes=[row, k], x=[row, k, *after], may_be_empty=_may_be_empty([k]),
    )  # fmt: skip


@launches.register
def _reduce(work: Reduce, group: Group, context: Context) -> Iterator[Launch]:
    x = work.operands[0].tensor
    axes = tensor_axes(x.shape)
    over = [axes[position] for position in work.axes]
    yield launch(
        context, "reduce", [axis for axis in axes if axis not in over], {"x": x}, {"y": work.out},
        axes=axes, x=axes, over=over, label=work.kind, kind=work.kind,
    )  # fmt: skip


@launches.register
def _resample(work: Resample, group: Group, context: Context) -> Iterator[Launch]:
    reads = dict(zip(("x", "fill"), (operand.tensor for operand in work.operands), strict=False))
    y = tensor_axes(work.out.shape)
    x, changed, numbers = list(y), [], dict[str, Size | float]()
    for position, sampling in enumerate(work.samplings):
        if sampling:
            index = y[position].index
            x[position] = Axis(f"in_{index}", reads["x"].shape[position])
            changed.append({"index": index, "source": x[position], "sampling": sampling})
            names = (f"{name}_{index}" for name in ("start", "step", "divisor", "rounding"))
            numbers.update(zip(names, sampling.sizes, strict=True))
            if weights := sampling.filter:
                numbers |= {f"radius_{index}": weights.radius, f"scale_{index}": weights.scale}
                numbers["a"] = float(weights.cubic or 0)
    yield launch(
        context, "resample", y, reads, {"y": work.out}, numbers,
        axes=[*y, *x], label=_label(work), operator=work.node.op_type, x=x, y=y, changed=changed,
        fills="fill" in reads,
    )  # fmt: skip


@launches.register
def _splice(work: Splice, group: Group, context: Context) -> Iterator[Launch]:
    y, parts = {"y": work.out}, [operand.tensor for operand in work.operands]
    if work.picks is not None:
        axes = [*map(Axis, ("outer", "k", "inner"), work.out.shape)]
        x, indices = parts[0], context.memory.constant("indices", work.picks.astype(np.float64))
        yield launch(context, "gather", axes, {"x": x, "indices": indices}, y, {"LENGTH": x.shape[1]})
        return
    start: Size = 0
    for x in parts:
        axes = [*map(Axis, ("outer", "k", "inner"), x.shape)]
        yield launch(context, "concat", axes, {"x": x}, y, {"LENGTH": work.out.shape[1], "start": start})
        start += x.shape[1]


def _label(work: Work) -> str:
    """LeakyRelu as leaky_relu. An operator's type is one of bnlab's own words, unlike a node's name."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", work.node.op_type.replace("MatMul", "Matmul")).lower()


def _may_be_empty(axes: Sequence[Axis]) -> bool:
    return any(isinstance(axis.size, Expr) or axis.size == 0 for axis in axes)
