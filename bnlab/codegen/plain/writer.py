"""Makes a kernel from a template that holds only a comment and the C for one result.

A template is written as if every buffer held floats or doubles: `x[...]` reads one and `y[...] = ...;` writes
one. The conversions that halves need are added here, as are the threads or loops and the parameters.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bnlab.codegen import render
from bnlab.codegen.expr import Size, ceil_div
from bnlab.codegen.lowering.kernel import THREADS, Context
from bnlab.codegen.operators.dims import product
from bnlab.codegen.operators.work import Tensor
from bnlab.codegen.plain.axes import Axis, at, bracketed, coordinate, count, loops
from bnlab.codegen.program import Buffer, Function, Launch, Target
from bnlab.dtypes import BFLOAT16, C_NAMES, FLOAT16, FLOAT32, FLOAT64, SHORT_NAMES, DType

# For each type of halves: its header, and CUDA's functions from it to float and back.
_HALVES = {
    FLOAT16: ("f16.h", "__half2float", "__float2half"),
    BFLOAT16: ("bf16.h", "__bfloat162float", "__float2bfloat16"),
}
_HELPERS = {"KahanSum": "plain/kahan.h", "rescaled": "plain/rescaled.h"}


def launch(
    context: Context,
    template: str,
    each: Sequence[Axis],
    reads: Mapping[str, Tensor | Buffer],
    writes: Mapping[str, Tensor | Buffer],
    numbers: Mapping[str, Size | float] | None = None,
    *,
    axes: Sequence[Axis] = (),
    label: str = "",
    **variables: Any,
) -> Launch:
    """Run templates/plain/<template>.j2 for every index of the axes `each`; `i` counts those in order.

    The parameters are `reads`, `writes`, the limits of `axes` and `each`, and `numbers`. Besides `variables`,
    the template sees the functions of axes.py, and whether the first input is `float64`.
    """
    cuda, dtype = context.target == "cuda", next(iter(reads.values())).dtype
    buffers = {n: x if isinstance(x, Buffer) else context.memory[x] for n, x in {**reads, **writes}.items()}
    numbers = {**{axis.limit: axis.size for axis in (*axes, *each)}, **(numbers or {})}
    text = render.template(
        f"plain/{template}.j2",
        at=at,
        count=count,
        loops=loops,
        bracketed=bracketed,
        float64=dtype == FLOAT64,
        **variables,
    )
    comment, _, body = text.partition("\n\n")
    lines = [_with_conversions(line, buffers, context.target) for line in body.splitlines()]
    lines = (_in_threads if cuda else _in_loops)(each, lines)
    used = _names_in(lines)
    numbers = {name: value for name, value in numbers.items() if name in used}
    name = "_".join([label or template, *[SHORT_NAMES[dtype]] * (dtype != FLOAT32), "kernel"])
    source = render.template(
        "plain/kernel.j2",
        cuda=cuda,
        name=name,
        comment=comment,
        pointers=[f"{'const ' * (n in reads)}{C_NAMES[b.dtype]}* {n}" for n, b in buffers.items()],
        numbers=[f"{'double' if isinstance(v, float) else 'long long'} {n}" for n, v in numbers.items()],
        lines=lines,
    )
    headers = [_HALVES[b.dtype][0] for b in buffers.values() if b.dtype in _HALVES]
    headers += [header for helper, header in _HELPERS.items() if helper in used]
    function = Function(
        name, source, tuple(headers), includes=() if cuda else ("math.h",), parameters=(*buffers, *numbers)
    )
    arguments = (*buffers.values(), *numbers.values())
    if not cuda:
        return Launch(function, arguments, grid=())
    return Launch(function, arguments, (ceil_div(product(axis.size for axis in each), THREADS),), (THREADS,))


def _names_in(lines: Sequence[str]) -> set[str]:
    return {name for line in lines for name in re.findall(r"\b[A-Za-z_]\w*", line.partition("//")[0])}


def _in_threads(axes: Sequence[Axis], body: Sequence[str]) -> list[str]:
    used, lone = _names_in(body), len(axes) == 1
    thread = axes[0].index if lone and "i" not in used else "i"
    return [
        f"const long long {thread} = (long long)blockIdx.x * blockDim.x + threadIdx.x;",
        f"if ({thread} >= {count(axes)}) return;",
        *(
            f"const long long {axis.index} = {coordinate(axes, position)};"
            for position, axis in enumerate(axes)
            if axis.index in used and axis.index != thread
        ),
        *body,
    ]


def _in_loops(axes: Sequence[Axis], body: Sequence[str]) -> list[str]:
    if "i" in _names_in(body) and at(axes) != "i":
        body = [f"const long long i = {at(axes)};", *body]
    return loops(axes, *body).splitlines()


def _with_conversions(line: str, buffers: Mapping[str, Buffer], target: Target) -> str:
    halves = {name: buffer.dtype for name, buffer in buffers.items() if buffer.dtype in _HALVES}
    copy = re.fullmatch(r"\s*(\w+)\[[^]]*\] = (\w+)\[[^]]*\];", line)
    if copy and halves.get(copy[1]) == halves.get(copy[2]):
        return line
    for name, dtype in halves.items():
        widen, narrow = _conversions(dtype, target)
        line = re.sub(rf"\b{name}\[[^]]*\](?! = )", rf"{widen}(\g<0>)", line)
        line = re.sub(rf"(\b{name}\[[^]]*\]) = ([^;]*);", rf"\1 = {narrow}(\2);", line)
    return line


def _conversions(dtype: DType, target: Target) -> tuple[str, ...]:
    return _HALVES[dtype][1:] if target == "cuda" else ("widen", f"narrow<{C_NAMES[dtype]}>")
