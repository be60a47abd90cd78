"""Real activations from onnxruntime, one stretch of the graph at a time.

Asking one session for every BN's input would hold them all at once. Here a tensor is dropped after its
last reader, so memory follows the graph's width and not its depth.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from bnlab.codegen.constants import Constants
from bnlab.dtypes import Array
from bnlab.errors import ModelError
from bnlab.graph.nodes import subgraphs_of
from bnlab.graph.shape_inference import shell
from bnlab.peers import any_engine
from bnlab.peers.any_engine import Unavailable


class Activations:
    def __init__(self, model: ir.Model, feeds: Mapping[ir.Value, Any], targets: Iterable[ir.Node]) -> None:
        # Declared shapes go stale when someone edits a model's batch size, so Shape is always run.
        self._model, self._constants = model, Constants(trust_shapes=False)
        self._order = {node: index for index, node in enumerate(model.graph)}
        self._done: set[ir.Node] = set()
        self._readers = Counter(value for node in self._ancestors(targets) for value in reads(node))
        self._live = dict(feeds)

    def arguments(self, node: ir.Node) -> list[Any]:
        """A node's inputs. It runs those nodes before it that have not run yet."""
        if earlier := self._ancestors([node])[:-1]:
            self._run(earlier)
        return [self._fetch(value) for value in node.inputs]

    def result(self, node: ir.Node, fallback: Any) -> Any:
        """onnxruntime's first output for one node. If it has none, later nodes get `fallback`."""
        output = node.outputs[0]
        try:
            return self._run([node], also=output)[output]
        except Unavailable:
            if self._readers[output]:
                self._live[output] = fallback
            raise

    def skip(self, node: ir.Node) -> None:
        self._retire([node])

    def _producers(self, values: Iterable[ir.Value]) -> list[ir.Node]:
        """The nodes that have yet to compute these values."""
        return [
            node
            for value in values
            if (node := value.producer()) is not None
            and node not in self._done
            and stored(value, self._constants) is None
        ]

    def _ancestors(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """These nodes and all that they still wait for, in the graph's order."""
        pending = list(nodes)
        found = set(pending)
        while pending:
            for node in set(self._producers(reads(pending.pop()))) - found:
                found.add(node)
                pending.append(node)
        return sorted(found, key=self._order.__getitem__)

    def _fetch(self, value: ir.Value | None) -> Any:
        if value in self._live:
            return self._live[value]
        if value is None or (array := stored(value, self._constants)) is None:
            raise Unavailable
        return array

    def _retire(self, nodes: Sequence[ir.Node]) -> None:
        read = [value for node in nodes if node not in self._done for value in reads(node)]
        self._done.update(nodes)
        self._readers.subtract(read)
        for value in read:
            if not self._readers[value]:
                self._live.pop(value, None)

    def _run(self, nodes: Sequence[ir.Node], also: ir.Value | None = None) -> dict[ir.Value, Any]:
        part, feeds = shell(self._model), {}
        made = dict.fromkeys(value for node in nodes for value in node.outputs if value.name)
        try:
            for value in dict.fromkeys(v for node in nodes for v in reads(node) if v not in made):
                if (array := stored(value, self._constants)) is not None:
                    part.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
                else:
                    data = self._fetch(value)
                    # In training mode onnxruntime writes the new statistics over its inputs.
                    feeds[value.name or ""] = (
                        data.copy() if also and value is not nodes[0].inputs[0] else data
                    )
        finally:
            self._retire(nodes)
        wanted = [value for value in made if self._readers[value] or value is also]
        part.graph.node.extend(map(ir.serde.serialize_node, nodes))
        part.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in wanted)
        run = any_engine.start(part, feeds, fallback=not also)
        del part
        results = dict(zip(wanted, run(feeds), strict=True))
        self._live.update((value, array) for value, array in results.items() if self._readers[value])
        return results


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the values of its own graph that its subgraphs capture."""
    inner = (v for graph in subgraphs_of(node) for n in graph.all_nodes() for v in n.inputs)
    captured = (value for value in inner if value is not None and value.graph is node.graph)
    return [*filter(None, node.inputs), *captured]


def stored(value: ir.Value, constants: Constants) -> Array | None:
    """The value, if it is known with no run."""
    if value.const_value is not None:
        return value.const_value.numpy()
    try:
        array = constants.get(value)
    except ModelError:
        return None  # an engine will run it instead
    return None if array is None or array.dtype.kind == "S" else array
