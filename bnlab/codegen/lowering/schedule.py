"""Turns traced work into a Program, one step for each fused group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bnlab.codegen.expr import Expr
from bnlab.codegen.lowering import (
    copies,
    cpu_windows,
    cuda_windows,
    dense,
    elementwise,
    normalization,
    products,
    reductions,
    resampling,
)
from bnlab.codegen.lowering.channels_last import channels_last
from bnlab.codegen.lowering.concats import place_parts, with_shared_prefixes
from bnlab.codegen.lowering.formula import formula_of
from bnlab.codegen.lowering.fusion import Group, fits_batch_norm, group
from bnlab.codegen.lowering.kernel import Context
from bnlab.codegen.lowering.memory import Memory, roles_of
from bnlab.codegen.operators.work import (
    Locate,
    Map,
    Node,
    Normalize,
    Operand,
    Product,
    Resample,
    Slide,
    Splice,
    Tensor,
    Train,
    Work,
)
from bnlab.codegen.plain import strategies as plain_strategies
from bnlab.codegen.program import Program, Step, Strategy, Target
from bnlab.errors import InputError


@dataclass(frozen=True)
class Schedule:
    """`groups` and the program's steps go together, one to one."""

    program: Program
    groups: tuple[Group, ...]


def require_target(target: str) -> Target:
    if target not in ("cuda", "cpp"):
        raise InputError(f"Unknown target {target!r}. Use 'cuda' or 'cpp'.")
    return "cuda" if target == "cuda" else "cpp"


def schedule(
    work: Sequence[Work],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    sizes: Sequence[Expr],
    target: Target,
    *,
    fuse: bool,
    library: bool,
    plain: bool = False,
) -> Schedule:
    """`library` allows BLAS and cuBLAS for large matrix products. `plain` rules out that and fusion."""
    fuse = fuse and not plain
    has_windows = not plain and any(isinstance(item, Slide) for item in work)
    if fuse:
        work = with_shared_prefixes(work)
    if has_windows and target == "cpp":
        work, outputs = channels_last(work, outputs)
    work, outputs = _with_own_memory(work, outputs)
    groups = group(work, outputs, fuse, target)
    context = Context(target, Memory(inputs, outputs, padding=8 if target == "cpp" else 0), library)
    if fuse and has_windows and target == "cpp":
        place_parts(groups, outputs, context.memory)
    steps = []
    for each in groups:
        title = " + ".join(node.op_type for node in each.nodes)
        for item in each.work:
            context.memory.assign_roles([operand.tensor for operand in item.operands], roles_of(item))
        strategies = (plain_strategies if plain else _strategies)(each, context)
        nodes = tuple(node.name for node in each.nodes)
        steps.append(Step(title, strategies, nodes, formula_of(each, context.memory)))
    program = Program(target, context.memory.inputs, context.memory.outputs, tuple(steps), tuple(sizes))
    return Schedule(program, tuple(groups))


def _strategies(each: Group, context: Context) -> tuple[Strategy, ...]:
    match each.head:
        case Map():
            return elementwise.strategies(each, context)
        case Normalize() if not fits_batch_norm([stage.work for stage in each.stages]):
            return elementwise.strategies(each, context)
        case Slide():
            return (cuda_windows if context.target == "cuda" else cpu_windows).strategies(each, context)
        case Normalize() | Train():
            return normalization.strategies(each, context)
        case Resample():
            return resampling.strategies(each, context)
        case Locate():
            return plain_strategies(each, context)
        case Splice():
            return copies.strategies(each, context)
        case Product():
            return dense.strategies(each, context) or products.strategies(each, context)
    return reductions.strategies(each, context)


def _with_own_memory(work: Sequence[Work], outputs: Sequence[Tensor]) -> tuple[list[Work], list[Tensor]]:
    """Copy each output that is an input, a constant or another output, so that no two results alias."""
    work, owned = list(work), []
    unclaimed = {tensor for item in work for tensor in item.outputs}
    for index, tensor in enumerate(outputs):
        if tensor.memory in unclaimed:
            unclaimed.remove(tensor.memory)
        else:
            source, tensor = Operand.over(tensor, tensor.shape), replace(tensor, value=None, base=None)
            work.append(Map.copy(Node("Copy", f"to output {index}"), source, tensor))
        owned.append(tensor)
    return work, owned
