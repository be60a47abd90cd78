"""BatchNormalization. The tracer has read the opset's rules, and passes on what they come to."""

from bnlab.codegen.operators.dims import product, text
from bnlab.codegen.operators.trace import Trace, operator
from bnlab.codegen.operators.work import Normalize, Operand, Tensor, Train


@operator("BatchNormalization")
def batch_normalization(
    t: Trace, x: Tensor, *parameters: Tensor, eps: float, momentum: float, training: bool, per_element: bool
) -> tuple[Tensor | None, ...]:
    wanted = x.shape[1:] if per_element else x.shape[1:2] or (1,)
    for parameter in parameters:
        problem = f"a parameter has shape {text(parameter.shape)}, but needs {text(wanted)}"
        wanted = tuple(t.same(a, b, problem) for a, b in zip(wanted, parameter.shape, strict=True))
    channels = product(wanted)
    shape = (x.shape[0], channels) if per_element or x.rank == 1 else (x.shape[0], channels, *x.shape[2:])
    inputs = x.view(shape), *(parameter.view((channels,)) for parameter in parameters)
    operands = tuple(Operand.over(tensor, tensor.shape) for tensor in inputs)
    y = Tensor(shape, x.dtype)
    statistics: tuple[Tensor | None, ...] = ()
    if training:
        types = [parameter.dtype for parameter in parameters[2:]] * 2
        used = (*t.used[1:], False, False, False, False)
        statistics = tuple(Tensor((channels,), d) if u else None for d, u in zip(types, used, strict=False))
    t.add(
        Train(t.node, operands, y, eps, momentum, statistics)
        if training
        else Normalize(t.node, operands, y, eps)
    )
    restored = y.view(x.shape) if per_element or x.rank == 1 else y
    return restored, *(tensor and tensor.view(wanted) for tensor in statistics)
