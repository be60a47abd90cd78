"""What the CPU's window kernels share: their boxes, each task's own memory, and the fused statements."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bnlab.codegen.expr import Size, clamp, minimum, named, round_up
from bnlab.codegen.lowering.cpu_windows.boxes import Boxes
from bnlab.codegen.lowering.epilogue import EpilogueWriter, Term, epilogue_of, headers_for
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import Context, KernelBuilder, tasks_for
from bnlab.codegen.operators.dims import Shape, dense_strides
from bnlab.codegen.operators.work import Operand, Slide, Tensor
from bnlab.codegen.program import CPU_THREADS, Buffer, Launch
from bnlab.dtypes import FLOAT32, compute_type

_COST_PER_TASK = 1 << 16  # multiplications: about as long as it takes to hand work to a thread
_SHALLOW = 256  # terms in a sum: no more than PRODUCT_RUN
_WIDE = 128  # channels from which results are fetched ahead
_BYTES = {"int": 4, "long long": 8, "Stretch": 24}
_HEADERS = ("sums.h", "model/multiply_add.h", "cpu_windows/box.h", "cpu_windows/tiles.h")


class Layer:
    """A group, as all of its launches see it. `prepare` lists what must be launched before them."""

    def __init__(self, group: Group, context: Context) -> None:
        assert isinstance(group.head, Slide)
        self.group, self.work, self.context = group, group.head, context
        self.x, self.real = self.work.operands[0].tensor, compute_type(group.out.dtype)
        self.lanes = 32 // self.real.itemsize
        self.channels = _static(self.x.shape[-1 if self.work.reads_last else 1])
        self.outputs = _static(group.out.shape[-1])
        self.source = group.layers[0].head.operands[0].tensor  # what the kernel loads
        _, self.pitch = context.memory.within(self.source) or (0, self.source.shape[-1])
        self.prepare: list[Launch] = []
        self.prologue = self.terms_of(group.prologue) if group.prologue else []
        self.epilogue = self.terms_of(group)

    def terms_of(self, group: Group) -> list[Term]:
        epilogue = epilogue_of(group, self.context)
        self.prepare += epilogue.prepare
        return epilogue.terms

    def weights(self, tensor: Tensor, arrange: Callable[[np.ndarray], np.ndarray]) -> Buffer:
        """`arrange` reorders ONNX's weights, and may pad them with zeros. For constants that is done here."""
        memory = self.context.memory
        if tensor.value is not None:
            return memory.constant("weights", arrange(tensor.value), self.real)
        shape: Any = tensor.shape
        order = arrange(np.arange(1.0, 1 + _static(tensor.size)).reshape(shape))
        kernel, arranged = KernelBuilder(self.context, tensor.dtype), Tensor((order.size,), self.real)
        memory.assign_roles([arranged], ["arranged"])
        kernel.pointer(memory[tensor], "weights")
        kernel.pointer(memory.constant("order", order), "order")
        kernel.pointer(memory[arranged], "arranged", written=True)
        kernel.argument("size", order.size)
        tasks = tasks_for(order.size, order.size, _COST_PER_TASK)
        self.prepare.append(kernel.launch("cpu_windows/arrange.cpp", "arrange", tasks))
        return memory[arranged]


class WindowKernel(KernelBuilder):
    """Every size is an argument, so that layers that differ only in size share the kernel."""

    def __init__(self, layer: Layer, boxes: Boxes) -> None:
        super().__init__(layer.context, layer.group.out.dtype)
        self.layer, self.boxes = layer, boxes
        self._regions: list[str] = []
        self._task_bytes: Size = 0
        memory = self.context.memory
        if not layer.prologue:
            self.pointer(memory[layer.source], "x")
            self.argument("x_pitch", layer.pitch)
        self.pointer(memory[layer.group.out], "y", written=True)
        start, pitch = memory.within(layer.group.out) or (0, layer.outputs)
        self.argument("y_start", start)
        self.argument("y_pitch", pitch)
        self.argument("channels", layer.channels)
        self.argument("outputs", layer.outputs)
        self.region("starts", "long long", boxes.tiles)
        self.region("pixels", "long long", boxes.tiles)

    def region(self, name: str, c_type: str, count: Size) -> None:
        """An array in each task's own memory."""
        start = f" + {self.argument(f'{name}_at', self._task_bytes)}" if self._regions else ""
        self._regions.append(f"{c_type}* __restrict__ const {name} = ({c_type}*)(own{start});")
        size = round_up(count * _BYTES.get(c_type, self.layer.real.itemsize), 64)
        self._task_bytes = named(f"{name}_end", self._task_bytes + size)

    def stages(self, room: Size) -> None:
        """Memory for a box's input, where a pixel takes `room` values."""
        self.region("stretches", "Stretch", self.boxes.stretches)
        self.region("staged", "Real", self.boxes.pixels * room)

    def write(self, terms: Sequence[Term], shape: Shape) -> tuple[list[str], EpilogueWriter]:
        """The statements, and the writer, which knows how they read their operands."""

        def spaced(operand: Operand | None) -> Operand | None:
            if operand and (place := self.context.memory.within(operand.tensor)):
                return Operand(operand.tensor, dense_strides((*shape[:-1], place[1])))
            return operand

        terms = [replace(term, operands=tuple(map(spaced, term.operands))) for term in terms]
        writer = EpilogueWriter(self, shape, len(shape) - 1, any_size=True)
        return writer.statements(terms), writer

    def finish(self, method: str, parts: Size, cost: Size, *headers: str, **text: Any) -> Launch:
        """Each box has `parts`, and the tasks share them all."""
        layer, last = self.layer, self.boxes.cuts[-1]
        tasks = named(
            "tasks", minimum(self.boxes.count * parts, clamp(cost // _COST_PER_TASK, 1, CPU_THREADS))
        )
        tasks = minimum(tasks, layer.group.out.size)
        workspace = Buffer("workspace", FLOAT32, tasks * (self._task_bytes // 4), "scratch")
        self.pointer(workspace, "workspace", written=True)
        self.argument("task_bytes", self._task_bytes)
        # Wide pixels lie too far apart for the processor to fetch them ahead by itself.
        ahead = method != "channelwise" and layer.outputs >= _WIDE
        prologue, before = self.write(layer.prologue, layer.x.shape)
        epilogue, after = self.write(layer.epilogue, layer.group.out.shape)
        return self.launch(
            f"cpu_windows/{method}.cpp",
            method,
            tasks,
            headers=[*headers_for(self.context), *_HEADERS, *headers],
            title=" + ".join(node.op_type for node in layer.group.nodes),
            axes=self._axes(),
            ahead=ahead,
            regions=self._regions,
            prologue=prologue,
            gathers=before.gathers,
            statements=epilogue + after.loads * ahead,
            step=last.axis.stride if last.unfolds else 1,
            input_tail=layer.channels % layer.lanes,
            **text,
        )

    def _axes(self) -> list[list[str | int]]:
        """The fields of each of box.h's Axis."""
        axes = []
        for number, cut in enumerate(self.boxes.cuts):
            axis = cut.axis
            sizes = {"size": axis.size, "count": axis.count, "boxes": cut.boxes}
            if cut.results is not None or not axis.is_identity or cut.tile > 1:
                sizes |= {"taps": axis.taps, "stride": axis.stride, "dilation": axis.dilation}
                sizes |= {"before": axis.before, "tile": cut.tile, "unfolds": int(cut.unfolds)}
            if cut.results is not None:
                sizes |= {"results": cut.results, "first": cut.first, "step": cut.step}
            fields = (
                value if name in ("tile", "unfolds") else self.argument(f"{name}{number}", value)
                for name, value in sizes.items()
            )
            axes.append([field if isinstance(field, str) else _static(field) for field in fields])
        return axes


def is_shallow(depth: Size, outputs: int, lanes: int) -> bool:
    """Whether a tile's trip through memory would cost enough to be worth a copy of the tile's code."""
    return _static(depth) <= _SHALLOW and outputs % lanes == 0


def in_panels(matrix: np.ndarray, lanes: int, last: int) -> np.ndarray:
    """(groups, outputs, depth...) as panels of two vectors of outputs, but for a `last` of that many."""
    groups, outputs = matrix.shape[:2]
    if outputs % lanes:
        matrix = np.pad(matrix, [(0, -outputs % lanes * (axis == 1)) for axis in range(matrix.ndim)])
    packed, split = np.empty((groups, matrix[0].size), matrix.dtype), max(matrix.shape[1] - last * lanes, 0)
    depth = matrix.shape[2:]
    for part, width, start in (matrix[:, :split], 2 * lanes, 0), (matrix[:, split:], last * lanes, split):
        panels = np.moveaxis(part.reshape(groups, part.shape[1] // width, width, *depth), 2, -1)
        start *= int(np.prod(depth))
        packed[:, start : start + part[0].size].reshape(panels.shape)[...] = panels
    return packed


def _static(size: Size) -> int:
    assert isinstance(size, int)
    return size
