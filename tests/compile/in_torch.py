"""PyTorch in float64, as the judge of models of convolutions and pools."""

import math

import numpy as np
import pytest
from onnx import helper, numpy_helper

torch = pytest.importorskip("torch")
F = torch.nn.functional


def in_torch(proto, *inputs):
    """The outputs, in float64."""
    values = {each.name: numpy_helper.to_array(each) for each in proto.graph.initializer}
    values |= {each.name: x for each, x in zip(proto.graph.input, inputs, strict=True)}
    values = {name: torch.from_numpy(array.astype(np.float64)) for name, array in values.items()}
    for node in proto.graph.node:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        values[node.output[0]] = _OPERATORS[node.op_type](*map(values.get, node.input), **attributes)
    return [values[each.name].numpy() for each in proto.graph.output]


def _geometry(x, kernel, strides=None, dilations=None, pads=None, auto_pad=b"", **_):
    """The strides, the dilations, the spans, and the (before, after) of each axis."""
    rank = len(kernel)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    ends = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith(b"SAME"):
        axes = zip(x.shape[2:], strides, spans, strict=True)
        ends = [_halves((math.ceil(n / s) - 1) * s + span - n, auto_pad) for n, s, span in axes]
    return strides, dilations, spans, ends


def _halves(total, auto_pad):
    less = max(total, 0) // 2
    return (less, max(total, 0) - less)[:: 1 if auto_pad == b"SAME_UPPER" else -1]


def _padded(x, ends, value=0):
    return F.pad(x, [amount for pair in reversed(ends) for amount in pair], value=value)


def _conv(x, w, bias=None, group=1, **attributes):
    strides, dilations, _, ends = _geometry(x, w.shape[2:], **attributes)
    return getattr(F, f"conv{x.ndim - 2}d")(_padded(x, ends), w, bias, strides, 0, dilations, group)


def _conv_transpose(x, w, bias=None, group=1, output_padding=None, output_shape=None, **attributes):
    strides, dilations, _, ends = _geometry(x, w.shape[2:], **attributes)
    y = getattr(F, f"conv_transpose{x.ndim - 2}d")(
        x, w, None, strides, 0, output_padding or 0, group, dilations
    )
    auto_pad = attributes.get("auto_pad", b"")
    if output_shape or auto_pad.startswith(b"SAME"):
        wanted = output_shape or np.multiply(x.shape[2:], strides).tolist()
        totals = np.subtract(y.shape[2:], wanted).tolist()
        ends = [_halves(total, auto_pad) if total >= 0 else (0, total) for total in totals]
    y = _padded(y, [(-before, -after) for before, after in ends])
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def _windows(x, inside, padding, beyond, kernel_shape, ceil_mode=0, **attributes):
    """`inside`, which has the shape of x, with a last axis that lists each window's elements."""
    strides, dilations, spans, ends = _geometry(x, kernel_shape, **attributes)
    y = _padded(_padded(inside, ends, padding), [(0, (s - 1) * ceil_mode) for s in strides], beyond)
    for axis, (stride, dilation, span, (before, _)) in enumerate(
        zip(strides, dilations, spans, ends, strict=True), 2
    ):
        y = y.unfold(axis, span, stride)[..., ::dilation]
        if ceil_mode:  # no window starts past the data
            y = y.narrow(axis, 0, min(y.shape[axis], math.ceil((x.shape[axis] + before) / stride)))
    return y.flatten(x.ndim)


def _average_pool(x, count_include_pad=0, **attributes):
    terms = _windows(x, torch.ones_like(x), count_include_pad, 0, **attributes).sum(-1)
    return _windows(x, x, 0, 0, **attributes).sum(-1) / terms


_OPERATORS = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": lambda x, **attributes: _windows(x, x, -math.inf, -math.inf, **attributes).amax(-1),
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "BatchNormalization": lambda x, scale, bias, mean, var, **_: F.batch_norm(
        x, mean, var, scale, bias, eps=float(np.float32(1e-5))
    ),
    "Transpose": lambda x, perm: x.permute(perm),
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "HardSwish": F.hardswish,
    "Add": torch.add,
    "Mul": torch.mul,
}
