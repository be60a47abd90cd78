"""Rewrites a graph for an older opset. PyTorch writes 18 and later, and ONNX's converter gives up on CNNs.

Most changes follow from the operators' schemas: an attribute was added, or one became an input.
The few others are rules here. Whatever a rule gets wrong, export's check refuses.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from bnlab.errors import ModelError

# Inputs that had another name as attributes.
_FORMER_NAMES = {"constant_value": "value", "K": "k"}
_RULES: dict[str, tuple[int, Callable[..., Any]]] = {}


class _Lacks(Exception):
    """The older opset can't say this."""


def value_of(value: ir.Value | None) -> Any:
    """A constant's array, or None."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def constant(reader: ir.Node, array: Any) -> ir.Value:
    return _Builder(reader, 0).add("Constant", value=ir.tensor(np.asarray(array)))


def lower(model: ir.Model, opset: int) -> None:
    source = model.opset_imports[""]
    for node in model.graph.all_nodes():  # it also visits the nodes that a rule puts after this one
        try:
            since, rule = _RULES.get(node.op_type, (0, None))
            if rule and opset < since and not node.meta.get("lowered"):
                node.meta["lowered"] = True
                result = rule(_Builder(node, opset), *node.inputs, **_attributes(node, source))
                if result is not None:
                    _substitute(node, result)
                    continue
            _fit_schema(node, source, opset)
        except _Lacks as lack:
            raise ModelError(
                f"This module can't be written at opset {opset}, which has no {lack}. Pass a newer opset=."
            ) from None
    model.opset_imports[""] = opset


def _substitute(node: ir.Node, result: ir.Value) -> None:
    result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
    node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
    if any(value.uses() or value.is_graph_output() for value in node.outputs):
        raise _Lacks(node.op_type)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def _defaults(operator: str, opset: int) -> dict[str, Any]:
    return {
        name: ir.serde.deserialize_attribute(attribute.default_value).value
        for name, attribute in onnx.defs.get_schema(operator, opset).attributes.items()
        if attribute.default_value.name
    }


def _attributes(node: ir.Node, opset: int) -> dict[str, Any]:
    return _defaults(node.op_type, opset) | {name: each.value for name, each in node.attributes.items()}


def _fit_schema(node: ir.Node, source: int, opset: int) -> None:
    operator, node.version = node.op_type, None
    if operator == "Constant":  # it will be an initializer
        return
    if not onnx.defs.has(operator, opset):
        raise _Lacks(operator)
    old = onnx.defs.get_schema(operator, opset)
    new = onnx.defs.get_schema(operator, source)
    if old.since_version == new.since_version:
        return
    defaults = _defaults(operator, source)
    for name in [name for name in node.attributes if name not in old.attributes]:
        value = node.attributes.pop(name).value
        if value != defaults.get(name) and not (name == "dilations" and set(value) == {1}):
            raise _Lacks(f"{operator} with {name}={value}")
    if len(node.inputs) <= len(old.inputs) or len(new.inputs) <= len(old.inputs):
        return
    for formal, given in list(zip(new.inputs, node.inputs, strict=False))[len(old.inputs) :]:
        name = _FORMER_NAMES.get(formal.name, formal.name)
        if given is None:
            continue
        if name not in old.attributes or (array := value_of(given)) is None:
            raise _Lacks(f"{operator} with {name} as an input")
        kind = ir.AttributeType(int(old.attributes[name].type))  # type: ignore[call-overload]
        value = array.ravel().tolist() if kind == ir.AttributeType.INTS else array.item()
        node.attributes.add(ir.convenience.convert_attribute(name, value, kind))
    node.resize_inputs(len(old.inputs))


class _Builder:
    """Adds nodes after `node`, to replace it; constants go before it."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node, self.last, self.opset = node, node, opset

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """A Python number among the inputs gets the type of the node's first input."""
        dtype = getattr(self.node.inputs[0], "dtype", None) if self.node.inputs else None
        values = [
            x if x is None or isinstance(x, ir.Value) else constant(self.node, _typed(x, dtype))
            for x in inputs
        ]
        new = ir.node(operator, values, attributes, metadata_props=dict(self.node.metadata_props))
        new.meta["lowered"] = operator == self.node.op_type
        if operator == "Constant":
            self.node.prepend(new)
        else:
            self.last.append(new)
            self.last = new
        return new.outputs[0]

    def shape(self, value: ir.Value) -> ir.Shape:
        if value.shape is None:
            raise _Lacks(f"{self.node.op_type} for an input of unknown rank")
        return value.shape


def _typed(value: Any, dtype: ir.DataType | None) -> Any:
    return np.asarray(value, dtype.numpy()) if dtype and isinstance(value, float) else value


def _before(since: int, *operators: str) -> Callable[[Callable[..., Any]], None]:
    """A rule takes a node's inputs and attributes. It edits the node, or returns what replaces its output."""
    return lambda rule: _RULES.update(dict.fromkeys(operators, (since, rule)))


@_before(15, "CastLike")
def _cast_like(b: _Builder, x: ir.Value, like: ir.Value, **_: Any) -> ir.Value:
    if (dtype := like.dtype or b.node.outputs[0].dtype) is None:
        raise _Lacks("CastLike")
    return b.add("Cast", x, to=int(dtype))


@_before(15, "Shape")
def _shape(b: _Builder, x: ir.Value, start: int, end: int | None = None) -> ir.Value | None:
    if not start and end is None:
        return None
    return b.add("Gather", b.add("Shape", x), np.arange(len(b.shape(x)), dtype=np.int64)[start:end])


@_before(14, "Reshape")
def _reshape(b: _Builder, *_: ir.Value, allowzero: int) -> None:
    if 0 not in list(b.node.outputs[0].shape or ()):
        b.node.attributes.pop("allowzero", None)


@_before(18, "Split")
def _split(b: _Builder, x: ir.Value, *_: ir.Value, axis: int, num_outputs: int = 0) -> None:
    size = b.shape(x)[axis]
    if b.node.attributes.pop("num_outputs", None) and isinstance(size, int):
        part = -(-size // num_outputs)
        b.node.resize_inputs(2)
        b.node.replace_input_with(1, constant(b.node, np.diff([*range(0, size, part), size])))


@_before(10, "Slice")
def _slice(b: _Builder, *inputs: ir.Value, **_: Any) -> None:
    if len(inputs) == 5 and np.all(value_of(inputs[4]) == 1):
        b.node.resize_inputs(4)


@_before(13, "Softmax", "LogSoftmax")
def _softmax(b: _Builder, x: ir.Value, axis: int) -> ir.Value:
    """It used to span every axis from `axis` on."""
    swap = list(range(len(b.shape(x))))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    if swap == sorted(swap):
        return b.add(b.node.op_type, x, axis=len(swap) - 1)
    last = b.add(b.node.op_type, b.add("Transpose", x, perm=swap), axis=len(swap) - 1)
    return b.add("Transpose", last, perm=swap)


@_before(13, "Resize")
def _resize(b: _Builder, x: ir.Value, roi: Any = None, scales: Any = None, *_: Any, **how: Any) -> Any:
    if b.opset >= 11:  # these two were not optional
        for i, given in (1, roi), (2, scales):
            b.node.replace_input_with(i, given or constant(b.node, np.empty(0, np.float32)))
        return None
    if (how["mode"], how["coordinate_transformation_mode"]) != ("nearest", "asymmetric"):
        raise _Lacks(f"{how['mode']} Resize as PyTorch computes it")
    if value_of(scales) is None:
        sizes = zip(b.shape(x), b.shape(b.node.outputs[0]), strict=True)
        scales = np.array([m / n if isinstance(n, int) and isinstance(m, int) else 1 for n, m in sizes], "f")
    return b.add("Resize" if b.opset == 10 else "Upsample", x, scales, mode="nearest")


@_before(14, "HardSwish")
def _hard_swish(b: _Builder, x: ir.Value) -> ir.Value:
    return b.add("Mul", x, b.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@_before(18, "Mish")
def _mish(b: _Builder, x: ir.Value) -> ir.Value:
    return b.add("Mul", x, b.add("Tanh", b.add("Softplus", x)))


@_before(12, "GreaterOrEqual", "LessOrEqual")
def _or_equal(b: _Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.add("Or", b.add(b.node.op_type.removesuffix("OrEqual"), x, y), b.add("Equal", x, y))


@_before(17, "LayerNormalization")
def _layer_norm(
    b: _Builder, x: ir.Value, scale: ir.Value, bias: Any = None, *, axis: int, epsilon: float, **_: Any
) -> ir.Value:
    axes = np.arange(len(b.shape(x)), dtype=np.int64)[axis:]
    centred = b.add("Sub", x, b.add("ReduceMean", x, axes))
    variance = b.add("ReduceMean", b.add("Mul", centred, centred), axes)
    y = b.add("Mul", b.add("Div", centred, b.add("Sqrt", b.add("Add", variance, epsilon))), scale)
    return y if bias is None else b.add("Add", y, bias)
