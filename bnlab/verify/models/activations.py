"""Real activations from onnxruntime, one stretch of the graph at a time.

Asking one session for every BN's input would hold them all at once. Here a tensor is dropped after its
last reader, so memory follows the graph's width and not its depth.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from bnlab import peers
from bnlab.codegen.constants import Constants
from bnlab.errors import ModelError
from bnlab.graph.load import opset_of
from bnlab.graph.nodes import subgraphs_of
from bnlab.graph.shape_inference import shell
from bnlab.runtime.cpu.threads import get_num_threads

_THREADED = 2**18  # input elements
_SAFE_OPSETS = (13, 21)  # where to convert a model that is too old, or too new


class Unavailable(Exception):
    """onnxruntime can't load these nodes, or an earlier failure left them without inputs."""


class RunFailed(Unavailable):
    """onnxruntime loaded the nodes, and failed on these inputs."""


class Activations:
    def __init__(
        self,
        model: ir.Model,
        feeds: Mapping[ir.Value, Any],
        targets: Iterable[ir.Node],
        outputs: Sequence[ir.Value] = (),
    ) -> None:
        # Declared shapes go stale when someone edits a model's batch size, so Shape is always run.
        self._model, self._constants = model, Constants(trust_shapes=False)
        self._order = {node: index for index, node in enumerate(model.graph)}
        self._done: set[ir.Node] = set()
        self._outputs = outputs
        needed = self._ancestors([*targets, *self._producers(outputs)])
        self._readers = Counter([*outputs, *(value for node in needed for value in self._reads(node))])
        self._live = dict(feeds)

    def outputs(self) -> list[Any]:
        """The values named as outputs, once every target node has been run or skipped."""
        if rest := self._ancestors(self._producers(self._outputs)):
            self._run(rest)
        return [self._fetch(value) for value in self._outputs]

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

    def _reads(self, node: ir.Node) -> list[ir.Value]:
        """A node's inputs, and the top-level values that its subgraphs capture."""
        inner = (v for graph in subgraphs_of(node) for n in graph.all_nodes() for v in n.inputs)
        captured = (value for value in inner if value is not None and value.graph is self._model.graph)
        return [*filter(None, node.inputs), *captured]

    def _producers(self, values: Iterable[ir.Value]) -> list[ir.Node]:
        """The nodes that have yet to compute these values."""
        return [
            node
            for value in values
            if (node := value.producer()) is not None
            and node not in self._done
            and self._stored(value) is None
        ]

    def _ancestors(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """These nodes and all that they still wait for, in the graph's order."""
        pending = list(nodes)
        found = set(pending)
        while pending:
            for node in set(self._producers(self._reads(pending.pop()))) - found:
                found.add(node)
                pending.append(node)
        return sorted(found, key=self._order.__getitem__)

    def _stored(self, value: ir.Value) -> ir.TensorProtocol | None:
        if value.const_value is not None:
            return value.const_value
        try:
            array = self._constants.get(value)
        except ModelError:
            return None  # onnxruntime will run it instead
        return None if array is None or array.dtype.kind == "S" else ir.Tensor(array)

    def _fetch(self, value: ir.Value | None) -> Any:
        if value in self._live:
            return self._live[value]
        if value is None or (stored := self._stored(value)) is None:
            raise Unavailable
        return stored.numpy()

    def _retire(self, nodes: Sequence[ir.Node]) -> None:
        reads = [value for node in nodes if node not in self._done for value in self._reads(node)]
        self._done.update(nodes)
        self._readers.subtract(reads)
        for value in reads:
            if not self._readers[value]:
                self._live.pop(value, None)

    def _run(self, nodes: Sequence[ir.Node], also: ir.Value | None = None) -> dict[ir.Value, Any]:
        part, feeds = shell(self._model), {}
        made = dict.fromkeys(value for node in nodes for value in node.outputs if value.name)
        try:
            for value in dict.fromkeys(v for node in nodes for v in self._reads(node) if v not in made):
                if (stored := self._stored(value)) is not None:
                    ir.serde.serialize_tensor_into(part.graph.initializer.add(), stored)
                    part.graph.initializer[-1].name = value.name or ""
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
        try:
            run = _session(part, feeds, opset_of(self._model))
        except Unavailable as error:
            if also or not self._outputs:
                raise
            run = _reference(part, error)
        del part
        try:
            results = dict(zip(wanted, run(feeds), strict=True))
        except Exception as error:  # onnxruntime's errors share no base class
            raise RunFailed(_brief(error)) from error
        self._live.update((value, array) for value, array in results.items() if self._readers[value])
        return results


def _session(part: onnx.ModelProto, feeds: Mapping[str, Any], opset: int) -> Any:
    # Starting and stopping a pool of threads takes longer than a small stretch does.
    large = sum(getattr(data, "size", 0) for data in feeds.values()) > _THREADED
    start = partial(peers.session, "onnxruntime", threads=get_num_threads() if large else 1, optimize=False)
    try:
        part.graph.input.extend(_declare(name, data) for name, data in feeds.items())
        return start(part)
    except Exception as error:
        cause = _brief(error)
    target = int(np.clip(opset, *_SAFE_OPSETS))
    if target == opset:
        raise Unavailable(cause)
    try:
        return start(onnx.version_converter.convert_version(part, target))
    except Exception as error:
        raise Unavailable(cause) from error


def _reference(part: onnx.ModelProto, failure: Unavailable) -> Any:
    """ONNX's own evaluator is slow, but has what onnxruntime lacks, such as a float64 Conv."""
    try:
        return peers.session("onnx-reference", part)
    except Exception as error:
        raise failure from error


def _declare(name: str, data: Any) -> onnx.ValueInfoProto:
    if isinstance(data, list):
        element = onnx.helper.np_dtype_to_tensor_dtype(np.asarray(data[0] if data else np.float32(0)).dtype)
        return onnx.helper.make_tensor_sequence_value_info(name, element, None)
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(data.dtype), data.shape
    )


def _brief(error: Exception) -> str:
    return " ".join(str(error).rpartition("[ONNXRuntimeError] : ")[2].split())[:400]
