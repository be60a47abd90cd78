"""Applies an operator's one definition to an ONNX node, for `compile`, constants and `bounds` alike."""

import math
from collections.abc import Sequence
from functools import cache
from inspect import signature
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.codegen.operators import OPERATORS
from bnlab.codegen.operators.dims import is_static, text
from bnlab.codegen.operators.interpret import interpret, numbers
from bnlab.codegen.operators.sizes import on_sizes
from bnlab.codegen.operators.trace import MAX_AHEAD_BYTES, Trace, Undecided
from bnlab.codegen.operators.work import Map, Node, Tensor, Work, known
from bnlab.dtypes import FLOATS
from bnlab.errors import ModelError
from bnlab.graph import batchnorm
from bnlab.graph.nodes import name_of, title

_parameters = cache(signature)


def is_defined(node: ir.Node) -> bool:
    return not node.domain and node.op_type in OPERATORS


def data_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs whose elements count. Of the rest, only the shape or the type does."""
    return node.inputs[: {"Shape": 0, "CastLike": 1}.get(node.op_type)]


def stored_tensors(graph: ir.Graph) -> dict[ir.Value, Tensor]:
    stored = ((value, value.const_value) for value in graph.initializers.values())
    return {value: known(tensor.numpy()) for value, tensor in stored if tensor is not None}


def apply(t: Trace, node: ir.Node, inputs: Sequence[Tensor | None]) -> dict[ir.Value, Tensor]:
    """The node's outputs. Its work goes on the trace, or is done now if it reads only what is known.

    Raises ValueError, with the reason, for a bad node.
    """
    t.node = Node(node.op_type, name_of(node))
    t.used = tuple(bool(value.uses()) or value.is_graph_output() for value in node.outputs)
    function, keywords, first = OPERATORS[node.op_type], _keywords(node, inputs, t.opset), len(t.work)
    try:
        given = _parameters(function).bind(t, *inputs, **keywords).arguments
        if any(None in each for each in given.values() if isinstance(each, tuple)):
            raise TypeError("one of its inputs has no name")
    except TypeError as error:
        raise ModelError(f"{title(node)} is malformed: {error}. Export the model again.") from None
    try:
        results = function(t, *inputs, **keywords)
        pairs = zip(node.outputs, results if isinstance(results, tuple) else (results,), strict=False)
        outputs = {value: tensor for value, tensor in pairs if tensor is not None}
        work = t.work[first:]
        if len(work) == 1 and isinstance(work[0], Map) and _is_shape_arithmetic(work[0]):
            (value,) = outputs
            outputs = {value: on_sizes(t, work[0]).view(outputs[value].shape)}
            del t.work[first:]
        elif work and _can_run_ahead(work):
            del t.work[first:]
            outputs = dict(zip(outputs, _run_ahead(t, work, list(outputs.values())), strict=True))
    except (TypeError, LookupError, ArithmeticError) as error:  # an input of a kind that ONNX forbids
        raise ValueError(error) from error
    if missing := [i for i, value in enumerate(node.outputs) if t.used[i] and value not in outputs]:
        raise ValueError(f"output {missing[0]} is read, but the operator has no such output")
    return outputs


def _keywords(node: ir.Node, inputs: Sequence[Tensor | None], opset: int) -> dict[str, Any]:
    if batchnorm.is_batch_norm(node):
        spec = batchnorm.parse(node, opset)
        x, *parameters = (tensor.shape for tensor in inputs if tensor)
        return {
            "eps": spec.eps,
            "momentum": spec.momentum,
            "training": spec.mode == "train",
            "per_element": spec.per_element(x, parameters),
        }
    keywords = {
        name: attribute.value.numpy() if attribute.type == ir.AttributeType.TENSOR else attribute.value
        for name, attribute in node.attributes.items()
        if name != "consumed_inputs"  # before opset 6, a hint about memory
    }
    if "to" in keywords:
        try:
            keywords["to"] = np.dtype(ir.DataType(keywords["to"]).numpy())
        except (TypeError, ValueError):
            raise ModelError(f"{title(node)} casts to an unknown type. Export the model again.") from None
    return keywords


def _is_symbolic(tensor: Tensor) -> bool:
    return tensor.value is not None and tensor.value.dtype != tensor.dtype


def _is_shape_arithmetic(work: Map) -> bool:
    read = [each.tensor for each in work.operands]
    return not work.moves and any(map(_is_symbolic, read)) and all(x.value is not None for x in read)


def _can_run_ahead(work: Sequence[Work]) -> bool:
    """Raises Undecided if only the sizes of a call stand in the way, and no kernel could do it instead."""
    made = {tensor for item in work for tensor in item.outputs}
    read = [each.tensor for item in work for each in item.operands if each.tensor.memory not in made]
    known_ahead = all(tensor.value is not None for tensor in read)
    static = all(is_static(tensor.shape) for tensor in made)
    if any(map(_is_symbolic, read)) and not (known_ahead and static and all(item.moves for item in work)):
        raise Undecided(f"{work[0].node} works on a dynamic size")
    if static or not known_ahead:
        return known_ahead
    if any(tensor.dtype not in FLOATS for tensor in made):
        raise Undecided("the size of a constant depends on a dynamic size")
    return False


def _run_ahead(t: Trace, work: Sequence[Work], outputs: list[Tensor]) -> list[Tensor]:
    for item in work:
        size, source = (math.prod(numbers(x.shape, {})) for x in (item.out, item.operands[0].tensor))
        if not (item.moves and size <= source):  # a transposed or sliced weight is no new constant
            t.made += size * item.out.dtype.itemsize
        if t.made > MAX_AHEAD_BYTES:
            raise ValueError(
                f"it makes a constant of shape {text(item.out.shape)}, which is too large: "
                "the limit for all constants is 2 GiB"
            )
    values = interpret(work, {}, outputs, {}, own_types=True)
    return [known(value, tensor.dtype) for value, tensor in zip(values, outputs, strict=True)]
