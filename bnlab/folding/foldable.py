"""Which BatchNorms can be folded, into what, and why not the others. It edits nothing."""

import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from bnlab.codegen.constants import Constants
from bnlab.dtypes import Array
from bnlab.errors import ModelError
from bnlab.folding.linear import ALLOWED_ROUNDINGS, Linear, NotFoldable, check_accuracy, per_channel
from bnlab.folding.lowered import Lowered, find_lowered, really
from bnlab.graph import batchnorm
from bnlab.graph.files import MAX_BYTES
from bnlab.graph.load import MENTIONS
from bnlab.graph.nodes import attributes, every_node, has_reference, input_at, is_op, name_of, title
from bnlab.graph.shape_inference import Inferred


@dataclass(frozen=True)
class Decision:
    name: str
    lowered: Lowered | None  # None for a BatchNormalization node
    layer: Linear | None  # with the BN folded in; None if it is left
    reason: str = ""  # why it is left


@dataclass(frozen=True)
class _Norm:
    """gain * (x - mean) + bias, in either form."""

    steps: tuple[tuple[ir.Node, ir.Value], ...]  # each node, and the data that it reads
    gain: Array
    mean: Array
    bias: Array
    spread: Array  # of the output
    lowered: Lowered | None = None

    def cancelled(self, before: Array) -> Array:
        """What a folded bias must cancel, where `before` was added to x. Mul and Add cancel it already."""
        if self.lowered and not self.mean.any():
            return np.zeros_like(self.gain)
        return np.asarray(
            np.abs(self.gain) * np.maximum(np.abs(self.mean), per_channel(np.abs(before - self.mean)))
        )


def decide(model: ir.Model, inferred: Inferred, constants: Constants) -> dict[ir.Node, Decision]:
    """What to do with each BatchNormalization node, and with each lowered BN, under its last node."""
    planner = _Planner(inferred, constants, _pinned(model, constants))
    chains = {lowered.nodes[-1]: lowered for lowered in find_lowered(model, inferred, constants)}
    for node, _, opset in every_node(model):
        if (lowered := chains.get(node)) or batchnorm.is_batch_norm(node):
            name = lowered.name if lowered else name_of(node)
            try:
                with np.errstate(all="ignore"):
                    norm = planner.read_lowered(lowered) if lowered else planner.read_node(node, opset)
                    planner.decisions[node] = Decision(name, lowered, planner.fold(norm, opset))
            except (NotFoldable, ModelError) as reason:
                planner.decisions[node] = Decision(name, lowered, None, str(reason))
    return planner.decisions


def _pinned(model: ir.Model, constants: Constants) -> dict[str | None, str]:
    """The names that another part of the file relies on, and the constants made from them, with that part."""
    pinned: dict[str | None, str] = dict(model.meta[MENTIONS])
    for node, _, _ in every_node(model) if pinned else ():
        parts = [pinned[value.name] for value in node.inputs if value and value.name in pinned]
        for output in node.outputs if parts else ():
            if constants.get(output) is not None:
                pinned.setdefault(output.name, parts[0])
    return pinned


class _Planner:
    def __init__(self, inferred: Inferred, constants: Constants, pinned: dict[str | None, str]) -> None:
        self.inferred, self.constants, self.pinned = inferred, constants, pinned
        self.decisions: dict[ir.Node, Decision] = {}
        self.folded_forward: dict[ir.Node, Linear] = {}  # layers that hold the BN before them
        self.readers: dict[ir.Value, list[tuple[ir.Node, int]]] = {}
        self.room = MAX_BYTES

    def read_node(self, node: ir.Node, opset: int) -> _Norm:
        if has_reference(node):
            raise NotFoldable(f"Its attributes come from the caller of its function. {_INLINE}")
        spec = batchnorm.parse(node, opset)
        if kind := really(node, spec.mode == "train", self.inferred, self.constants):
            raise NotFoldable(f"It is really {kind}, so its statistics depend on each sample.")
        if spec.mode == "train":
            raise NotFoldable(
                "It is in training mode, so it depends on the batch. Export the model in eval mode."
            )
        roles = zip(batchnorm.PARAMETERS, node.inputs[1:], strict=True)
        found = [self._constant(value, f"Its {role}") for role, value in roles]
        if spec.per_element(None, [parameter.shape for parameter in found]):
            raise NotFoldable("It has parameters per element (spatial=0), which shared weights can't hold.")
        scale, bias, mean, var = (parameter.astype(np.float64) for parameter in found)
        gain, x = batchnorm.gain(scale, var, spec.eps), node.inputs[0]
        assert x is not None
        _require_finite(gain, scale, bias, mean, var)
        return _Norm(((node, x),), gain, mean, bias, np.abs(scale))

    def read_lowered(self, lowered: Lowered) -> _Norm:
        for node in lowered.nodes:
            for value in node.inputs:
                if value is not lowered.x:
                    self._require_free(value, f"An operand of {title(node)}")
        _require_finite(lowered.gain, lowered.offset)
        reads = (lowered.x, *(node.outputs[0] for node in lowered.nodes[:-1]))
        return _Norm(
            tuple(zip(lowered.nodes, reads, strict=True)),
            lowered.gain,
            lowered.centre,
            lowered.offset + lowered.centre * lowered.gain,
            np.abs(lowered.values.get("scale", np.ones_like(lowered.gain))),
            lowered,
        )

    def fold(self, norm: _Norm, opset: int) -> Linear:
        """Into the layer before it, or else into the one after it."""
        try:
            return self._reserve(self._into_layer_before(norm, opset))
        except NotFoldable as before:
            try:
                layer = self._reserve(self._into_layer_after(norm, opset))
            except NotFoldable as after:
                raise NotFoldable(" ".join(dict.fromkeys([str(before), str(after)]))) from None
        self.folded_forward[layer.node] = replace(layer, bypassed=())
        return layer

    def _reserve(self, layer: Linear) -> Linear:
        size = layer.weight.size * layer.dtype.itemsize
        if size > self.room:
            raise NotFoldable("Its own copy of the weights would take the model past 2 GiB.")
        self.room -= size
        return layer

    def _into_layer_before(self, norm: _Norm, opset: int) -> Linear:
        layer = self._layer_before(*norm.steps[0], opset)
        _require_channels(norm, layer, layer.gain.size, layer.rank)
        folded = replace(
            layer,
            gain=layer.gain * norm.gain,
            bias=(layer.bias - norm.mean) * norm.gain + norm.bias,
            absorbed=(*layer.absorbed, *(node for node, _ in norm.steps)),
        )
        check_accuracy(folded, norm.cancelled(layer.bias), norm.spread, norm.spread + np.abs(norm.bias))
        return folded

    def _into_layer_after(self, norm: _Norm, opset: int) -> Linear:
        node, flattened = self._reader_after(norm.steps[-1][0])
        layer, attrs = self._layer(node, opset), attributes(node)
        if attrs.get("transA"):
            raise NotFoldable(f"{title(node)} after it has transA=1, so it does not sum over the channels.")
        inputs, rank = layer.by_input[0] * layer.by_input[2], layer.rank
        repeats = inputs // max(norm.gain.size, 1) if flattened else 1  # the positions of each channel
        if flattened and norm.lowered:
            rank = norm.lowered.rank or 0
        _require_channels(norm, layer, inputs / max(repeats, 1), rank)
        offset = norm.bias - norm.mean * norm.gain
        if offset.any() and _is_padded(attrs, layer.weight.shape[2:]):
            raise NotFoldable(
                f"{title(node)} after it pads with zeros. Once folded, the padding would get the BN's offset "
                "too, and the border would change."
            )
        gain, offset, cancelled, spread, bias = (
            np.repeat(vector, repeats)
            for vector in (norm.gain, offset, norm.cancelled(norm.mean), norm.spread, norm.bias)
        )
        check_accuracy(layer.from_inputs(gain, offset), cancelled, spread, spread + np.abs(bias))
        folded = layer.after(gain, offset, attrs.get("alpha", 1.0))
        if not (np.abs(folded.bias) <= float(ml_dtypes.finfo(layer.dtype).max)).all():
            raise NotFoldable(f"The folded bias of {title(node)} would overflow {layer.dtype}.")
        return replace(folded, bypassed=norm.steps)

    def _reader_after(self, node: ir.Node) -> tuple[ir.Node, bool]:
        """The layer that alone reads a node's result, over Identity, and whether it is flattened first."""
        flattened = False
        while True:
            value = node.outputs[0]
            self._require_free(value, "Its result")
            if value.is_graph_output():
                raise NotFoldable("Its result is an output of the graph.")
            if len(readers := self._readers(value)) != 1:
                raise NotFoldable(f"Its result has {len(readers)} readers, and not one layer to fold into.")
            ((reader, index),) = readers
            if reader.graph is not node.graph or index:
                raise NotFoldable(
                    f"{title(reader)} after it takes it as a weight or a second operand, or in a subgraph."
                )
            if is_op(reader, "Conv", "Gemm", "MatMul"):
                return reader, flattened
            if self._flattens(reader):
                flattened = True
            elif not is_op(reader, "Identity"):
                raise NotFoldable(f"{title(reader)} comes after it, and is no Conv, Gemm or MatMul.")
            node = reader

    def _flattens(self, node: ir.Node) -> bool:
        """Whether it turns each sample into one row."""
        if not is_op(node, "Reshape"):
            return is_op(node, "Flatten") and not has_reference(node) and attributes(node).get("axis", 1) == 1
        before, after = (self.inferred.dims(value) or () for value in (node.inputs[0], node.outputs[0]))
        sizes = [size for size in before[1:] if isinstance(size, int)]
        if not (len(after) == 2 and 0 < len(sizes) == len(before) - 1):
            return False
        return after[1] == math.prod(sizes) or (after[0] is not None and after[0] == before[0])

    def _readers(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        if value not in self.readers:
            self.readers[value] = [
                (node, index) for node, index in value.uses() if _reads_values(node, index)
            ]
        return self.readers[value]

    def _layer_before(self, norm: ir.Node, value: ir.Value | None, opset: int) -> Linear:
        """Walk back from a node, over Identity and the Add of a constant, to the layer that feeds it."""
        steps: list[tuple[ir.Node, Array | None]] = []
        while True:
            assert value is not None
            node = value.producer()
            if node is None or node.graph is not norm.graph:
                raise NotFoldable(
                    "Its input comes from outside its graph, so there are no weights to fold into."
                )
            self._require_one_reader(value, node)
            if (earlier := self.decisions.get(node)) is not None:
                break
            added = [self.constants.get(v) for v in node.inputs] if is_op(node, "Add") else []
            if is_op(node, "Identity"):
                steps.append((node, None))
                value = node.inputs[0]
            elif len(added) == 2 and (added[0] is None) != (added[1] is None) and not node.attributes:
                side = int(added[0] is None)
                self._require_free(node.inputs[side], f"The constant of {title(node)}")
                steps.append((node, added[side]))
                value = node.inputs[1 - side]
            else:
                break
        layer = (earlier and earlier.layer) or self.folded_forward.get(node) or self._layer(node, opset)
        bias = layer.bias
        for step, constant in steps:
            if constant is not None:
                shape = (1,) * (layer.rank - constant.ndim) + constant.shape
                if (
                    len(shape) > layer.rank
                    or constant.size != shape[1]
                    or shape[1] not in (1, layer.gain.size)
                ):
                    raise NotFoldable(
                        f"It follows {title(step)}, whose constant is not one value per channel."
                    )
                bias = bias + constant.ravel().astype(np.float64)
        return replace(layer, bias=bias, absorbed=tuple(step for step, _ in steps))

    def _require_one_reader(self, value: ir.Value, node: ir.Node) -> None:
        if not is_op(node, *_LAYERS, "Add", "Identity") and node not in self.decisions:
            return  # the operator itself is the better reason
        self._require_free(value, f"The result of {title(node)}")
        if value.is_graph_output():
            raise NotFoldable(
                f"The result of {title(node)} is also an output of the graph, which would change."
            )
        if len(self._readers(value)) > 1:
            raise NotFoldable(f"The result of {title(node)} has another reader, which needs it unchanged.")

    def _layer(self, node: ir.Node, opset: int) -> Linear:
        if not is_op(node, *_LAYERS):
            raise NotFoldable(
                f"It follows {title(node)}; only Conv, ConvTranspose, Gemm and MatMul can absorb it."
            )
        if has_reference(node):
            raise NotFoldable(
                f"The attributes of {title(node)} come from the caller of its function. {_INLINE}"
            )
        attrs = attributes(node)
        weight = self._constant(node.inputs[1], f"The weight of {title(node)}")
        if node.op_type == "MatMul" or (node.op_type == "Gemm" and opset >= 29):  # these take any rank
            x = self.inferred.dims(node.inputs[0])
            if x is None:
                raise NotFoldable(f"The rank of the input of {title(node)} is unknown. Declare its shape.")
            if (len(x), weight.ndim) != (2, 2):
                raise NotFoldable(
                    f"{title(node)} works on the last axis and BatchNormalization on axis 1. "
                    f"They agree only for two matrices, and these have ranks {len(x)} and {weight.ndim}."
                )
        groups, is_conv = attrs.get("group", 1), node.op_type.startswith("Conv")
        fits = weight.ndim > 2 if is_conv else weight.ndim == 2
        if (
            not (fits and weight.size and weight.dtype in ALLOWED_ROUNDINGS and groups > 0)
            or len(weight) % groups
        ):
            raise NotFoldable(f"{title(node)} can't have a {weight.dtype} weight of shape {weight.shape}.")
        rows, columns, taps = *weight.shape[:2], weight[0, 0].size
        if node.op_type == "Conv" or attrs.get("transB"):
            grouped, by_input = (rows, 1, 1, columns * taps), (groups, rows // groups, columns, taps)
        else:  # the weight's first axis runs over the inputs, group by group
            grouped, by_input = (groups, rows // groups, columns, taps), (rows, 1, 1, columns * taps)
        channels = grouped[0] * grouped[2]
        bias = np.zeros(channels)
        if (given := input_at(node, 2)) is not None:
            stored = self._constant(given, f"The bias of {title(node)}").astype(np.float64)
            if stored.ndim > (1 if is_conv else 2) or stored.shape[-1:] not in ((), (1,), (channels,)):
                raise NotFoldable(f"{title(node)} can't have a bias of shape {stored.shape}.")
            bias = bias + attrs.get("beta", 1.0) * stored
        return Linear(node, weight, weight.dtype, grouped, by_input, weight.ndim, np.ones(channels), bias)

    def _constant(self, value: ir.Value | None, what: str) -> Array:
        array = self.constants.get(value)
        if array is None:
            raise NotFoldable(
                f"{what} is known only at run time. Store it as an initializer; inline any function."
            )
        self._require_free(value, what)
        return array

    def _require_free(self, value: ir.Value | None, what: str) -> None:
        if value and (part := self.pinned.get(value.name)):
            raise NotFoldable(
                f"{what} is needed unchanged by the model's {part}. Remove that to fold the node."
            )


_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INLINE = "Inline the function first, with onnx.inliner."


def _reads_values(reader: ir.Node, index: int) -> bool:
    """Exporters take a tensor's shape and type to build missing parameters, and folding changes neither."""
    return not (is_op(reader, "Shape", "Size") or (is_op(reader, "CastLike") and index == 1))


def _require_finite(*vectors: Array) -> None:
    if not np.isfinite(vectors).all():
        raise NotFoldable("A parameter is not finite, or var + eps is not positive. Repair the statistics.")


def _require_channels(norm: _Norm, layer: Linear, channels: float, rank: int) -> None:
    if norm.lowered and norm.lowered.axis != 1 - rank:
        raise NotFoldable(f"Its constants don't run along the channels of {title(layer.node)}.")
    if norm.gain.size != channels:
        raise NotFoldable(f"It has {norm.gain.size} channels, which don't fit {title(layer.node)}.")


def _is_padded(attrs: dict[str, Any], kernel: tuple[int, ...]) -> bool:
    same = attrs.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")
    return max(kernel) > 1 if same else any(attrs.get("pads", ()))
