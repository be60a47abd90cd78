"""Edits a loaded model's nodes and constants, and carries the edits back into its ModelProto."""

from collections import defaultdict
from collections.abc import Container

import onnx
import onnx_ir as ir

from bnlab.dtypes import Array
from bnlab.folding.write_back import Patch, remove
from bnlab.graph.load import MENTIONS
from bnlab.graph.nodes import every_node


class Editor:
    """Edits are batched by graph, since onnx-ir scans a graph's outputs on each removal."""

    def __init__(self, model: ir.Model, proto: onnx.ModelProto) -> None:
        """`model` was loaded from `proto`, which `finish` changes."""
        if proto.ir_version < 4:  # every initializer had to be an input then, and the new ones are not
            proto.ir_version = 4
            remove(proto.graph.input, model.graph.initializers)
        self.patch = Patch(model, proto)
        self.nodes = list(every_node(model))
        self.opsets = {node: opset for node, _, opset in self.nodes}
        self.functions = {function.graph for function in model.functions.values()}
        self.graphs = {node.graph for node, _, _ in self.nodes if node.graph is not None}
        self.names = {value.name for node, _, _ in self.nodes for value in node.outputs}
        self.names |= {v.name for graph in self.graphs for v in (*graph.inputs, *graph.initializers.values())}
        self.names |= model.meta[MENTIONS].keys()
        self.released: set[ir.Value] = set()
        self.removed: dict[ir.Graph | None, list[ir.Node]] = defaultdict(list)

    def finish(self, rewritten: Container[ir.Node]) -> None:
        """`rewritten` nodes have changed in more than their inputs."""
        self._sweep()
        self.patch.apply(rewritten)

    def replace_input(self, node: ir.Node, index: int, value: ir.Value) -> None:
        self.released.update(filter(None, [node.inputs[index]]))
        node.replace_input_with(index, value)

    def store(self, reader: ir.Node, name: str, array: Array) -> ir.Value:
        while name in self.names:
            name += "_"
        self.names.add(name)
        graph, tensor = reader.graph, ir.Tensor(array, name=name)
        assert graph is not None
        value = ir.Value(name=name)
        if graph in self.functions:  # a function has no initializers
            graph.insert_before(reader, ir.node("Constant", [], {"value": tensor}, outputs=[value]))
        else:
            value.const_value = tensor
            graph.register_initializer(value)
        return value

    def remove(self, node: ir.Node) -> None:
        self.released.update(filter(None, node.inputs))
        self.removed[node.graph].append(node)
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)

    def _sweep(self) -> None:
        """Drop the constants that only the removed or changed nodes read. Consumers come before producers."""
        gone = {node for nodes in self.removed.values() for node in nodes}
        for node, _, _ in reversed(self.nodes):
            if node not in gone and node.outputs[0] in self.released and all(map(_is_unread, node.outputs)):
                self.remove(node)
        for graph, nodes in self.removed.items():
            assert graph is not None
            graph.remove(nodes)
        for value in self.released:
            if value.is_initializer() and value.graph is not None and value.name and _is_unread(value):
                del value.graph.initializers[value.name]


def _is_unread(value: ir.Value) -> bool:
    return not (value.is_graph_output() or value.uses())
