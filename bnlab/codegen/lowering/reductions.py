"""Softmax and means. Both sum in double; on CUDA a thread or a whole block works on each result."""

from bnlab.codegen.expr import Size, all_of, any_of, ceil_div
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import COLUMN, ROW, Context, KernelBuilder, offset, runs, tasks_for
from bnlab.codegen.operators.dims import dense_strides, product
from bnlab.codegen.operators.work import Mean, Softmax
from bnlab.codegen.program import Launch, Strategy
from bnlab.dtypes import FLOAT64

_THREADS = 128
_FEW_VALUES = 32
_MANY_RESULTS = 8192
_VALUES_PER_TASK = 1 << 14


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    work, x = group.head, group.head.operands[0].tensor
    assert isinstance(work, Softmax | Mean)
    axes = work.axes if isinstance(work, Mean) else (1,)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    reduced = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    results, count, strides = product(kept), product(reduced), dense_strides(x.shape)

    kernel = KernelBuilder(context, x.dtype)
    kernel.pointer(context.memory[x], "x")
    kernel.pointer(context.memory[work.out], "y", written=True)
    start, at = offset(ROW, kept, strides), offset(COLUMN, reduced, strides)
    sizes = {"results": results, "count": count, "start": start, "at": at}
    text = {name: kernel.size(size) for name, size in sizes.items()}
    template, label = (
        ("mean.j2", "mean") if isinstance(work, Mean) else ("softmax.j2", "log_" * work.log + "softmax")
    )
    log = isinstance(work, Softmax) and work.log

    def launch(name: str, grid: Size, team: int) -> tuple[Launch]:
        headers = ["sums.h"] * (x.dtype == FLOAT64) + ["model/block_reduce.h"] * (team > 1)
        return (kernel.launch(template, name, grid, _THREADS, headers, team=team, log=log, **text),)

    if context.target == "cpp":
        return (
            Strategy(
                "rows",
                "threads share the results",
                launch(label, tasks_for(results, x.size, _VALUES_PER_TASK), 1),
            ),
        )
    adjacent = int(any(stride == 1 for _, stride in runs(kept, strides)))
    return (
        Strategy(
            "threads",
            "few values for each result, or many adjacent results: one thread each",
            launch(label, ceil_div(results, _THREADS), 1),
            preferred=any_of(count <= _FEW_VALUES, all_of(adjacent, results >= _MANY_RESULTS)),
        ),
        Strategy(
            "blocks",
            "many values for each result: one block each",
            launch(f"{label}_block", results, _THREADS),
        ),
    )
