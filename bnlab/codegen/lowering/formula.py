"""What a step computes, in a line for each node. It goes into comments, so it holds no user's text."""

import math
import re

from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.memory import Memory, roles_of
from bnlab.codegen.operators.work import (
    Convolve,
    Map,
    Normalize,
    Product,
    Reduce,
    Slide,
    Softmax,
    Splice,
    Train,
    Work,
)

_LITERAL = re.compile(r"Real\((\([^()]*\)|[^()]*)\)")  # Real(0.5), or Real((1e308 * 10)) for infinity
_FUNCTIONS = {
    "error_function": "erf",
    "exponential": "exp",
    "hyperbolic_tangent": "tanh",
    "inverse_sinh": "asinh",
    "inverse_tan": "atan",
    "logarithm": "log",
    "magnitude": "abs",
    "raised": "pow",
    "rounded_down": "floor",
    "rounded_up": "ceil",
    "sign_of": "sign",
    "square_root": "sqrt",
}


def formula_of(group: Group, memory: Memory) -> tuple[str, ...]:
    """A constant goes by its role, and `v` is a value that stays on chip from one line to the next."""
    on_chip = {work.out.memory for work in group.work}
    kept, names = group.kept, list[str]()
    lines: list[str] = []
    for before, work in zip([None, *group.work], group.work, strict=False):
        # Gemm is a product and then a sum, which share a line.
        joined = isinstance(before, Product | Convolve) and before.node is work.node
        v = lines.pop() if joined else "v"
        names[len(lines) :] = [kept.get(work.out, "v")]
        tensors = (operand.tensor.memory for operand in work.operands)
        operands = [
            kept.get(tensor, v)
            if tensor in on_chip
            else role
            if tensor.value is not None
            else memory[tensor].name
            for tensor, role in zip(tensors, roles_of(work), strict=True)
        ]
        lines.append(_expression(work, operands))
    names[-1] = memory[group.out].name
    return tuple(f"{name} = {line}" for name, line in zip(names, lines, strict=True))


def _expression(work: Work, operands: list[str]) -> str:
    x = operands[0]
    match work:
        case Map() if work.formula != "{0}":
            formula = _LITERAL.sub(_number, work.formula.replace("indicator<V>", ""))
            return re.sub(r"\w+", lambda word: _FUNCTIONS.get(word[0], word[0]), formula).format(*operands)
        case Product():
            # Constant weights count as (k, n), however they are stored.
            transposed = (
                each.tensor.value is None and each.strides[-1] not in (0, 1) for each in work.operands
            )
            return " @ ".join(name + ".T" * flag for name, flag in zip(operands, transposed, strict=True))
        case Normalize() | Train():
            _, scale, bias, *stored = operands
            mean, var = stored if isinstance(work, Normalize) else ("batch_mean", "batch_var")
            return f"({x} - {mean}) / sqrt({var} + eps) * {scale} + {bias}"
        case Slide():
            kernel, stride = (
                "x".join(str(getattr(axis, name)) for axis in work.window) for name in ("taps", "stride")
            )
            return f"{work.node.op_type.lower()}({', '.join(operands)}, kernel={kernel}, stride={stride})"
        case Softmax():
            return f"{'log_' * work.log}softmax({x})"
        case Reduce():
            return f"{work.kind}({x}, axes={list(work.axes)})"
        case Splice(picks=None):
            return f"concat({', '.join(operands)})"
    return f"{work.node.op_type.lower()}({', '.join(operands)})"


def _number(literal: re.Match[str]) -> str:
    return f"{math.prod(map(float, literal[1].strip('()').split('*'))):g}"
