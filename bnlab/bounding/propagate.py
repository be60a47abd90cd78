"""Carry sets of inputs through a model, for `bounds` and `collapse`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.bounding import operators
from bnlab.bounding.interval import Interval
from bnlab.bounding.layout import COPYING, MAX_ELEMENTS
from bnlab.bounding.zonotope import Zonotope, lift
from bnlab.codegen.constants import OPERATORS, evaluate
from bnlab.errors import InputError, ModelError
from bnlab.graph.load import Source, inline_functions, load, opset_of
from bnlab.graph.nodes import dims_of, title
from bnlab.graph.shape_inference import Inferred

MAX_TERMS = 2**23  # float64 numbers in one tensor's terms: 64 MiB
MAX_WORK = 2**32  # inputs times activations, for an exact result


class Network:
    def __init__(self, source: Source) -> None:
        model = load(source)
        inline_functions(model)
        self.opset, self.graph = opset_of(model), model.graph
        self._inferred = Inferred(model)
        needed = set(self.graph.outputs)
        self.nodes: list[ir.Node] = []
        for node in reversed(self.graph):
            if needed.intersection(node.outputs):
                needed.update(filter(None, node.inputs))
                self.nodes.append(node)
        self.nodes.reverse()
        known = operators.SUPPORTED | OPERATORS.keys()
        unknown = [
            n
            for n in self.nodes
            if n.domain or n.op_type not in known or needed.intersection(n.outputs[len(_results(n)) :])
        ]
        if unknown:
            listed = ", ".join({node.op_type: title(node) for node in unknown}.values())
            raise ModelError(
                f"bnlab can't bound {listed}. It handles the operators that docs/models.md lists, in "
                "inference mode: cut the model before these nodes, with onnx.utils.extract_model."
            )
        varying: set[ir.Value | None] = set(self.graph.inputs)
        for node in self.nodes:
            if varying.intersection(
                {"Shape": (), "CastLike": node.inputs[:1]}.get(node.op_type, node.inputs)
            ):
                varying.update(node.outputs)
        self.nonlinear = [
            n for n in self.nodes if n.outputs[0] in varying and not operators.is_affine(n, varying)
        ]
        self._has_integers = any(value.dtype and value.dtype.is_integer() for value in self.graph.inputs)
        self.sizes: dict[ir.Value, int] = {}  # of the tensors that varied in the last run

    def input_shape(self, value: ir.Value, given: Sequence[int] = ()) -> tuple[int, ...]:
        """The input's shape. A dynamic size comes from the end of `given`; a dynamic batch defaults to 1."""
        dims = dims_of(value)
        if dims is None:
            return tuple(given)
        offered: list[int | None] = [*[None] * len(dims), *given][len(given) :]
        if offered and offered[0] is None:
            offered[0] = 1
        sizes = [dim if isinstance(dim, int) else size for dim, size in zip(dims, offered, strict=True)]
        fits = all(size in (1, wanted) for size, wanted in zip(given[::-1], sizes[::-1], strict=False))
        if None in sizes or len(given) > len(dims) or not fits:
            raise InputError(
                f"Input {value.name!r} has the shape {dims}, which {tuple(given)} doesn't fit or doesn't "
                "settle. Give the input's full shape."
            )
        shape = tuple(size or 0 for size in sizes)
        if not 0 < math.prod(shape) <= MAX_ELEMENTS:
            raise InputError(
                f"Input {value.name!r} has the shape {shape}. Use 1 to {MAX_ELEMENTS:,} elements."
            )
        return shape

    @np.errstate(all="ignore")
    def run(self, inputs: list[Zonotope], refine: bool = False) -> list[Zonotope]:
        """With `refine`, slack becomes terms while they fit, judging by the sizes of an earlier run."""
        room = MAX_TERMS // max(self.sizes.values(), default=1) if refine else 0
        terms = max((x.terms for x in inputs), default=0)

        def keep(value: ir.Value, x: Any) -> None:
            nonlocal terms
            if isinstance(x, Zonotope):
                self.sizes[value] = x.slack.size
                if refine and 0 < (loose := (x := x.tightened()).loose()).size <= room - terms:
                    x, terms = x.with_terms(terms, loose), terms + loose.size
            values[value] = x

        values: dict[ir.Value, Any] = {}
        for value, x in zip(self.graph.inputs, inputs, strict=True):
            keep(value, x)
        readers = Counter([*self.graph.outputs, *(value for node in self.nodes for value in node.inputs)])
        for node in self.nodes:
            for index, result in enumerate(_results(node)):
                keep(result, self._step(node, [_read(values, value) for value in node.inputs], index))
            readers.subtract(node.inputs)
            for spent in node.inputs:
                if spent is not None and not readers[spent]:
                    values.pop(spent, None)
        outputs = [_read(values, value) for value in self.graph.outputs]
        return list(map(lift, outputs))

    def intervals_are_exact(self) -> bool:
        """True for an affine chain that mixes elements at most once, and copies none before that.

        It needs the sizes of an earlier run.
        """
        correlated: set[ir.Value] = set()
        for node in self.nodes:
            varying = [value for value in node.inputs if value in self.sizes]
            if not varying or node.outputs[0] not in self.sizes:
                continue
            mixes = node.op_type in operators.MIXING
            if len(varying) > 1 or (mixes and varying[0] in correlated):
                return False
            copies = node.op_type in COPYING or self.sizes[node.outputs[0]] > self.sizes[varying[0]]
            if mixes or copies or varying[0] in correlated:
                correlated.update(node.outputs)
        return not self.nonlinear

    def columns(self, boxes: list[Zonotope], refine: bool = False) -> Iterator[tuple[list[Zonotope], int]]:
        """An affine network's outputs, with one term for each input element that varies, a few at a time.

        Yields the outputs and the number of those terms, which come first. With `refine`, half the room is
        left for terms that follow the rounding. It needs the sizes of an earlier run.
        """
        count = sum(int(np.count_nonzero(box.slack)) for box in boxes)
        activations = sum(self.sizes.values())
        if count * activations > MAX_WORK:
            raise InputError(
                f"An exact result needs {count:,} inputs times {activations:,} activations; the limit is "
                f"{MAX_WORK:,}. Vary fewer inputs, or pass intervals=True to bounds for looser ones."
            )
        step = max(MAX_TERMS // max(self.sizes.values(), default=1) // (1 + refine), 1)
        for index, box in enumerate(boxes):
            loose = np.flatnonzero(box.slack)
            for start in range(0, loose.size, step):
                radius, chosen = np.zeros(box.shape), loose[start : start + step]
                radius.flat[chosen] = box.slack.flat[chosen]
                inputs = [Zonotope.box(other.centre) for other in boxes]
                part = Zonotope(box.rows, radius, Interval(-radius, radius) + box.centre)
                inputs[index] = part.with_terms(0, chosen)
                yield self.run(inputs, refine), chosen.size

    def _step(self, node: ir.Node, inputs: list[Any], output: int) -> Any:
        if node.op_type == "CastLike" and (like := self._inferred.dtype(node.inputs[1])) is not None:
            inputs = [inputs[0], np.empty(0, like)]
        varies = any(isinstance(x, Zonotope) for x in inputs)
        if not varies and node.op_type in OPERATORS:
            return evaluate(node, inputs)
        try:
            if node.op_type not in operators.SUPPORTED:
                raise ValueError("it is supported only on constants, of a known type")
            result = operators.apply(node, inputs, self.opset, output)
            if not isinstance(result, Zonotope):
                return result
            if self._has_integers:
                _check_integers(node, result.limits, self._inferred.dtype(node.outputs[output]))
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            raise ModelError(f"bnlab can't bound {title(node)}: {error}.") from error
        if not np.isfinite(result.limits.magnitude()).all():
            raise ModelError(
                f"The bounds are not finite after {title(node)}: they overflow, or leave its domain. Use a "
                "smaller box, and check the model's parameters with bnlab.audit."
            )
        return result if varies else result.centre


def _check_integers(node: ir.Node, limits: Interval, dtype: np.dtype[Any] | None) -> None:
    """Integers follow real arithmetic only until they are truncated or wrap around."""
    if dtype is None or dtype.kind not in "iu":
        return
    if node.op_type in operators.TRUNCATING:
        raise ValueError("it truncates its result, as integer division does")
    if (limits.low < np.iinfo(dtype).min).any() or (limits.high > np.iinfo(dtype).max).any():
        raise ValueError(f"its result may not fit {dtype}")


def _results(node: ir.Node) -> Sequence[ir.Value]:
    """The outputs that can be bounded."""
    return node.outputs if node.op_type == "Split" else node.outputs[:1]


def _read(values: dict[ir.Value, Any], value: ir.Value | None) -> Any:
    if value is not None and value.const_value is not None:
        return value.const_value.numpy()
    return None if value is None else values[value]
