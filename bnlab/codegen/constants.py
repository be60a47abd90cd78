"""The values of a graph that don't depend on its inputs, evaluated on demand by the operators themselves."""

import itertools

import numpy as np
import onnx_ir as ir

from bnlab.codegen.apply import apply, data_inputs, is_defined
from bnlab.codegen.expr import symbol
from bnlab.codegen.operators.trace import Trace, Undecided, Unsupported
from bnlab.codegen.operators.work import Tensor, known
from bnlab.dtypes import FLOAT32, Array
from bnlab.errors import ModelError
from bnlab.graph import validate
from bnlab.graph.nodes import dims_of, has_reference, is_op, title
from bnlab.graph.opset_changes import NEWEST_OPSET
from bnlab.graph.shape_inference import Inferred


class Constants:
    """Each value is evaluated once.

    Shape and CastLike use the declared (or `inferred`) shape and type of a value that isn't constant, so a
    channel count can be picked from a shape whose batch is dynamic.
    """

    def __init__(self, inferred: Inferred | None = None, *, trust_shapes: bool = True) -> None:
        self._inferred, self._trust_shapes = inferred, trust_shapes
        self._known: dict[ir.Value, Tensor | None] = {}
        self._symbols = (symbol(f"n{number}") for number in itertools.count())
        self._made = 0

    def get(self, value: ir.Value | None) -> Array | None:
        """The array that `value` always holds, or None. Don't write to it."""
        if value is None:
            return None
        pending = [value]  # a stack, since chains may be deeper than Python's recursion
        while pending:
            top = pending[-1]
            node = top.producer()
            if top in self._known:
                pending.pop()
            elif node is None:
                stored = None if top.is_graph_input() else top.const_value
                self._known[top] = None if stored is None else known(stored.numpy())
            elif not is_defined(node) or has_reference(node) or self._reads_unknown(node):
                self._known[top] = None
            elif unseen := next((v for v in node.inputs if v is not None and v not in self._known), None):
                pending.append(unseen)  # one at a time: a layer's weights are not read if its input varies
            else:
                self._known |= dict.fromkeys(node.outputs) | self._evaluate(node)
        array = tensor.value if (tensor := self._known[value]) else None
        return None if array is None or array.dtype == object else array

    def _reads_unknown(self, node: ir.Node) -> bool:
        return any(value in self._known and self._known[value] is None for value in data_inputs(node))

    def _evaluate(self, node: ir.Node) -> dict[ir.Value, Tensor]:
        t = Trace(node.version or NEWEST_OPSET, made=self._made)
        try:
            inputs = [None if v is None else self._known[v] or self._declared(node, v) for v in node.inputs]
            outputs = apply(t, node, inputs)
        except (Undecided, Unsupported):
            return {}
        except ValueError as error:
            raise ModelError(f"Can't evaluate {title(node)}: {error}. Export the model again.") from error
        self._made = t.made
        return {} if t.conditions else {v: y for v, y in outputs.items() if y.value is not None}

    def _declared(self, reader: ir.Node, value: ir.Value) -> Tensor:
        """A stand-in for a value of which `reader` needs only the shape, or only the type."""
        if is_op(reader, "Shape"):
            dims = (self._inferred.dims if self._inferred else dims_of)(value) if self._trust_shapes else None
            if dims is not None:
                return Tensor(tuple(n if isinstance(n, int) else next(self._symbols) for n in dims), FLOAT32)
        elif self._inferred and (dtype := self._inferred.dtype(value)) is not None:
            return Tensor((), dtype)
        elif value.dtype:
            return Tensor((), value.dtype.numpy())
        raise Undecided(f"the model doesn't declare {value.name!r}")


def check_made_constants(model: ir.Model) -> None:
    """ConstantOfShape and Expand declare sizes too. Constants holds them as views, and counts them."""
    constants = Constants()
    for node in model.graph.all_nodes():
        if is_op(node, "ConstantOfShape", "Expand"):
            shape = constants.get(node.inputs[-1])
            if shape is not None and shape.ndim == 1 and shape.dtype == np.int64:
                validate.check_shape(
                    shape[: validate.MAX_RANK + 1].tolist(), f"Node {node.outputs[0].name!r}"
                )
            constants.get(node.outputs[0])
