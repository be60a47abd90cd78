"""A layer's weights with BatchNorms folded in, and whether its type can still hold them."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType

# The error that a fold may add, in unit roundoffs of the output's magnitude: 1.5e-5 of it in float32.
ALLOWED_ROUNDINGS = {FLOAT16: 16, BFLOAT16: 16, FLOAT32: 256, FLOAT64: 2**20}


@dataclass(frozen=True)
class Linear:
    """A Conv, ConvTranspose, Gemm or MatMul, with the per-channel steps after it: gain * (W x) + bias."""

    node: ir.Node
    weight: Array  # in float64 once a BN before the layer is folded in
    dtype: DType  # of the stored weight
    grouped: tuple[int, int, int, int]  # a view of the weight in which axes 0 and 2 count the channels
    by_input: tuple[int, int, int, int]  # the same for the input's channels
    rank: int  # of the output
    gain: Array
    bias: Array  # float64; channels are its last axis
    absorbed: tuple[ir.Node, ...] = ()  # the nodes after the layer that the latest fold removes
    bypassed: tuple[tuple[ir.Node, ir.Value], ...] = ()  # those before it, each with the value that it read

    def scaled_weight(self) -> Array:
        groups, _, per_group, _ = self.grouped
        gain, scaled = self.gain.reshape(groups, 1, per_group, 1), np.empty(self.grouped, self.dtype)
        # NumPy multiplies in float64, in chunks, and rounds once into `scaled`.
        np.multiply(self.weight.reshape(self.grouped), gain, out=scaled, dtype=np.float64, casting="unsafe")
        return scaled.reshape(self.weight.shape)

    def from_inputs(self, gain: Array, offset: Array) -> "Linear":
        """The same weights seen by input channel, with a step before them. It serves to check accuracy."""
        return replace(self, grouped=self.by_input, gain=gain, bias=offset)

    def after(self, gain: Array, offset: Array, alpha: float) -> "Linear":
        """The layer that takes x where this one takes gain * x + offset. `alpha` is a Gemm's."""
        view = self.weight.reshape(self.by_input).astype(np.float64)
        shape = (len(view), 1, view.shape[2], 1)
        shift = (view * offset.reshape(shape)).reshape(self.grouped).sum(axis=(1, 3)).ravel()
        view *= gain.reshape(shape)
        return replace(self, weight=view.reshape(self.weight.shape), bias=self.bias + alpha * shift)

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


class NotFoldable(Exception):
    """Why a node is left, and what to do about it."""


def per_channel(values: Array) -> Array:
    return np.asarray(values.reshape(-1, values.shape[-1]).max(axis=0, initial=0))


def check_accuracy(layer: Linear, cancelled: Array, spread: Array, size: Array) -> None:
    """`cancelled` is the term that the folded bias must cancel; `spread` and `size` describe the output."""
    dtype = layer.dtype
    limits = ml_dtypes.finfo(dtype)
    weights = layer.largest_weights()
    largest = np.maximum(weights, per_channel(np.abs(layer.bias)))
    if not (largest <= float(limits.max)).all():
        raise NotFoldable(
            f"The folded weights would overflow {dtype}: channel {largest.argmax()} reaches "
            f"{largest.max():.3g}. Keep the node, or use a wider type."
        )
    rounding = float(limits.eps) / 2
    # The bound is relative to each channel, since the next layer may amplify a small one.
    allowed = ALLOWED_ROUNDINGS[dtype] * rounding * np.maximum(size, float(limits.smallest_normal))
    cancelled = np.where(weights > 0, cancelled, 0)  # a channel with no weights is just its bias
    if (lossy := cancelled * rounding > allowed).any():
        channel = np.where(lossy, cancelled, 0).argmax()
        raise NotFoldable(
            f"Folding would lose accuracy: in channel {channel}, the large mean times scale is "
            f"{cancelled[channel]:.3g}, which {dtype} rounds by about {cancelled[channel] * rounding:.1g}. "
            "Keep the node, or centre its input."
        )
    underflow = np.where(
        weights > 0, np.minimum(1, float(limits.smallest_subnormal) / layer.typical_weights() / 2), 0
    )
    if (lossy := underflow * spread > allowed).any():
        raise NotFoldable(
            f"Folding would lose accuracy: the weights of channel {lossy.argmax()} would underflow {dtype}. "
            "Keep the node, or use a wider type."
        )
