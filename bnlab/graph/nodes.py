"""Small questions about nodes and values that every pass asks."""

from typing import Any

import onnx_ir as ir


def name_of(node: ir.Node) -> str:
    """What messages call a node: its name, or that of its first output if it has none."""
    return node.name or node.outputs[0].name or node.op_type


def title(node: ir.Node) -> str:
    return f"{node.op_type} node {name_of(node)!r}"


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether `node` is one of these standard operators."""
    return node is not None and node.domain == "" and node.op_type in op_types


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input, or None where it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def dims_of(value: ir.Value | None) -> tuple[int | str | None, ...] | None:
    """A declared shape as plain data: a size, a symbol's name or None for each axis."""
    if value is None or value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape)
