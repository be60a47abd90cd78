"""BatchNorm in disguise: one that a converter lowered to arithmetic, and a node that is another norm."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from bnlab.codegen.constants import Constants
from bnlab.dtypes import Array
from bnlab.graph.nodes import every_node, is_op, name_of
from bnlab.graph.shape_inference import Inferred

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Identity", "Cast", "CastLike")
_NORMS = tuple(f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "Group", "RMS", "Lp"))
_SHAPE = re.compile("(Sub )?((Mul|Div) ){1,2}((Add|Sub) )?")
_LONGEST = 4  # nodes that _SHAPE matches
_REACH = 8  # nodes from a constant back to the variance that it was made from


@dataclass(frozen=True)
class Lowered:
    """Nodes that compute gain * x + offset, with one constant for each channel."""

    nodes: tuple[ir.Node, ...]  # in order; only the next one reads each result but the last
    x: ir.Value
    axis: int  # of the channels, counted from the end: -3 for (N, C, H, W)
    rank: int | None  # of x
    gain: Array  # float64, like all the arrays here
    offset: Array
    centre: Array  # what is subtracted first; zeros if nothing is
    # What the constants still show of scale, bias, mean and var: all four, or var alone, or none.
    values: dict[str, Array] = field(default_factory=dict)
    eps: float | None = None  # known with var

    @property
    def name(self) -> str:
        return name_of(self.nodes[0])

    @property
    def y(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def operators(self) -> str:
        return ", ".join(node.op_type for node in self.nodes)


@dataclass(frozen=True)
class _Step:
    node: ir.Node
    x: ir.Value
    operand: ir.Value
    vector: Array
    axis: int
    rank: int  # of the operand


def find_lowered(model: ir.Model, inferred: Inferred, constants: Constants) -> list[Lowered]:
    """Each Mul and Add, or Sub, Div, Mul and Add, of constants per channel, in the graph's order.

    The scale and bias that follow a normalisation belong to that one, and (x - mean) / std alone is
    preprocessing, so neither counts.
    """
    found: list[Lowered] = []
    taken: set[ir.Node] = set()
    for node, _, _ in every_node(model):
        if node not in taken and (steps := _steps_from(node, constants)):
            with np.errstate(all="ignore"):
                lowered = _read(steps, inferred, constants)
            if lowered is not None:
                found.append(lowered)
                taken.update(lowered.nodes)
    return found


def _step(node: ir.Node, constants: Constants) -> _Step | None:
    if not is_op(node, *_ARITHMETIC) or len(node.inputs) != 2 or node.attributes:
        return None
    x, operand = node.inputs
    if node.op_type in ("Add", "Mul") and constants.get(operand) is None:
        x, operand = operand, x
    array = constants.get(operand)
    if x is None or operand is None or array is None or constants.get(x) is not None:
        return None
    if array.dtype.kind in "iub" or array.size < 2 or array.size not in array.shape:
        return None
    axis = array.shape.index(array.size) - array.ndim
    return _Step(node, x, operand, array.ravel().astype(np.float64), axis, array.ndim)


def _steps_from(node: ir.Node, constants: Constants) -> list[_Step]:
    steps: list[_Step] = []
    while len(steps) < _LONGEST and (step := _step(node, constants)):
        if steps and (step.axis, step.vector.size) != (steps[0].axis, steps[0].vector.size):
            break
        steps.append(step)
        readers = node.outputs[0].consumers()
        if len(readers) != 1 or readers[0].graph is not node.graph or node.outputs[0].is_graph_output():
            break
        node = readers[0]
    match = _SHAPE.match("".join(f"{step.node.op_type} " for step in steps))
    return steps[: match[0].count(" ")] if match else []


def _read(steps: list[_Step], inferred: Inferred, constants: Constants) -> Lowered | None:
    first, last = steps[0], steps[-1]
    centred, shifted = first.node.op_type == "Sub", last.node.op_type in ("Add", "Sub")
    factors = steps[centred : len(steps) - shifted]
    gain = math.prod(step.vector if step.node.op_type == "Mul" else 1 / step.vector for step in factors)
    assert isinstance(gain, np.ndarray)
    var, eps = next((found for step in factors for found in _variances(step, constants)), (None, None))
    if var is None and (not shifted or _is_normalised(first.x, constants)):
        return None
    if not (centred or shifted):
        return None
    dims = inferred.dims(first.x)
    rank = None if dims is None else len(dims)
    if dims is not None:  # the constants may not broadcast x to a larger shape, or run over the batch
        widest = max(step.rank for step in steps)
        size = dims[first.axis] if len(dims) > -first.axis else 0
        if widest > len(dims) or (isinstance(size, int) and size != gain.size):
            return None
    zeros = np.zeros_like(gain)
    shift = last.vector * (-1 if last.node.op_type == "Sub" else 1) if shifted else zeros
    centre = first.vector if centred else zeros
    offset = shift - centre * gain if centred else shift
    values = {} if var is None else {"var": var}
    parts = (shift, first.vector) if centred else _bias_and_mean(last, gain, constants)
    if var is not None and eps is not None and parts is not None and np.isfinite(gain).all():
        values |= {"scale": gain * np.sqrt(var + eps), "bias": parts[0], "mean": parts[1]}
    return Lowered(
        tuple(step.node for step in steps), first.x, first.axis, rank, gain, offset, centre, values, eps
    )


def _makers(value: ir.Value | None, reach: int = _REACH) -> Iterator[ir.Node]:
    """The elementwise nodes that a value is computed by, and the reduction that they start from."""
    if reach and value is not None and (node := value.producer()) is not None:
        yield node
        if is_op(node, *_VIEWS, "Sqrt", "Reciprocal", "Pow"):
            yield from _makers(node.inputs[0], reach - 1)
        elif is_op(node, *_ARITHMETIC):
            for operand in node.inputs:
                yield from _makers(operand, reach - 1)


def _source(value: ir.Value | None, *skipped: str) -> ir.Node | None:
    """What makes `value`, but for changes of shape or type."""
    while value is not None and is_op(node := value.producer(), *_VIEWS, *skipped):
        assert node is not None
        value = node.inputs[0]
    return None if value is None else value.producer()


def _is_root(node: ir.Node, constants: Constants) -> bool:
    power = constants.get(node.inputs[-1]) if is_op(node, "Pow") else None
    return is_op(node, "Sqrt") or (power is not None and bool((np.abs(power) == 0.5).all()))


def _flat(value: ir.Value | None, constants: Constants) -> Array:
    """A constant in float64; empty for any other value."""
    array = constants.get(value)
    return np.empty(0) if array is None else array.ravel().astype(np.float64)


def _variances(step: _Step, constants: Constants) -> Iterator[tuple[Array, float]]:
    """var and eps, where the graph still computes sqrt(var + eps)."""
    for root in (node for node in _makers(step.operand) if _is_root(node, constants)):
        total = _source(root.inputs[0])
        terms = total.inputs if total and is_op(total, "Add") else root.inputs[:1]
        var, *eps = sorted((_flat(term, constants) for term in terms), key=len, reverse=True)
        if var.size == step.vector.size and all(len(set(term)) == 1 for term in eps):
            yield var, float(eps[0][0]) if eps else 0.0


def _bias_and_mean(step: _Step, gain: Array, constants: Constants) -> tuple[Array, Array] | None:
    """The two from an offset that the graph computes as bias - mean * gain."""
    difference = _source(step.operand) if step.node.op_type == "Add" else None
    product = _source(difference.inputs[1]) if difference and is_op(difference, "Sub") else None
    if difference is None or product is None or not is_op(product, "Mul"):
        return None
    bias, a, b = (_flat(value, constants) for value in (difference.inputs[0], *product.inputs))
    if bias.size == a.size == b.size == gain.size:
        for mean, factor in ((a, b), (b, a)):
            if np.allclose(factor, gain, rtol=1e-2, atol=0, equal_nan=True):
                return bias, mean
    return None


def _is_normalised(x: ir.Value, constants: Constants) -> bool:
    """Whether a normalisation gives x: an operator, or a division by a square root found at run time."""
    node = _source(x, "Transpose")
    if node is None or not is_op(node, "Mul", "Div"):
        return is_op(node, *_NORMS)
    roots = (_source(operand, "Reciprocal") for operand in node.inputs)
    return any(r and _is_root(r, constants) and constants.get(r.outputs[0]) is None for r in roots)


def takes_batch_mean(node: ir.Node) -> bool:
    """Whether the graph computes a BatchNormalization node's mean from the data."""
    return is_op(_source(node.inputs[3]), "ReduceMean")


def really(node: ir.Node, training: bool, inferred: Inferred, constants: Constants) -> str | None:
    """What a BatchNormalization node is, if it is no batch norm: "instance norm", "layer norm" and so on.

    Frameworks move the samples into the channels, as (1, N * C, ...), so that the statistics of that one
    "sample" are each real sample's own. A model that was merely left in training mode doesn't count.
    """
    scale, bias, _, var = (constants.get(value) for value in node.inputs[1:])
    lost = var is not None and not var.any()  # a converter dropped the mode, and filled in zeros
    if not (training or lost or takes_batch_mean(node)):
        return None
    dims, maker = inferred.dims(node.inputs[0]), node.inputs[0] and node.inputs[0].producer()
    if dims is not None and len(dims) < 3:
        return None
    readers = [reader for reader in node.outputs[0].consumers() if not is_op(reader, "Shape")]
    if not (maker and is_op(maker, "Reshape") and readers and all(is_op(r, "Reshape") for r in readers)):
        styled = any(
            a is None and v and v.producer() for a, v in zip((scale, bias), node.inputs[1:], strict=False)
        )
        return "adaptive instance norm" if training and styled and dims and dims[0] == 1 else None
    if not ((dims and dims[0] == 1) or _starts_with_one(maker.inputs[-1], constants)):
        return None
    before = inferred.dims(maker.inputs[0])
    if before and before[0] == 1 and var is not None and np.ptp(var) > 0:
        return None  # a trained layer, in a model for one sample
    return _kind(before, dims)


def _starts_with_one(shape: ir.Value | None, constants: Constants) -> bool:
    maker = _source(shape)
    start = constants.get(maker.inputs[0] if maker and is_op(maker, "Concat") else shape)
    return start is not None and start.ravel()[:1].tolist() == [1]


def _kind(before: tuple[object, ...] | None, after: tuple[object, ...] | None) -> str:
    """By how many values share their statistics, out of the shape `before` the Reshape."""

    def size(dims: tuple[object, ...]) -> int | None:
        sizes = [dim for dim in dims if isinstance(dim, int)]
        return math.prod(sizes) if len(sizes) == len(dims) else None

    shared = size(after[2:]) if after else None
    if before and shared:
        if len(before) > 3 and shared == size(before[2:]):
            return "instance norm"
        if shared == size(before[1:]) or (len(before) != 3 and shared == size(before[-1:])):
            return "layer norm"
        if len(before) > 2 and (plane := size(before[2:])) and shared > plane and shared % plane == 0:
            return "group norm"
    return "instance or layer norm"  # over the last of three axes, the two are the same
