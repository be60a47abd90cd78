"""Checks on a ModelProto's structure and declared sizes. None of them allocates what a model declares."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
import onnx_ir as ir

from bnlab.errors import ModelError
from bnlab.graph.files import MAX_BYTES, byte_size

MAX_ELEMENTS = 2**36  # in the declared shape of an input, an output or an activation
MAX_RANK = 32
MAX_NODES = 1_000_000  # with functions expanded
_TYPES = frozenset(onnx.helper.get_all_tensor_dtypes())
_REMEDY = "The model is malformed: export it again."

Body = onnx.GraphProto | onnx.FunctionProto


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def bodies(roots: Iterable[Body]) -> Iterator[Body]:
    """The given graphs or functions, and every graph nested in them."""
    for root in roots:
        yield root
        yield from bodies([graph for node in root.node for graph in subgraphs(node)])


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    training = (graph for step in model.training_info for graph in (step.initialization, step.algorithm))
    for body in bodies([model.graph, *model.functions, *training]):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            yield from (part for s in body.sparse_initializer for part in (s.values, s.indices))
        else:
            attributes += body.attribute_proto
        for attribute in attributes:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def check_shape(dims: Iterable[int], what: str, limit: int = MAX_ELEMENTS) -> None:
    dims = list(dims)
    if len(dims) > MAX_RANK:
        raise ModelError(f"{what} declares {len(dims)} axes; the limit is {MAX_RANK}. {_REMEDY}")
    if min(dims, default=0) < 0:
        raise ModelError(f"{what} declares the shape {dims}, with a negative size. {_REMEDY}")
    if math.prod(max(dim, 1) for dim in dims) > limit:
        raise ModelError(
            f"{what} declares the shape {dims}, which is too large: the limit is {limit:,} elements. "
            "Export the model again with its real sizes."
        )


def check_tensors(found: list[onnx.TensorProto]) -> None:
    """Each tensor must hold the data that it declares, and together they must fit the limit."""
    total = 0
    for tensor in found:
        what = f"Tensor {tensor.name!r}"
        check_shape(tensor.dims, what)
        if tensor.data_type not in _TYPES:
            raise ModelError(f"{what} has the unknown element type {tensor.data_type}. {_REMEDY}")
        if tensor.data_location != onnx.TensorProto.EXTERNAL and not _is_whole(tensor):
            raise ModelError(
                f"{what} declares the shape {list(tensor.dims)} but holds data of another size. {_REMEDY}"
            )
        if tensor.data_type != onnx.TensorProto.STRING:
            total += byte_size(tensor)
        elif tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ModelError(f"{what} keeps strings in a side file. {_REMEDY}")
        if total > MAX_BYTES:
            raise ModelError(
                f"{what} takes the weights to {total:,} bytes; the limit is 2 GiB. Split the model."
            )


def _is_whole(tensor: onnx.TensorProto) -> bool:
    count, dtype = math.prod(tensor.dims), ir.DataType(tensor.data_type)
    if dtype == ir.DataType.STRING:
        return len(tensor.string_data) == count
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == byte_size(tensor)
    if dtype.bitwidth in (2, 4):
        count = byte_size(tensor)
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        count *= 2
    return len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))) == count


def check_wiring(model: onnx.ModelProto, opsets: Mapping[str, int]) -> bool:
    """Refuse dangling names, repeated names, cycles and ill-formed nodes. Returns whether it is sorted."""
    _check_text(model.graph.name, *opsets)
    for function in model.functions:
        _check_text(function.name, function.domain, *function.attribute)
    _check_calls(model)
    wiring = _Wiring(opsets.get(""))
    for body in (model.graph, *model.functions):
        for name, reader in wiring.free_names(body).items():
            raise _dangling(reader, name)
    return wiring.is_sorted


class _Wiring:
    def __init__(self, opset: int | None) -> None:
        self.opset = opset
        self.is_sorted = True

    def free_names(self, body: Body) -> dict[str, str]:
        """The names that `body` reads from outside itself, each with its first reader."""
        if isinstance(body, onnx.GraphProto):
            stored = [t.name for t in body.initializer] + [s.values.name for s in body.sparse_initializer]
            inputs, outputs = [v.name for v in body.input], [v.name for v in body.output]
        else:
            stored, inputs, outputs = [], list(body.input), list(body.output)
        nodes = list(body.node)
        makers = _unique((name, -1) for name in inputs) | _unique((name, -1) for name in stored)
        makers = _unique([*makers.items(), *((o, i) for i, n in enumerate(nodes) for o in n.output if o)])
        free: dict[str, str] = {}
        needs: dict[int, list[int]] = {}
        for index, node in enumerate(nodes):
            self._check_node(node)
            names = [*filter(None, node.input), *(n for g in subgraphs(node) for n in self.free_names(g))]
            free |= {name: _title(node) for name in names if name not in makers and name not in free}
            needs[index] = [makers.get(name, -1) for name in names]
        if any(need >= index for index, each in needs.items() for need in each):
            self.is_sorted = False
            if cycle := _cycle(needs):
                path = " -> ".join(_title(nodes[i]) for i in cycle[:6]) + " -> ..." * (len(cycle) > 6)
                raise ModelError(f"The graph has a cycle: {path}. {_REMEDY}")
        for name in outputs:
            if name not in makers:  # not even a subgraph may return an outer value as it is
                raise _dangling("An output of the graph", name)
        return free

    def _check_node(self, node: onnx.NodeProto) -> None:
        _check_text(node.name, node.op_type, node.domain, *(attribute.name for attribute in node.attribute))
        if not all(attribute.type for attribute in node.attribute):
            raise ModelError(f"{_title(node)} has an attribute with no type. {_REMEDY}")
        if node.domain not in ("", "ai.onnx") or self.opset is None:
            return
        required, types, mandatory = _signature(node.op_type, self.opset)
        given = {attribute.name: attribute.type for attribute in node.attribute}
        faults = [f"lacks its input {n}" for i, n in required if i >= len(node.input) or not node.input[i]]
        faults += [f"lacks its attribute {name}" for name in mandatory if name not in given]
        faults += [
            f"has an attribute {n} of the wrong type" for n, t in given.items() if types.get(n, t) != t
        ]
        faults += ["has no output"] * (not node.output)
        if faults:
            raise ModelError(f"{_title(node)} {', '.join(faults)}. {_REMEDY}")


@cache
def _signature(op_type: str, opset: int) -> tuple[list[tuple[int, str]], dict[str, int], list[str]]:
    """An operator's required inputs, its attributes' types, and its required attributes."""
    if not onnx.defs.has(op_type, opset):
        return [], {}, []
    schema: Any = onnx.defs.get_schema(op_type, opset)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    return (
        [(i, p.name) for i, p in enumerate(schema.inputs[: schema.min_input]) if p.option != optional],
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},
        [name for name, attribute in schema.attributes.items() if attribute.required],
    )


def _check_calls(model: onnx.ModelProto) -> None:
    """Functions must not recurse, nor expand past the limit on nodes."""
    roots: dict[Any, Body] = {(f.domain, f.name, f.overload): f for f in model.functions}
    roots["main"] = model.graph
    calls = {
        key: [(n.domain, n.op_type, n.overload) for body in bodies([root]) for n in body.node]
        for key, root in roots.items()
    }
    if cycle := _cycle(calls):
        raise ModelError(f"The function {cycle[0][1]!r} calls itself, in a cycle. {_REMEDY}")
    sizes: dict[Any, int] = {}
    for key in TopologicalSorter(calls).static_order():
        sizes[key] = min(sum(sizes[callee] for callee in calls.get(key, ())) or 1, MAX_NODES + 1)
    if sizes["main"] > MAX_NODES:
        raise ModelError(f"The model expands past the limit of {MAX_NODES:,} nodes. Split the model.")


def _cycle(needs: Mapping[Any, list[Any]]) -> list[Any]:
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


def _unique(pairs: Iterable[tuple[str, int]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, index in pairs:
        _check_text(name)
        if name in found:
            raise ModelError(f"The name {name!r} is defined twice. {_REMEDY}")
        found[name] = index
    return found


def _check_text(*names: object) -> None:
    for name in names:
        if not isinstance(name, str):  # protobuf gives bytes for invalid UTF-8
            raise ModelError(f"The name {name!r} is not UTF-8 text. {_REMEDY}")


def _title(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"


def _dangling(reader: str, name: str) -> ModelError:
    return ModelError(
        f"{reader} refers to {name!r}, a dangling name that no input, initializer or node defines. {_REMEDY}"
    )
