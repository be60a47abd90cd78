"""What a step computes, in a line for each node. It goes into comments, so it holds no user's text."""

import re

from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.memory import Memory, roles_of
from bnlab.codegen.operators.work import Map, Mean, Normalize, Product, Softmax, Splice, Train, Work


def formula_of(group: Group, memory: Memory) -> tuple[str, ...]:
    """A constant goes by its role, and `v` is a value that stays on chip from one line to the next."""
    on_chip = {work.out.memory for work in group.work}
    lines: list[str] = []
    for before, work in zip([None, *group.work], group.work, strict=False):
        # Gemm is a product and then a sum, which share a line.
        v = lines.pop() if isinstance(before, Product) and before.node is work.node else "v"
        tensors = (operand.tensor.memory for operand in work.operands)
        operands = [
            v if tensor in on_chip else role if tensor.value is not None else memory[tensor].name
            for tensor, role in zip(tensors, roles_of(work), strict=True)
        ]
        lines.append(_expression(work, operands))
    return *(f"v = {line}" for line in lines[:-1]), f"{memory[group.out].name} = {lines[-1]}"


def _expression(work: Work, operands: list[str]) -> str:
    x = operands[0]
    match work:
        case Map():
            return re.sub(r"Real\(([^()]*)\)", r"\1", work.formula).format(*operands)
        case Product():
            return f"{x} @ {operands[1]}"
        case Normalize() | Train():
            _, scale, bias, *stored = operands
            mean, var = stored if isinstance(work, Normalize) else ("batch_mean", "batch_var")
            return f"({x} - {mean}) / sqrt({var} + eps) * {scale} + {bias}"
        case Softmax():
            return f"{'log_' * work.log}softmax({x})"
        case Mean():
            return f"mean({x}, axes={list(work.axes)})"
        case Splice(picks=None):
            return f"concat({', '.join(operands)})"
    return f"{work.node.op_type.lower()}({', '.join(operands)})"
