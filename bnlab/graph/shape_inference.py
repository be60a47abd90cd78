"""Shapes and types that ONNX can infer, kept beside the model so that it is not changed."""

from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from bnlab.graph.nodes import Dims, dims_of, subgraphs_of
from bnlab.graph.validate import subgraphs

_SMALL = 256  # larger initializers are weights, whose values can't decide a shape


class Inferred:
    """Shape inference runs lazily, when a value's shape or type is not declared."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model

    def dims(self, value: ir.Value | None) -> Dims | None:
        if value is None or value.shape is not None:
            return dims_of(value)
        tensor = self._types.get(value)
        if tensor is None or not tensor.HasField("shape"):
            return None
        return tuple(_size(dim) for dim in tensor.shape.dim)

    def dtype(self, value: ir.Value | None) -> np.dtype[Any] | None:
        if value is None:
            return None
        code = value.dtype or (self._types[value].elem_type if value in self._types else 0)
        return ir.DataType(code).numpy() if code else None

    @cached_property
    def _types(self) -> dict[ir.Value, Any]:
        # onnx-ir's own pass takes time quadratic in the number of initializers.
        graph = self._model.graph
        light = shell(self._model)
        light.graph.node.extend(map(ir.serde.serialize_node, graph))
        light.graph.input.extend(map(ir.serde.serialize_value, graph.inputs))
        declared = (value for node in graph for value in node.outputs if value.name and value.type)
        light.graph.value_info.extend(map(ir.serde.serialize_value, declared))
        for name, value in graph.initializers.items():
            tensor = value.const_value
            assert tensor is not None
            if tensor.size <= _SMALL:
                light.graph.initializer.append(ir.serde.serialize_tensor(tensor))
            else:
                light.graph.input.append(
                    onnx.helper.make_tensor_value_info(name, tensor.dtype, tensor.shape.numpy())
                )
        try:
            return _collect(graph, onnx.shape_inference.infer_shapes(light).graph)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return {}  # shapes are then unknown, which every caller allows for


def shell(model: ir.Model) -> onnx.ModelProto:
    """A model with the same opsets and functions, and an empty graph."""
    return onnx.helper.make_model(
        onnx.GraphProto(name="part"),
        ir_version=min(model.ir_version, 10),  # later versions add only types, and runtimes lag behind
        opset_imports=[onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()],
        functions=[ir.serde.serialize_function(function) for function in model.functions.values()],
    )


def _collect(graph: ir.Graph, proto: onnx.GraphProto) -> dict[ir.Value, Any]:
    by_name = {info.name: info.type.tensor_type for info in (*proto.input, *proto.value_info, *proto.output)}
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    found = {value: by_name[value.name] for value in values if value.name in by_name}
    for node, node_proto in zip(graph, proto.node, strict=True):
        for inner, inner_proto in zip(subgraphs_of(node), subgraphs(node_proto), strict=True):
            found |= _collect(inner, inner_proto)
    return found


def _size(dim: Any) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value)
    return None if dim.dim_param.startswith("unk__") else dim.dim_param or None
