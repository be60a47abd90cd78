"""Convolution and pooling on the CPU, with the channels last, where a vector holds neighbouring channels."""

from bnlab.codegen.lowering.cpu_windows import channelwise, direct, winograd
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import Context
from bnlab.codegen.operators.work import Slide
from bnlab.codegen.program import Strategy


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    work = group.head
    assert isinstance(work, Slide)
    method = channelwise if work.is_channelwise else winograd if winograd.suits(work) else direct
    return (method.strategy(group, context),)
