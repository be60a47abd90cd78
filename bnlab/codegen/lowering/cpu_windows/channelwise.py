"""Depthwise convolution and pooling, where each channel keeps to its own lane."""

from math import prod
from typing import Any

import numpy as np

from bnlab.codegen.expr import Size
from bnlab.codegen.host import c_double
from bnlab.codegen.lowering.cpu_windows.boxes import Boxes, Cut
from bnlab.codegen.lowering.cpu_windows.builder import Layer, WindowKernel, in_panels, is_shallow
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import Context
from bnlab.codegen.operators.window import Axis
from bnlab.codegen.operators.work import Convolve, Pool
from bnlab.codegen.program import Strategy

PIXELS = 512  # about what a box stages
EXPANDED_PIXELS = 2048  # more where they are computed, since neighbouring boxes both compute their rims
_WIDEST = 16  # tiles in a row of a box
_MOST_ACROSS = 7  # taps of a row whose weights stay in registers


def strategy(group: Group, context: Context) -> Strategy:
    layer = Layer(group, context)
    work, lanes, batch = layer.work, layer.lanes, layer.x.shape[0]
    *outer, last = work.window
    row, taps = Cut(last, _tile(last.count)), prod(axis.taps for axis in work.window)
    pixels = (EXPANDED_PIXELS if group.before else PIXELS) // prod(min(a.stride, a.taps) for a in work.window)
    tiles = max(pixels // row.tile, 1)
    boxes = Boxes.of([Cut(Axis(batch, batch)), *map(Cut, outer), row], tiles, _WIDEST if outer else None)
    kernel = WindowKernel(layer, boxes)
    kernel.region("offsets", "int", taps)
    kernel.region("lengths", "long long", boxes.tiles)
    kernel.stages(2 * lanes)
    shares_loads = not row.unfolds and last.dilation == 1 and last.taps <= _MOST_ACROSS
    text: dict[str, Any] = {
        "tile": row.tile,
        "taps": taps,
        "across": last.taps if shares_loads else 1,
        "stride": last.stride if shares_loads else 1,
        "spacing": 1 if shares_loads or row.unfolds else last.stride,
        "output_tail": layer.channels % lanes,
        "weighted": isinstance(work, Convolve),
        "expansion": None,
        "start": 0,
        "divisor": "",
    }
    if isinstance(work, Pool):
        text |= _pooling(work, kernel)
    else:

        def arrange(weights: np.ndarray) -> np.ndarray:
            padded = np.pad(weights.reshape(-1, taps), [(0, -layer.channels % lanes), (0, 0)])
            return padded.reshape(-1, lanes, taps).swapaxes(1, 2)

        kernel.pointer(layer.weights(work.operands[1].tensor, arrange), "weights")
        text["combine"] = "multiply_add(value, weight[k], sum[i])"
    cost, why = group.out.size * (taps + 8) * 2, "channels last: each lane of a vector has its own channel"
    if group.before:
        cost += layer.x.size * _expand(group.before, layer, kernel, text)
        why += "; the pointwise layer's result is made a box at a time, and stays in the cache"
    launch = kernel.finish("channelwise", -(-layer.channels // (2 * lanes)), cost, **text)
    return Strategy("channelwise", why, (*layer.prepare, launch))


def _tile(count: Size) -> int:
    """Eight results keep the multipliers busy. Fewer are better where they divide a row more evenly."""
    if not isinstance(count, int):
        return 8
    return min(range(8, 0, -1), key=lambda tile: -(-count // tile) * (tile + 1))


def _pooling(work: Pool, kernel: WindowKernel) -> dict[str, Any]:
    if work.largest:
        return {"start": c_double(-np.inf), "combine": "value != value ? value : at_least(sum[i], value)"}
    text: dict[str, Any] = {"combine": "sum[i] + value", "divisor": "taps"}
    if not all(_counts_every_tap(axis, work.counts_padding) for axis in work.window):
        kernel.region("divisors", "Real", kernel.boxes.tiles * kernel.boxes.cuts[-1].tile)
        ends = [0, *(kernel.argument("after", axis.after) for axis in work.window if work.counts_padding)]
        text |= {"divisor": "counted", "ends": ends if work.counts_padding else None}
    return text


def _counts_every_tap(axis: Axis, counts_padding: bool) -> bool:
    if not counts_padding and (axis.before, axis.after) != (0, 0):
        return False
    return axis.count == (axis.size + (axis.before + axis.after - axis.span + axis.stride)) // axis.stride


def _expand(before: Group, layer: Layer, kernel: WindowKernel, text: dict[str, Any]) -> Size:
    """Adds the pointwise layer in front, and returns its depth."""
    x, weights = (operand.tensor for operand in before.head.operands)
    odd = -(-layer.channels // layer.lanes) % 2 == 1
    packed = layer.weights(weights, lambda matrix: in_panels(matrix[None], layer.lanes, 1 if odd else 2))
    kernel.pointer(packed, "expansion_weights")
    kernel.argument("depth", x.shape[-1])
    for name in "source_pixels", "source_starts", "places":
        kernel.region(name, "long long", kernel.boxes.pixels)
    kernel.region("sums", "Real", kernel.boxes.pixels * (2 * 2 * layer.lanes))
    text |= {"expansion": kernel.write(layer.terms_of(before), before.out.shape)[0], "odd": odd}
    text["shallow"] = is_shallow(x.shape[-1], layer.channels, layer.lanes)
    return x.shape[-1]
