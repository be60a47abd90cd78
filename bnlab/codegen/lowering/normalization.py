"""A BN that follows no matrix product runs on the same kernels as `bnlab.batch_norm`."""

from functools import partial

from bnlab.codegen import batchnorm
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import Context
from bnlab.codegen.operators.dims import product
from bnlab.codegen.operators.work import Map, Normalize, Train
from bnlab.codegen.program import Strategy


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    work, memory = group.head, context.memory
    assert isinstance(work, Normalize | Train)
    x, scale, bias, mean, var = (memory[operand.tensor] for operand in work.operands)
    residual = activation = None
    for stage in group.stages:
        assert isinstance(stage.work, Map)
        if not (activation := stage.work.activation):
            residual = memory[stage.work.operands[1 - stage.slot].tensor]
    outer, channels, *inner = work.out.shape
    build = partial(
        batchnorm.train if isinstance(work, Train) else batchnorm.inference,
        context.target,
        batchnorm.Shape(outer, channels, product(inner)),
        x,
        memory[group.out],
        scale=scale,
        bias=bias,
        eps=work.eps,
        residual=residual,
        activation=activation,
    )
    if isinstance(work, Normalize):
        return build(mean=mean, var=var).strategies
    new_mean, new_var, batch_mean, batch_var = (tensor and memory[tensor] for tensor in work.statistics)
    running = (
        batchnorm.Running(mean, var, new_mean, new_var, 1 - work.momentum) if new_mean or new_var else None
    )
    return build(mean=batch_mean, var=batch_var, running=running).strategies
