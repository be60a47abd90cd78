"""Softmax and reductions. Sums are doubles; on CUDA a thread or a whole block works on each result."""

from typing import Any

from bnlab.codegen.expr import Size, all_of, any_of, ceil_div
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import COLUMN, ROW, Context, KernelBuilder, offset, runs, tasks_for
from bnlab.codegen.operators.dims import dense_strides, product
from bnlab.codegen.operators.work import Reduce, Softmax
from bnlab.codegen.program import Launch, Strategy
from bnlab.dtypes import FLOAT64

_THREADS = 128
_FEW_VALUES = 32
_MANY_RESULTS = 8192
_VALUES_PER_TASK = 1 << 14
_VECTOR_VALUES_PER_TASK = 1 << 16


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    work, x = group.head, group.head.operands[0].tensor
    assert isinstance(work, Softmax | Reduce)
    axes = work.axes if isinstance(work, Reduce) else (1,)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    reduced = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    results, count, strides = product(kept), product(reduced), dense_strides(x.shape)

    kernel = KernelBuilder(context, x.dtype)
    kernel.pointer(context.memory[x], "x")
    kernel.pointer(context.memory[work.out], "y", written=True)
    start, at = offset(ROW, kept, strides), offset(COLUMN, reduced, strides)
    sizes = {"results": results, "count": count, "start": start, "at": at}
    text: dict[str, Any] = {name: kernel.size(size) for name, size in sizes.items()}
    template, label = (
        ("reduce.j2", work.kind)
        if isinstance(work, Reduce)
        else ("softmax.j2", "log_" * work.log + "softmax")
    )
    log = isinstance(work, Softmax) and work.log

    def launch(name: str, grid: Size, team: int) -> tuple[Launch]:
        headers = ["sums.h"] * (x.dtype == FLOAT64) + ["model/block_reduce.h"] * (team > 1)
        return (
            kernel.launch(template, name, grid, _THREADS, headers, team=team, log=log, kind=label, **text),
        )

    adjacent = any(stride == 1 for _, stride in runs(kept, strides))
    # A sum of doubles needs Kahan's method, which the kernel for one result at a time has.
    if context.target == "cpp" and isinstance(work, Reduce) and (work.kind == "max" or x.dtype != FLOAT64):
        *outer, width = [size for size, _ in runs(kept if adjacent else reduced, strides)] or [1]
        text |= {"width": kernel.size(width), "outer": kernel.size(product(outer), operand=True)}
        tasks = tasks_for(results, x.size, _VECTOR_VALUES_PER_TASK)
        headers = ["vector.h", "model/fetch.h", "model/totals.h"]
        vectors = kernel.launch(
            "reduce.cpp", label, tasks, headers=headers, kind=label, across=adjacent, **text
        )
        why = "each lane has a result of its own" if adjacent else "the lanes share each result's values"
        return (Strategy("vectors", why, (vectors,)),)
    if context.target == "cpp":
        return (
            Strategy(
                "rows",
                "threads share the results",
                launch(label, tasks_for(results, x.size, _VALUES_PER_TASK), 1),
            ),
        )
    return (
        Strategy(
            "threads",
            "few values for each result, or many adjacent results: one thread each",
            launch(label, ceil_div(results, _THREADS), 1),
            preferred=any_of(count <= _FEW_VALUES, all_of(int(adjacent), results >= _MANY_RESULTS)),
        ),
        Strategy(
            "blocks",
            "many values for each result: one block each",
            launch(f"{label}_block", results, _THREADS),
        ),
    )
