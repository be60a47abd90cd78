"""Concat and Gather on data: one copy for each operand."""

import numpy as np

from bnlab.codegen.expr import Size, ceil_div
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import THREADS, Context, KernelBuilder, tasks_for
from bnlab.codegen.operators.work import Splice
from bnlab.codegen.program import Strategy

_ELEMENTS_PER_TASK = 1 << 16


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    work, memory = group.head, context.memory
    assert isinstance(work, Splice)
    outer, length, inner = work.out.shape
    _, length = memory.within(work.out) or (0, length)
    launches = []
    start: Size = 0
    for operand in work.operands:
        kernel, given = KernelBuilder(context, work.out.dtype), operand.tensor.shape[1]
        if memory.within(operand.tensor):
            start += given
            continue
        kernel.pointer(memory[operand.tensor], "x")
        if work.picks is not None:  # as doubles, which hold any index exactly: buffers are floating-point
            kernel.pointer(memory.constant("picks", work.picks.astype(np.float64)), "picks")
        kernel.pointer(memory[work.out], "y", written=True)
        taken = given if work.picks is None else length
        named = {
            "outer": outer,
            "given": given,
            "taken": taken,
            "inner": inner,
            "start": start,
            "length": length,
        }
        sizes = {name: kernel.size(size, lifted=f"{name}_size") for name, size in named.items()}
        count = outer * taken * inner
        cuda = context.target == "cuda"
        grid = ceil_div(count, THREADS) if cuda else tasks_for(outer * taken, count, _ELEMENTS_PER_TASK)
        label = "concat" if work.picks is None else "gather"
        launches.append(
            kernel.launch("splice.j2", label, grid, THREADS, sizes=sizes, picks=label == "gather")
        )
        start += given
    if not launches:
        return (Strategy("in place", "each operand was written into its place", ()),)
    return (Strategy("copies", "each operand is copied into its place", tuple(launches)),)
