"""Any convolution, as a matrix product whose rows are read from the input where they lie."""

from math import prod

import numpy as np

from bnlab.codegen.lowering.cpu_windows.boxes import Boxes, Cut
from bnlab.codegen.lowering.cpu_windows.builder import Layer, WindowKernel, in_panels, is_shallow
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import Context
from bnlab.codegen.operators.dims import product
from bnlab.codegen.operators.window import Axis, Phase, phases
from bnlab.codegen.operators.work import Convolve
from bnlab.codegen.program import Launch, Strategy

ROWS = 120  # of a box: each weight is fetched once for so many pixels


def strategy(group: Group, context: Context) -> Strategy:
    layer, work = Layer(group, context), group.head
    assert isinstance(work, Convolve)
    launches = [_launch(layer, work, phase) for phase in phases(work.window, work.transposed)]
    why = "a matrix product in register tiles, channels last"
    if len(launches) > 1:
        why += f"; one for each of {len(launches)} phases, so no inserted zero is multiplied"
    return Strategy("direct", why, (*layer.prepare, *launches))


def _launch(layer: Layer, work: Convolve, phase: Phase) -> Launch:
    lanes, groups, planar = layer.lanes, work.groups, not work.reads_last
    inputs, outputs = layer.channels // groups, layer.outputs // groups
    taps, vectors = prod(axis.taps for axis in phase.window), -(-outputs // lanes)
    last = 1 if vectors == 1 else 2 + vectors % 2
    unpadded = all(a.taps == 1 and a.before == 0 and _stays_inside(a) for a in phase.window)
    in_place = unpadded and not planar and not layer.prologue and layer.x.dtype == layer.real

    def arrange(weights: np.ndarray) -> np.ndarray:
        filters = weights.reshape(groups, len(weights) // groups, *weights.shape[1:])
        filters = phase.weights(filters.swapaxes(1, 2)) if work.transposed else filters
        return in_panels(filters if planar else np.moveaxis(filters, 2, -1), lanes, last)

    boxes = Boxes.of(_cuts(layer, work, phase), ROWS)
    kernel, scattered = WindowKernel(layer, boxes), taps != 1 or planar
    kernel.pointer(layer.weights(work.operands[1].tensor, arrange), "weights")
    room = 1 if planar else layer.pitch if in_place else _room(layer.channels, lanes)
    sizes = {"groups": groups, "group_channels": inputs, "group_panels": max(vectors // 2, 1)}
    for name, size in (sizes | {"depth": taps * inputs, "room": room}).items():
        kernel.argument(name, size)
    kernel.region("sums", "Real", boxes.tiles * (2 * 3 * lanes))
    if scattered:
        kernel.region("offsets", "int", taps * inputs)
    if not in_place:
        kernel.stages(room)
    cost = product(
        [layer.x.shape[0], *(axis.count for axis in phase.window), layer.outputs, taps * inputs + 8]
    )
    return kernel.finish(
        "direct",
        groups * sizes["group_panels"],
        cost,
        in_place=in_place,
        planar=planar,
        scattered=scattered,
        shallow=is_shallow(taps * inputs, outputs, lanes),
        widths=[2, 3] if last == 3 else [last],
        output_tail=outputs % lanes,
    )


def _stays_inside(axis: Axis) -> bool:
    return axis.count == (axis.size + (axis.stride - 1)) // axis.stride


def _room(channels: int, lanes: int) -> int:
    """Whole vectors, and no multiple of 1 KB, which would put a tile's rows in few of the cache's sets."""
    room = channels + -channels % lanes
    return room + 2 * lanes * (room % (32 * lanes) == 0)


def _cuts(layer: Layer, work: Convolve, phase: Phase) -> list[Cut]:
    """The batch is an axis like the others. So are planar channels, all of which are one position's taps."""
    batch = layer.x.shape[0]
    if work.transposed:
        places = zip(phase.window, layer.group.out.shape[1:-1], phase.first, phase.step, strict=True)
        cuts = [Cut(axis, 1, results, first, step) for axis, results, first, step in places]
    elif work.reads_last and all(axis.is_identity for axis in work.window):
        pixels = product(layer.x.shape[:-1])
        return [Cut(Axis(pixels, pixels))]
    else:
        cuts = list(map(Cut, work.window))
    planes = [] if work.reads_last else [Cut(Axis(layer.channels, 1, layer.channels))]
    return [Cut(Axis(batch, batch)), *planes, *cuts]
