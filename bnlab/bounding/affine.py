"""A verifier's view: BN as Marabou's linear equations, and an affine network as one matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnlab.bounding.interval import Interval
from bnlab.bounding.propagate import Network
from bnlab.bounding.zonotope import Zonotope
from bnlab.codegen.constants import Constants
from bnlab.dtypes import Array
from bnlab.errors import InputError, ModelError
from bnlab.graph import batchnorm
from bnlab.graph.load import Source, inline_functions, load
from bnlab.graph.nodes import Dims, every_node, title
from bnlab.graph.shape_inference import Inferred
from bnlab.show import Displayable, Document, Table

MAX_MATRIX = 2**27  # elements: 1 GiB
_SHOWN = 16


@dataclass(frozen=True)
class Equations(Displayable):
    """One BN node as a*x - y = rhs, with a = scale / sqrt(var + eps) and rhs = a*mean - bias.

    `a` and `rhs` hold one value a channel, and all elements of a channel share them.
    """

    node: str
    shape: Dims | None  # of x and y
    a: Array
    rhs: Array

    def per_element(self, shape: Sequence[int] | None = None) -> tuple[Array, Array]:
        """Flat `a` and `rhs`, one equation an element, as Marabou adds them. A dynamic size counts as 1."""
        if shape is None:
            shape = [dim if isinstance(dim, int) else 1 for dim in self.shape or (1, *self.a.shape)]
        ones = (1,) * (len(shape) - 1 - self.a.ndim)
        try:
            a, rhs = (np.broadcast_to(p.reshape(p.shape + ones), shape).flatten() for p in (self.a, self.rhs))
        except ValueError as error:
            raise InputError(f"The shape {shape} needs {len(self.a)} channels, on axis 1.") from error
        return a, rhs

    def lines(self) -> list[str]:
        pairs = zip(self.a.ravel().tolist(), self.rhs.ravel().tolist(), strict=True)
        return [f"{a:.9g} * x[{c}] - y[{c}] = {rhs:.9g}" for c, (a, rhs) in enumerate(pairs)]

    def document(self) -> Document:
        lines = self.lines()
        return Document(
            f"BatchNormalization node {self.node!r}",
            Table(["channel", "a * x - y = a * mean - bias"], list(enumerate(lines[:_SHOWN]))),
            f"... and {len(lines) - _SHOWN} more channels." if len(lines) > _SHOWN else None,
        )


def equations(source: Source) -> list[Equations]:
    """Marabou's equations for each BatchNormalization node, in float64."""
    model = load(source)
    inline_functions(model)
    inferred = Inferred(model)
    constants = Constants(inferred)
    nodes = [(node, opset) for node, _, opset in every_node(model) if batchnorm.is_batch_norm(node)]
    return [_equations(node, opset, inferred, constants) for node, opset in nodes]


def _equations(node: ir.Node, opset: int, inferred: Inferred, constants: Constants) -> Equations:
    spec, shape = batchnorm.parse(node, opset), inferred.dims(node.inputs[0])
    found = [p.astype(np.float64) for p in map(constants.get, node.inputs[1:]) if p is not None]
    if spec.mode == "train" or len(found) < 4:
        cause = "is in training mode" if spec.mode == "train" else "has parameters known only at run time"
        raise ModelError(
            f"{title(node)} {cause}, so it is not linear. Export it in eval mode, with its weights."
        )
    spec.per_element(shape, [parameter.shape for parameter in found])
    scale, bias, mean, var = found
    a = batchnorm.gain(scale, var, spec.eps)
    if not np.isfinite([a, *found]).all():
        raise ModelError(f"The equations of {title(node)} are not finite. bnlab.audit names the parameter.")
    return Equations(spec.name, shape, a, a * mean - bias)


class Affine(NamedTuple):
    """y.ravel() = matrix @ x.ravel() + offset."""

    matrix: Array
    offset: Array


def collapse(source: Source, shape: Sequence[int] = ()) -> Affine:
    """An affine network as one matrix and offset, in float64.

    `shape` settles the input's dynamic sizes; a dynamic batch is 1 without it. Several inputs, or
    outputs, are laid end to end in the graph's order.
    """
    if np.ndim(shape) != 1:
        raise InputError(f"shape is {shape!r}. Give the input's sizes, such as (1, 3).")
    network = Network(source)
    shapes = [network.input_shape(value, shape) for value in network.graph.inputs]
    network.trace(shapes)
    if network.nonlinear:
        raise ModelError(
            f"The network is not affine: it has {network.nonlinear[0]}. Use bnlab.bounds, or cut the "
            "model before that node."
        )
    boxes = [Zonotope.box(Interval(-one, one)) for one in map(np.ones, shapes)]
    offset = np.concatenate([output.centre.ravel() for output in network.run(boxes)])
    size = offset.size, sum(box.slack.size for box in boxes)
    if math.prod(size) > MAX_MATRIX:
        raise InputError(
            f"The matrix would be {size}; the limit is {MAX_MATRIX:,} elements. Use bnlab.bounds."
        )
    matrix, done = np.zeros(size), 0
    for outputs, count in network.columns(boxes):
        rows = [output.stacked(1 + count, 0)[1:].reshape(count, -1) for output in outputs]
        matrix[:, done : done + count] = np.concatenate(rows, axis=1).T
        done += count
    return Affine(matrix, offset)
