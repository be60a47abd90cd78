"""Small questions about nodes and values that every pass asks."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

Dims = tuple[int | str | None, ...]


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


def dims_of(value: ir.Value | None) -> Dims | None:
    """A declared shape as plain data: a size, a symbol's name or None for each axis."""
    if value is None or value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape)


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.value


def has_reference(node: ir.Node) -> bool:
    """Whether a node in a function takes an attribute from the function's caller."""
    return any(attribute.is_ref() for attribute in node.attributes.values())


def every_node(model: ir.Model) -> Iterator[tuple[ir.Node, str, int]]:
    """Each node, in subgraphs and functions too, with where it is ("" at the top level) and its opset."""

    def walk(graph: ir.Graph, scope: str, opset: int) -> Iterator[tuple[ir.Node, str, int]]:
        for node in graph:
            yield node, scope, opset
            for inner in subgraphs_of(node):
                yield from walk(inner, f"{scope} > " * bool(scope) + f"subgraph of {title(node)}", opset)

    opset = model.opset_imports.get("", 1)
    yield from walk(model.graph, "", opset)
    for function in model.functions.values():
        yield from walk(function.graph, f"function {function.name!r}", function.opset_imports.get("", opset))
