"""Which BatchNormalization nodes can be folded, into what, and why not the others. It edits nothing."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from bnlab.codegen.constants import OPERATORS, Constants
from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array
from bnlab.errors import ModelError
from bnlab.graph import batchnorm
from bnlab.graph.files import MAX_BYTES
from bnlab.graph.load import MENTIONS
from bnlab.graph.nodes import attributes, every_node, has_reference, input_at, is_op, title
from bnlab.graph.shape_inference import Inferred

# The error that a fold may add, in unit roundoffs of the output's magnitude: 1.5e-5 of it in float32.
ALLOWED_ROUNDINGS = {FLOAT16: 16, BFLOAT16: 16, FLOAT32: 256, FLOAT64: 2**20}


@dataclass(frozen=True)
class Linear:
    """A Conv, ConvTranspose, Gemm or MatMul, with the per-channel steps after it: gain * (W x) + bias."""

    node: ir.Node
    weight: Array
    grouped: tuple[int, int, int, int]  # a view of the weight in which axes 0 and 2 count the channels
    rank: int  # of the output
    gain: Array
    bias: Array  # float64; channels are its last axis
    absorbed: tuple[ir.Node, ...] = ()  # the nodes that the latest fold removes

    def scaled_weight(self) -> Array:
        groups, _, per_group, _ = self.grouped
        gain, scaled = self.gain.reshape(groups, 1, per_group, 1), np.empty(self.grouped, self.weight.dtype)
        # NumPy multiplies in float64, in chunks, and rounds once into `scaled`.
        np.multiply(self.weight.reshape(self.grouped), gain, out=scaled, dtype=np.float64, casting="unsafe")
        return scaled.reshape(self.weight.shape)

    def largest_weights(self) -> Array:
        """Each channel's largest scaled weight, in float64."""
        view = self.weight.reshape(self.grouped)
        largest = np.maximum(view.max(axis=(1, 3)), -view.min(axis=(1, 3)))
        return np.abs(self.gain) * largest.ravel().astype(np.float64)

    def typical_weights(self) -> Array:
        """The root mean square of each channel's scaled weights, zeros aside."""
        view = self.weight.reshape(self.grouped)
        squares = np.einsum("gict,gict->gc", view, view, dtype=np.float64, casting="unsafe")
        return np.abs(self.gain) * np.sqrt(squares / np.count_nonzero(view, axis=(1, 3))).ravel()


class _NotFoldable(Exception):
    """Why a node is left, and what to do about it."""


def decide(model: ir.Model, inferred: Inferred, constants: Constants) -> dict[ir.Node, Linear | str]:
    """For each BatchNormalization, the layer with it folded in, or the reason to leave it."""
    planner = _Planner(inferred, constants, _pinned(model))
    for node, _, opset in every_node(model):
        if batchnorm.is_batch_norm(node):
            try:
                with np.errstate(all="ignore"):
                    planner.decisions[node] = planner.fold(node, opset)
            except (_NotFoldable, ModelError) as reason:
                planner.decisions[node] = str(reason)
    return planner.decisions


def _pinned(model: ir.Model) -> dict[str | None, str]:
    """The names that another part of the file relies on, and the constants made from them, with that part."""
    pinned: dict[str | None, str] = dict(model.meta[MENTIONS])
    for node, _, _ in every_node(model) if pinned else ():
        parts = [pinned[value.name] for value in node.inputs if value and value.name in pinned]
        if parts and is_op(node, *OPERATORS):
            pinned.setdefault(node.outputs[0].name, parts[0])
    return pinned


class _Planner:
    def __init__(self, inferred: Inferred, constants: Constants, pinned: dict[str | None, str]) -> None:
        self.inferred, self.constants, self.pinned = inferred, constants, pinned
        self.decisions: dict[ir.Node, Linear | str] = {}
        self.readers: dict[ir.Value, int] = {}
        self.room = MAX_BYTES

    def fold(self, node: ir.Node, opset: int) -> Linear:
        if has_reference(node):
            raise _NotFoldable(f"Its attributes come from the caller of its function. {_INLINE}")
        spec = batchnorm.parse(node, opset)
        if spec.mode == "train":
            raise _NotFoldable(
                "It is in training mode, so it depends on the batch. Export the model in eval mode."
            )
        layer = self._layer_before(node, opset)
        roles = zip(batchnorm.PARAMETERS, node.inputs[1:], strict=True)
        found = [self._constant(value, f"Its {role}") for role, value in roles]
        x = (None, layer.gain.size, *[None] * (layer.rank - 2))
        if spec.per_element(x, [parameter.shape for parameter in found]):
            raise _NotFoldable("It has parameters per element (spatial=0), which shared weights can't hold.")
        scale, bias, mean, var = (parameter.astype(np.float64) for parameter in found)
        gain = batchnorm.gain(scale, var, spec.eps)
        if not np.isfinite([gain, scale, bias, mean, var]).all():
            raise _NotFoldable(
                "A parameter is not finite, or var + eps is not positive. Repair the statistics."
            )
        folded = replace(
            layer,
            gain=layer.gain * gain,
            bias=(layer.bias - mean) * gain + bias,
            absorbed=(*layer.absorbed, node),
        )
        cancelled = np.abs(gain) * np.maximum(np.abs(mean), _per_channel(np.abs(layer.bias - mean)))
        _check_accuracy(folded, cancelled, np.abs(scale), np.abs(scale) + np.abs(bias))
        if layer.weight.nbytes > self.room:
            raise _NotFoldable("Its own copy of the weights would take the model past 2 GiB.")
        self.room -= layer.weight.nbytes
        return folded

    def _layer_before(self, norm: ir.Node, opset: int) -> Linear:
        """Walk back from a node, over Identity and the Add of a constant, to the layer that feeds it."""
        steps: list[tuple[ir.Node, Array | None]] = []
        value = norm.inputs[0]
        while True:
            assert value is not None
            node = value.producer()
            if node is None or node.graph is not norm.graph:
                raise _NotFoldable(
                    "Its input comes from outside its graph, so there are no weights to fold into."
                )
            self._require_one_reader(value, node)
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
        earlier = self.decisions.get(node)
        layer = earlier if isinstance(earlier, Linear) else self._layer(node, opset)
        bias = layer.bias
        for step, constant in steps:
            if constant is not None:
                shape = (1,) * (layer.rank - constant.ndim) + constant.shape
                if (
                    len(shape) > layer.rank
                    or constant.size != shape[1]
                    or shape[1] not in (1, layer.gain.size)
                ):
                    raise _NotFoldable(
                        f"It follows {title(step)}, whose constant is not one value per channel."
                    )
                bias = bias + constant.ravel().astype(np.float64)
        return replace(layer, bias=bias, absorbed=tuple(step for step, _ in steps))

    def _require_one_reader(self, value: ir.Value, node: ir.Node) -> None:
        if not is_op(node, *_LAYERS, "Add", "Identity", "BatchNormalization"):
            return  # the operator itself is the better reason
        self._require_free(value, f"The result of {title(node)}")
        if value.is_graph_output():
            raise _NotFoldable(
                f"The result of {title(node)} is also an output of the graph, which would change."
            )
        if value not in self.readers:
            self.readers[value] = sum(_reads_values(*use) for use in value.uses())
        if self.readers[value] > 1:
            raise _NotFoldable(f"The result of {title(node)} has another reader, which needs it unchanged.")

    def _layer(self, node: ir.Node, opset: int) -> Linear:
        if not is_op(node, *_LAYERS):
            raise _NotFoldable(
                f"It follows {title(node)}; only Conv, ConvTranspose, Gemm and MatMul can absorb it."
            )
        if has_reference(node):
            raise _NotFoldable(
                f"The attributes of {title(node)} come from the caller of its function. {_INLINE}"
            )
        attrs = attributes(node)
        weight = self._constant(node.inputs[1], f"The weight of {title(node)}")
        if node.op_type == "MatMul" or (node.op_type == "Gemm" and opset >= 29):  # these take any rank
            x = self.inferred.dims(node.inputs[0])
            if x is None:
                raise _NotFoldable(f"The rank of the input of {title(node)} is unknown. Declare its shape.")
            if (len(x), weight.ndim) != (2, 2):
                raise _NotFoldable(
                    f"{title(node)} works on the last axis and BatchNormalization on axis 1. "
                    f"They agree only for two matrices, and these have ranks {len(x)} and {weight.ndim}."
                )
        groups, is_conv = attrs.get("group", 1), node.op_type.startswith("Conv")
        fits = weight.ndim > 2 if is_conv else weight.ndim == 2
        if (
            not (fits and weight.size and weight.dtype in ALLOWED_ROUNDINGS and groups > 0)
            or len(weight) % groups
        ):
            raise _NotFoldable(f"{title(node)} can't have a {weight.dtype} weight of shape {weight.shape}.")
        rows, columns, taps = *weight.shape[:2], weight[0, 0].size
        if node.op_type == "Conv" or attrs.get("transB"):
            grouped = (rows, 1, 1, columns * taps)
        else:  # the weight's first axis runs over the inputs, group by group
            grouped = (groups, rows // groups, columns, taps)
        channels = grouped[0] * grouped[2]
        bias = np.zeros(channels)
        if (given := input_at(node, 2)) is not None:
            stored = self._constant(given, f"The bias of {title(node)}").astype(np.float64)
            if stored.ndim > (1 if is_conv else 2) or stored.shape[-1:] not in ((), (1,), (channels,)):
                raise _NotFoldable(f"{title(node)} can't have a bias of shape {stored.shape}.")
            bias = bias + attrs.get("beta", 1.0) * stored
        return Linear(node, weight, grouped, weight.ndim, np.ones(channels), bias)

    def _constant(self, value: ir.Value | None, what: str) -> Array:
        array = self.constants.get(value)
        if array is None:
            raise _NotFoldable(
                f"{what} is known only at run time. Store it as an initializer; inline any function."
            )
        self._require_free(value, what)
        return array

    def _require_free(self, value: ir.Value | None, what: str) -> None:
        if value and (part := self.pinned.get(value.name)):
            raise _NotFoldable(
                f"{what} is needed unchanged by the model's {part}. Remove that to fold the node."
            )


_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INLINE = "Inline the function first, with onnx.inliner."


def _reads_values(reader: ir.Node, index: int) -> bool:
    """Exporters take a tensor's shape and type to build missing parameters, and folding changes neither."""
    return not (is_op(reader, "Shape", "Size") or (is_op(reader, "CastLike") and index == 1))


def _per_channel(values: Array) -> Array:
    return np.asarray(values.reshape(-1, values.shape[-1]).max(axis=0, initial=0))


def _check_accuracy(layer: Linear, cancelled: Array, spread: Array, size: Array) -> None:
    """`cancelled` is the term that the folded bias must cancel; `spread` and `size` describe the output."""
    dtype = layer.weight.dtype
    limits = ml_dtypes.finfo(dtype)
    weights = layer.largest_weights()
    largest = np.maximum(weights, _per_channel(np.abs(layer.bias)))
    if not (largest <= float(limits.max)).all():
        raise _NotFoldable(
            f"The folded weights would overflow {dtype}: channel {largest.argmax()} reaches "
            f"{largest.max():.3g}. Keep the node, or use a wider type."
        )
    rounding = float(limits.eps) / 2
    # The bound is relative to each channel, since the next layer may amplify a small one.
    allowed = ALLOWED_ROUNDINGS[dtype] * rounding * np.maximum(size, float(limits.smallest_normal))
    cancelled = np.where(weights > 0, cancelled, 0)  # a channel with no weights is just its bias
    if (lossy := cancelled * rounding > allowed).any():
        channel = np.where(lossy, cancelled, 0).argmax()
        raise _NotFoldable(
            f"Folding would lose accuracy: in channel {channel}, the large mean times scale is "
            f"{cancelled[channel]:.3g}, which {dtype} rounds by about {cancelled[channel] * rounding:.1g}. "
            "Keep the node, or centre its input."
        )
    underflow = np.where(
        weights > 0, np.minimum(1, float(limits.smallest_subnormal) / layer.typical_weights() / 2), 0
    )
    if (lossy := underflow * spread > allowed).any():
        raise _NotFoldable(
            f"Folding would lose accuracy: the weights of channel {lossy.argmax()} would underflow {dtype}. "
            "Keep the node, or use a wider type."
        )
