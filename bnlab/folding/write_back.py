"""Carry edits of a loaded model back into the ModelProto that it came from.

Serializing the edited model would drop whatever the loader does not hold, such as `training_info`,
sparse storage and fields of later versions of ONNX. A patch changes only what was edited.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import onnx
import onnx_ir as ir

from bnlab.graph.nodes import subgraphs_of
from bnlab.graph.validate import Body, subgraphs


class Patch:
    """Construct it before editing the graph, and apply it afterwards."""

    def __init__(self, model: ir.Model, proto: onnx.ModelProto) -> None:
        self._nodes: dict[ir.Node, onnx.NodeProto] = {}
        self._bodies: list[tuple[ir.Graph, Body, set[str | None]]] = []  # inner ones first
        self._pair(model.graph, proto.graph)
        for function in proto.functions:
            self._pair(model.functions[function.domain, function.name, function.overload].graph, function)

    def _pair(self, graph: ir.Graph, body: Body) -> None:
        by_outputs = defaultdict(list)  # the loader may have sorted the nodes
        for proto in reversed(body.node):
            by_outputs[tuple(filter(None, proto.output))].append(proto)
        for node in graph:
            self._nodes[node] = by_outputs[tuple(value.name for value in node.outputs if value.name)].pop()
            for inner in zip(subgraphs_of(node), subgraphs(self._nodes[node]), strict=True):
                self._pair(*inner)
        self._bodies.append((graph, body, _names(graph)))

    def apply(self, rewritten: Container[ir.Node]) -> None:
        """Nodes and initializers may come and go, and inputs change. `rewritten` nodes may change more."""
        for graph, body, before in self._bodies:
            nodes = [self._node(node, node in rewritten) for node in graph]
            del body.node[:]
            body.node.extend(nodes)
            gone = before - _names(graph)
            remove(body.value_info, gone)
            if isinstance(body, onnx.GraphProto):
                remove(body.input, gone)
                remove(body.initializer, gone)
                remove(body.sparse_initializer, gone, lambda sparse: sparse.values.name)
                added = (
                    value.const_value for name, value in graph.initializers.items() if name not in before
                )
                body.initializer.extend(ir.serde.serialize_tensor(t) for t in added if t is not None)

    def _node(self, node: ir.Node, rewritten: bool) -> onnx.NodeProto:
        if (proto := self._nodes.get(node)) is None:
            return ir.serde.serialize_node(node)
        proto.input[:] = [value.name or "" if value else "" for value in node.inputs]
        if rewritten:
            new = ir.serde.serialize_node(node)
            proto.op_type, proto.output[:] = new.op_type, new.output
            del proto.attribute[:]
            proto.attribute.extend(new.attribute)
        return proto


def remove(items: Any, names: Container[str | None], name: Callable[[Any], str] = lambda i: i.name) -> None:
    """Delete the entries of a repeated field that have these names."""
    for index in reversed(range(len(items))):
        if name(items[index]) in names:
            del items[index]


def _names(graph: ir.Graph) -> set[str | None]:
    return {*graph.initializers, *(value.name for node in graph for value in node.outputs)}
