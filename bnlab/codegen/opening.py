"""The comment that generated text opens with: a model's shapes, and each step's formula and launches."""

import re
from collections.abc import Iterator

from bnlab.codegen.expr import Size, in_full
from bnlab.codegen.operators.dims import text
from bnlab.codegen.program import Buffer, Launch, MatrixProduct, Program, Step

_WIDTH = 110
_LONGEST = 44  # characters of an expression that is still worth reading here


def describe(program: Program) -> str:
    """Only bnlab's own words go in, never a name from the model's file."""
    inputs, outputs = (", ".join(map(_tensor, side)) or "none" for side in (program.inputs, program.outputs))
    sizes = ", ".join(map(str, program.sizes))
    shapes = f"{inputs} -> {outputs}" + f", for any {sizes}" * bool(sizes)
    lines = [shapes]
    if len(shapes) > _WIDTH:  # a line for each tensor
        lines = re.split(r"(?<=,) (?=(?:in|out)put\d)| (?=->)", shapes)
    for number, step in enumerate(program.steps, 1):
        lines += _step(program, number, step)
    return "\n".join(f"// {line}" for line in lines)


def _tensor(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype} {text((buffer.size,) if buffer.shape is None else buffer.shape)}"


def _step(program: Program, number: int, step: Step) -> Iterator[str]:
    heading = f"Step {number}, {step.title}:"
    if len(step.formula) == 1:
        yield f"{heading} {step.formula[0]}"
    else:
        yield from (heading, *(f"    {line}" for line in step.formula))
    for index, (guard, strategy) in enumerate(step.reachable()):
        condition = _short(guard) or "the sizes suit it"
        when = f"{'Else if' if index else 'If'} {condition}, " if guard != 1 else "Otherwise, " * bool(index)
        yield f"  {when}{strategy.why if when else strategy.why[0].upper() + strategy.why[1:]}:"
        yield from (f"    {_launch(program, launch)}" for launch in strategy.launches)


def _launch(program: Program, launch: Launch | MatrixProduct) -> str:
    if isinstance(launch, MatrixProduct):
        return "a matrix product from the library"
    name = program.functions[launch.function]
    if program.target == "cpp":
        return name  # `run`, at the end of the text, shows its tasks
    grid, threads = _short(*launch.grid), _short(*launch.block)
    return f"{name}, {_count(grid, 'block')} of {_count(threads, 'thread')}" if grid and threads else name


def _short(*sizes: Size) -> str | None:
    printed = " x ".join(str(in_full(size)) for size in sizes)
    return printed if len(printed) <= _LONGEST else None


def _count(number: str, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != '1')}"
