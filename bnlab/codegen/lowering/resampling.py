"""Slice, Split, Pad and Resize. On the CPU, what is contiguous in both tensors is copied or blended whole."""

import math
from typing import Any

from bnlab.codegen.expr import Size, ceil_div, clamp, floor_div, maximum
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import ROW, THREADS, Context, KernelBuilder, offset, tasks_for
from bnlab.codegen.operators.dims import product
from bnlab.codegen.operators.work import Resample
from bnlab.codegen.program import Strategy

_PIECE = 1 << 14  # values
_TABLE_TAPS = 1024  # on a CPU thread's stack
_TAPS_PER_TASK = 1 << 16


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    work, cuda = group.head, context.target == "cuda"
    assert isinstance(work, Resample)
    kernel, x, shape = KernelBuilder(context, work.out.dtype), work.operands[0], work.out.shape
    for operand, name in zip(work.operands, ("x", "fill"), strict=False):
        kernel.pointer(context.memory[operand.tensor], name)
    kernel.pointer(context.memory[work.out], "y", written=True)

    changed = {axis: sampling for axis, sampling in enumerate(work.samplings) if sampling}
    last = max(changed)
    outer, inner = shape[: last + cuda], product(shape[last + 1 :])  # `row` counts through `outer`
    unchanged = [0 if axis in changed else stride for axis, stride in enumerate(x.strides[: len(outer)])]
    axes = []
    for axis, sampling in changed.items():
        start, step, divisor, rounding = (kernel.size(size, operand=True) for size in sampling.sizes)
        axes.append(
            {
                "number": axis,
                "sampling": sampling,
                "start": start,
                "position": f"{start} + " * (sampling.start != 0) + "i" + f" * {step}" * (sampling.step != 1),
                "divisor": divisor,
                "rounding": rounding,
                "length": kernel.size(x.tensor.shape[axis]),
                "stride": kernel.size(x.strides[axis], operand=True),
                "index": kernel.size(offset(ROW, outer, [int(i == axis) for i in range(len(outer))])),
            }
        )
    taps, rows = math.prod(sampling.taps for sampling in changed.values()), product(outer)
    text: dict[str, Any] = {
        "title": work.node.op_type,
        "axes": axes,
        "fills": len(work.operands) > 1,
        "tap_count": taps,
        "rows": kernel.size(rows, operand=True),
        "inner": kernel.size(inner),
        "start": kernel.size(offset(ROW, outer, unchanged)),
    }
    label = work.node.op_type.lower()
    if cuda:
        launch = kernel.launch(
            "resample.cu", label, ceil_div(work.out.size, THREADS), THREADS, ["model/taps.h"], **text
        )
        return (Strategy("elements", "one thread for each result", (launch,)),)
    shifts = taps == changed[last].step == changed[last].divisor == 1
    table = _TABLE_TAPS // changed[last].taps
    piece: Size = (
        maximum(floor_div(_PIECE, inner), 1) if shifts else clamp(floor_div(_PIECE, inner), 1, table)
    )
    tasks = tasks_for(ceil_div(shape[last], piece) * rows, work.out.size * taps, _TAPS_PER_TASK)
    text |= {"shifts": shifts, "table": table, "piece": kernel.size(piece), "count": kernel.size(shape[last])}
    launch = kernel.launch(
        "resample.cpp", label, tasks, headers=["vector.h", "model/fetch.h", "model/taps.h"], **text
    )
    return (Strategy("rows", "threads share the rows", (launch,)),)
