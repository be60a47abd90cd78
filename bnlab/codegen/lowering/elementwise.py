"""Elementwise kernels, with broadcasting and any order of axes."""

from collections.abc import Sequence
from typing import Any

from bnlab.codegen.expr import Size, all_of, ceil_div, equal
from bnlab.codegen.lowering.epilogue import EpilogueWriter, Term, epilogue_of, headers_for, title_of
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import THREADS, Context, KernelBuilder, runs, tasks_for
from bnlab.codegen.operators.dims import product
from bnlab.codegen.operators.work import Tensor
from bnlab.codegen.program import ALIGNED, Launch, Strategy

_PIECE = 4096  # columns that the CPU takes at a time
_BAND = 16  # rows, which are a cache line of a transposed operand
_ELEMENTS_PER_TASK = 1 << 15


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    epilogue = epilogue_of(group, context)
    terms = epilogue.terms
    unpacked = *epilogue.prepare, launch(terms, group.out, context)
    if context.target == "cpp":
        return (Strategy("vectors", "elementwise, a vector at a time", unpacked),)
    tensors = [group.out, *(operand.tensor for term in terms for operand in term.operands if operand)]
    pack = 16 // max(tensor.dtype.itemsize for tensor in tensors)
    columns = product(group.out.shape[_split(terms, group.out) :])
    return (
        Strategy(
            "packs",
            "elementwise; rows are whole 16-byte packs",
            (*epilogue.prepare, launch(terms, group.out, context, pack)),
            possible=all_of(ALIGNED, equal(columns % pack, 0)),
        ),
        Strategy("elements", "elementwise; rows aren't whole, aligned 16-byte packs", unpacked),
    )


def launch(terms: Sequence[Term], out: Tensor, context: Context, pack: int = 1) -> Launch:
    kernel, split = KernelBuilder(context, out.dtype), _split(terms, out)
    rows, columns = product(out.shape[:split]), product(out.shape[split:])
    writer = EpilogueWriter(kernel, out.shape, split, pack)
    statements = writer.statements(terms)
    kernel.pointer(context.memory[out], "y", written=True)
    label = "_".join(dict.fromkeys(term.comment.split(",")[0].lower() for term in terms[:3]))
    text: dict[str, Any] = {
        "title": title_of(terms),
        "statements": statements,
        "rows": kernel.size(rows),
        "columns": kernel.size(columns),
    }
    if context.target == "cpp":
        band, piece = (_BAND, _PIECE // _BAND) if writer.gathers else (1, _PIECE)
        pieces: Size = ceil_div(rows, band) * ceil_div(columns, piece)
        text.update(gathers=writer.gathers, band=band, piece=piece)
        tasks = tasks_for(pieces, out.size, _ELEMENTS_PER_TASK)
        return kernel.launch("map.cpp", label, tasks, headers=headers_for(context), **text)
    blocks, headers = ceil_div(out.size, THREADS * pack), ["pack.h", *headers_for(context)]
    label += "_packs" * (pack > 1)
    return kernel.launch("map.cu", label, blocks, THREADS, headers, pack=pack, loads=writer.loads, **text)


def _split(terms: Sequence[Term], out: Tensor) -> int:
    """The first axis from which every operand is walked by one stride."""
    operands = [operand for term in terms for operand in term.operands if operand]
    return next(
        axis
        for axis in range(out.rank + 1)
        if all(len(runs(out.shape[axis:], operand.strides[axis:])) <= 1 for operand in operands)
    )
