"""Convolutions with three taps at a stride of 1, with a quarter of the multiplications. See winograd.h."""

from math import prod

import numpy as np

from bnlab.codegen.expr import Size
from bnlab.codegen.lowering.cpu_windows.boxes import Boxes, Cut
from bnlab.codegen.lowering.cpu_windows.builder import Layer, WindowKernel
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import Context
from bnlab.codegen.operators.window import Axis
from bnlab.codegen.operators.work import Convolve, Slide
from bnlab.codegen.program import Strategy
from bnlab.dtypes import FLOAT64

CHUNK = 32  # channels: six points' weights for so many stay in the first cache
TILES = 100  # of a box: each weight is transformed once for so many
_FEWEST_CHANNELS = 16  # with fewer, the transforms cost more than they save
_PANEL = 16


def suits(work: Slide) -> bool:
    """Never in float64, which users pick for its exactness."""
    if not isinstance(work, Convolve) or work.transposed or work.groups > 1 or work.out.dtype == FLOAT64:
        return False
    outputs, inputs = work.operands[1].tensor.shape[:2]
    enough = all(isinstance(size, int) and size >= _FEWEST_CHANNELS for size in (outputs, inputs))
    return enough and work.reads_last and _transforms(work.window[-1])


def _transforms(axis: Axis) -> bool:
    short = isinstance(axis.count, int) and axis.count < 3
    return (axis.taps, axis.stride, axis.dilation) == (3, 1, 1) and not short


def strategy(group: Group, context: Context) -> Strategy:
    layer = Layer(group, context)
    window = layer.work.window
    tall = len(window) > 1 and _transforms(window[-2])
    outer, batch, points = window[: -1 - tall], layer.x.shape[0], 36 if tall else 6
    cuts = [Cut(Axis(batch, batch)), *map(Cut, outer), *(Cut(axis, 4) for axis in window[-1 - tall :])]
    boxes, layers = Boxes.of(cuts, TILES), prod(axis.taps for axis in outer)
    panels, chunks = -(-layer.outputs // _PANEL), -(-layer.channels // CHUNK)

    def arrange(weights: np.ndarray) -> np.ndarray:
        """As (panel, chunk, tap, channel, lane)."""
        filters = weights.reshape(layer.outputs, layer.channels, -1)
        if any(missing := (-layer.outputs % _PANEL, -layer.channels % CHUNK, 0)):
            filters = np.pad(filters, [(0, count) for count in missing])
        return filters.reshape(panels, _PANEL, chunks, CHUNK, -1).transpose(0, 2, 4, 3, 1)

    kernel = WindowKernel(layer, boxes)
    kernel.pointer(layer.weights(layer.work.operands[1].tensor, arrange), "weights")
    kernel.region("offsets", "int", prod(axis.taps for axis in window))
    kernel.region("sums", "Real", (boxes.tiles + 1) * (points * _PANEL))
    kernel.region("inputs", "Real", (boxes.tiles * CHUNK + 16) * (points * chunks * layers))
    kernel.stages(CHUNK)
    cost: Size = group.out.size * (layer.channels * layers * 2)
    text = {"tall": tall, "chunk": CHUNK, "layers": layers, "output_tail": layer.outputs % layer.lanes}
    launch = kernel.finish("winograd", panels, cost, "cpu_windows/winograd.h", **text)
    why = (
        "36 products for 16 results, in place of 144" if tall else "6 products for 4 results, in place of 12"
    )
    return Strategy("winograd", f"three taps at a stride of 1: {why}", (*layer.prepare, launch))
