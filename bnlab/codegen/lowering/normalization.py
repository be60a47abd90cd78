"""A BN that follows no matrix product runs on the same kernels as `bnlab.batch_norm`."""

from typing import Any

import numpy as np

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
    sizes, axis = work.out.shape, work.axis if isinstance(work, Normalize) else 1
    shape = batchnorm.Shape(product(sizes[:axis]), sizes[axis], product(sizes[axis + 1 :]))
    place = context.target, shape, x, memory[group.out]
    shared: dict[str, Any] = {"scale": scale, "bias": bias, "residual": residual, "activation": activation}
    if isinstance(work, Normalize):
        shared["may_be_extreme"] = _may_be_extreme(work)
        return batchnorm.inference(*place, mean=mean, var=var, eps=work.eps, **shared).strategies
    new_mean, new_var, own_mean, own_var = (memory[t] if t else None for t in work.statistics)
    if new_mean or new_var:
        shared["running"] = batchnorm.Running(mean, var, new_mean, new_var, 1 - work.momentum)
    return batchnorm.train(*place, mean=own_mean, var=own_var, eps=work.eps, **shared).strategies


def _may_be_extreme(work: Normalize) -> bool:
    """False if the parameters are constants, and well inside the limits of templates/batchnorm/extremes.h."""
    values = [operand.tensor.value for operand in work.operands[1:]]
    if any(value is None for value in values):
        return True
    scale, bias, mean, var = (np.asarray(value, np.float64).ravel() for value in values)
    with np.errstate(all="ignore"):
        slope = abs(scale / np.sqrt(var + work.eps))
        ordinary = (np.max([slope, abs(mean), abs(bias)], axis=0) < 2.0**40) & (
            (slope > 2.0**-120) | (scale == 0)
        )
    return not ordinary.all()
