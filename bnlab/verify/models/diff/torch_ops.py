"""PyTorch's calls in ONNX's terms, so that a module's layer can be set beside a node and experimented on."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from bnlab.graph.batchnorm import PARAMETERS
from bnlab.runtime.arrays import to_numpy
from bnlab.verify.models.diff.steps import Node, Norm

Translation = tuple[dict[str, Any], list[Any]]  # attributes, and the inputs after the first

_SHELL = onnx.helper.make_model(
    onnx.GraphProto(name="part"), ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 19)]
)
# These may return their argument, but never write into it.
UNCHANGED = {"contiguous", "cpu", "dropout", "dropout2d", "flatten", "float", "to", "type_as"}
_NAMES = {
    "Attention": "scaled_dot_product_attention multi_head_attention_forward",
    "AveragePool": "avg_pool",
    "BatchNormalization": "batch_norm",
    "Cast": "to float half double bfloat16 type_as",
    "Clip": "hardtanh relu6 clamp",
    "Concat": "cat",
    "Dropout": "dropout alpha_dropout feature_dropout feature_alpha_dropout",
    "Div": "truediv itruediv",
    "Add": "iadd radd",
    "Mul": "imul rmul",
    "Sub": "isub",
    "GRU": "gru",
    "Gemm": "linear addmm",
    "GlobalAveragePool": "adaptive_avg_pool",
    "GlobalMaxPool": "adaptive_max_pool",
    "HardSigmoid": "hardsigmoid",
    "HardSwish": "hardswish",
    "Identity": "clone contiguous cpu detach",
    "LSTM": "lstm",
    "MatMul": "matmul bmm mm",
    "ReduceMax": "amax",
    "ReduceMean": "mean",
    "Reshape": "view unflatten",
    "Resize": "interpolate",
    "Swish": "silu",
    "Transpose": "permute movedim t",
}
_OPS = {name: op for op, names in _NAMES.items() for name in names.split()}
_RESIZE_MODES: dict[str, dict[str, Any]] = {
    "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "nearest-exact": {"nearest_mode": "round_prefer_ceil"},
    "bicubic": {"mode": "cubic"},
    **{mode: {"mode": "linear"} for mode in ("linear", "bilinear", "trilinear")},
}


def op_of(called: str, args: Any, kwargs: Any) -> str:
    name = _family(called)
    op = _OPS.get(name) or name.title().replace("_", "")
    return "Identity" if op == "Dropout" and not _drops(*args, **kwargs) else op


def _drops(
    input: Tensor, p: float, training: bool = False, inplace: bool = False, train: bool = False
) -> bool:
    """torch.dropout says `train` where torch.nn.functional says `training`."""
    return bool(p and (training or train))


def norm(tensors: Mapping[str, Any], eps: float, training: bool, axis: int = 1) -> Norm:
    held = {
        role: to_numpy(t.detach().double()).ravel().copy() for role, t in tensors.items() if t is not None
    }
    size = max((vector.size for vector in held.values()), default=1)
    return Norm({"scale": np.ones(size), "bias": np.zeros(size)} | held, float(eps), bool(training), axis)


def norm_of(function: Any, args: Any, kwargs: Any) -> Norm | None:
    def read(
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Norm:
        return norm(
            dict(zip(PARAMETERS, (weight, bias, running_mean, running_var), strict=True)), eps, training
        )

    return read(*args, **kwargs) if function is torch.nn.functional.batch_norm else None


def nodes_of(
    called: str, args: Any, kwargs: Any, inputs: tuple[str, ...], outputs: tuple[str, ...], norm: Norm | None
) -> tuple[Node, ...]:
    """The ONNX node that does the same to one input, if there is one."""
    op, translate = op_of(called, args, kwargs), _TRANSLATIONS.get(_family(called))
    if len(inputs) != 1 or len(outputs) != 1:
        return ()
    found: Translation | None = None
    if norm and not norm.training and norm.axis == 1 and len(norm.values) == len(PARAMETERS):
        vectors = [torch.from_numpy(norm.values[role]).to(args[0].dtype) for role in PARAMETERS]
        op, found = "BatchNormalization", ({"epsilon": norm.eps}, vectors)
    elif translate:
        with suppress(TypeError, ValueError):  # an overload that the table doesn't know
            found = translate(*args, **kwargs)
    if found is None:
        return ()
    attributes, rest = found
    node = Node(onnx.helper.make_node(op, inputs, outputs, **attributes), {}, _SHELL)
    return (node.changed({i: to_numpy(t.detach()) for i, t in enumerate(rest, 1) if t is not None}),)


def _family(called: str) -> str:
    return re.sub(r"[123]d$", "", called.strip("_"))


def _each(size: Any, x: Tensor) -> list[int]:
    """One number for each spatial axis."""
    return np.broadcast_to(size, x.ndim - 2).tolist()


def _window(x: Tensor, stride: Any, padding: Any, dilation: Any) -> dict[str, Any]:
    window: dict[str, Any] = {"strides": _each(stride, x), "dilations": _each(dilation, x)}
    if isinstance(padding, str):
        return window | {"auto_pad": "SAME_UPPER" if padding == "same" else "VALID"}
    return window | {"pads": 2 * _each(padding, x)}


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Translation:
    return _window(x, stride, padding, dilation) | {"group": groups}, [weight, bias]


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Translation:
    attributes, rest = _conv(x, weight, bias, stride, padding, dilation, groups)
    return attributes | {"output_padding": _each(output_padding, x)}, rest


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Translation:
    window = _window(x, stride or kernel_size, padding, dilation)
    return window | {"kernel_shape": _each(kernel_size, x), "ceil_mode": int(ceil_mode)}, []


def _avg_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Translation | None:
    attributes = _max_pool(x, kernel_size, stride, padding, 1, ceil_mode)[0]
    return None if divisor_override else (attributes | {"count_include_pad": int(count_include_pad)}, [])


def _clip(x: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Translation:
    return {}, [torch.tensor(limit, dtype=x.dtype) for limit in (min_val, max_val)]


def _pad(x: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Translation:
    sides = np.pad(np.reshape(pad, (-1, 2))[::-1], ((x.ndim - len(pad) // 2, 0), (0, 0)))
    fill = None if value is None else torch.tensor(value, dtype=x.dtype)
    onnx_mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return {"mode": onnx_mode}, [torch.tensor(sides.T.ravel().tolist()), fill]


def _interpolate(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Translation | None:
    if antialias or recompute_scale_factor or mode not in _RESIZE_MODES:
        return None
    attributes = _RESIZE_MODES[mode]
    if align_corners:
        attributes = attributes | {"coordinate_transformation_mode": "align_corners"}
    if size is None:
        return attributes, [None, torch.tensor([1, 1, *_each(scale_factor, x)], dtype=torch.float32)]
    return attributes, [None, None, torch.tensor([*x.shape[:2], *_each(size, x)])]


def _plain(x: Tensor, inplace: bool = False) -> Translation:
    return {}, []


def _global_pool(x: Tensor, output_size: Any, **_: Any) -> Translation | None:
    return ({}, []) if set(_each(output_size, x)) == {1} else None


def _with_constant(x: Tensor, other: Any) -> Translation:
    return {}, [torch.as_tensor(other, dtype=x.dtype)]


_TRANSLATIONS: dict[str, Callable[..., Translation | None]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "linear": lambda x, weight, bias=None: ({"transB": 1}, [weight, bias]) if x.ndim == 2 else None,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_avg_pool": _global_pool,
    "adaptive_max_pool": _global_pool,
    "pad": _pad,
    "interpolate": _interpolate,
    "hardtanh": _clip,
    "relu6": lambda x, inplace=False: _clip(x, 0, 6),
    "hardsigmoid": lambda x, inplace=False: ({"alpha": 1 / 6}, []),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: ({"alpha": float(negative_slope)}, []),
    "elu": lambda x, alpha=1.0, inplace=False: ({"alpha": float(alpha)}, []),
    "softmax": lambda x, dim=None, **_: None if dim is None else ({"axis": dim}, []),
    **dict.fromkeys(["relu", "sigmoid", "tanh", "hardswish"], _plain),
    **dict.fromkeys(["add", "sub", "mul", "div", "matmul"], _with_constant),
}
