"""Convolution and pooling on CUDA, in ONNX's own layout, so weights may be constants or inputs alike.

| work                        | strategy | a block                                                       |
|-----------------------------|----------|---------------------------------------------------------------|
| convolution                 | `tiles`  | makes up to 64 filters x 128 pixels, as an implicit GEMM      |
| the same, with few tiles    | `split`  | sums a part of the terms of 64 x 64; a second launch finishes |
| depthwise convolution, pool | `strips` | has a thread for each strip of 4 results                      |
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bnlab.codegen.expr import Size, all_of, ceil_div, minimum
from bnlab.codegen.lowering.epilogue import Epilogue, EpilogueWriter, epilogue_of, headers_for, title_of
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import THREADS, Context, KernelBuilder
from bnlab.codegen.operators.dims import product
from bnlab.codegen.operators.work import Convolve, Pool, Slide, Tensor
from bnlab.codegen.program import SMS, Launch, Strategy
from bnlab.dtypes import compute_type

_TILE_BYTES = 256  # of a tile's filters: 64 floats. A thread holds the sums of an eighth of them.
_FEWEST_FILTERS = 16
_PIXELS, _SPLIT_PIXELS = 128, 64
_PART_TERMS = 64  # the fewest that are worth a block of their own
_MAX_PARTS = 64
_LEAN_LOADS = 4  # of a prologue: x and BN's line
_DEPTHWISE_FILTERS = 4  # for each channel; with more, a tile shares the loads of x better
_STRIP, _STRIP_THREADS = 4, 128
_STRIP_TAPS = 11  # along the strip: more would not fit the registers
_INT_RANGE = 2**30  # leaves room for a last stride or strip


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    work = group.head
    assert isinstance(work, Slide)
    prologue = epilogue_of(group.prologue, context) if group.prologue else Epilogue()
    layer = _Layer(work, group.out, context, prologue, epilogue_of(group, context))
    if isinstance(work, Convolve) and (layer.depth != 1 or layer.filters > _DEPTHWISE_FILTERS):
        return _implicit_gemm(layer, work.groups)
    return (_strips(layer),)


@dataclass(frozen=True)
class _Axes:
    """Writes C once for each spatial axis. In a pattern, $ is the axis's name and @ the same in capitals."""

    names: Sequence[str]

    @classmethod
    def of(cls, rank: int) -> "_Axes":
        return cls("dhw"[-rank:] if rank <= 3 else [f"d{axis}" for axis in range(rank)])

    def each(self, pattern: str) -> list[str]:
        return [pattern.replace("$", name).replace("@", name.upper()) for name in self.names]

    def join(self, pattern: str, separator: str = ", ") -> str:
        return separator.join(self.each(pattern))

    def flat(self, index: str, size: str) -> str:
        """A row-major place, such as `(d * H + h) * W + w`."""
        text, *indices = self.each(index)
        for each, limit in zip(indices, self.each(size)[1:], strict=True):
            text = f"({text}) * {limit} + {each}" if " " in text else f"{text} * {limit} + {each}"
        return text

    def unflat(self, index: str, place: str, size: str) -> str:
        """The inverse, as declarators: `d = i / W / H, h = i / W % H, w = i % W`."""
        sizes, parts = self.each(size), []
        for axis, name in enumerate(self.each(index)):
            quotient = " / ".join([place, *reversed(sizes[axis + 1 :])])
            parts.append(f"{name} = {quotient} % {sizes[axis]}" if axis else f"{name} = {quotient}")
        return ", ".join(parts)


@dataclass(frozen=True)
class _Layer:
    work: Slide
    y: Tensor
    context: Context
    prologue: Epilogue
    epilogue: Epilogue

    @property
    def x(self) -> Tensor:
        return self.work.operands[0].tensor

    @property
    def transposed(self) -> bool:
        return isinstance(self.work, Convolve) and self.work.transposed

    @property
    def depth(self) -> int:
        """The channels of x in a group."""
        return self._per_group(self.x)

    @property
    def filters(self) -> int:
        return self._per_group(self.y)

    def _per_group(self, tensor: Tensor) -> int:
        channels = tensor.shape[1]
        assert isinstance(self.work, Convolve)
        assert isinstance(channels, int)
        return channels // self.work.groups

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.work.window)

    @property
    def axes(self) -> _Axes:
        return _Axes.of(len(self.work.window))

    @property
    def prepare(self) -> tuple[Launch, ...]:
        return *self.prologue.prepare, *self.epilogue.prepare

    def per_axis(self, patterns: dict[str, Sequence[Size]]) -> dict[str, Size]:
        pairs = (zip(self.axes.each(name), values, strict=True) for name, values in patterns.items())
        return {name: value for each in pairs for name, value in each}

    @property
    def sizes(self) -> dict[str, Size]:
        pads = [axis.before for axis in self.work.window]
        spatial = self.per_axis({"@": self.x.shape[2:], "O@": self.y.shape[2:], "pad_$": pads})
        return {"N": self.x.shape[0], "M": self.y.shape[1], **spatial}

    @property
    def steps(self) -> dict[str, Size]:
        """The window's shape. In a transposed one, every `period`-th tap reaches the same results."""
        window = self.work.window
        steps = {
            "K@": [axis.taps for axis in window],
            "stride_$": [axis.stride for axis in window],
            "dilation_$": [axis.dilation for axis in window],
        }
        if self.transposed:
            steps["period_$"] = [axis.stride // math.gcd(axis.stride, axis.dilation) for axis in window]
        return self.per_axis(dict(steps))

    @property
    def index_type(self) -> str:
        """For places within one plane or one filter. A batch or a channel is always found in 64 bits."""
        sizes = [product(tensor.shape[2:]) for tensor in (self.x, self.y)]
        sizes += [axis.before + axis.size + axis.span for axis in self.work.window]
        sizes += [operand.tensor.size for operand in self.work.operands[1:]]
        return "int" if all(isinstance(size, int) and size < _INT_RANGE for size in sizes) else "long long"

    def reader(self) -> tuple[KernelBuilder, dict[str, Any]]:
        """A kernel that reads x and any weights, and what its template needs for that."""
        kernel, memory = KernelBuilder(self.context, self.y.dtype), self.context.memory
        if self.prologue.terms:
            load = _statements(kernel, self.x, self.prologue)
        else:
            kernel.pointer(memory[self.x], "x")
            kernel.argument("C", self.x.shape[1])
            load = [f"v = widen(x[(batch * C + row) * {self.axes.join('@', ' * ')} + column]);"]
        for operand in self.work.operands[1:]:
            kernel.pointer(memory[operand.tensor], "weights")
        text = {"axes": self.axes, "Index": self.index_type, "transposed": self.transposed}
        return kernel, {**text, "load": load, "prologue": title_of(self.prologue.terms)}

    def writer(self, kernel: KernelBuilder) -> dict[str, Any]:
        """Makes `kernel` finish and store y."""
        statements = _statements(kernel, self.y, self.epilogue)
        kernel.pointer(self.context.memory[self.y], "y", written=True)
        return {"statements": statements, "epilogue": title_of(self.epilogue.terms)}

    def launch(
        self, kernel: KernelBuilder, template: str, label: str, grid: tuple[Size, ...], threads: int,
        sizes: dict[str, Size], **text: Any,
    ) -> Launch:  # fmt: skip
        for name, value in sizes.items():
            kernel.argument(name, value)
        headers = [*headers_for(self.context), "sums.h"]
        launch = kernel.launch(template, label, grid[0], threads, headers, **text)
        return Launch(launch.function, launch.args, grid, launch.block)


def _statements(kernel: KernelBuilder, tensor: Tensor, stages: Epilogue) -> list[str]:
    return EpilogueWriter(kernel, tensor.shape, 2, batch_axes=1, any_size=True).statements(stages.terms)


def _implicit_gemm(layer: _Layer, groups: int) -> tuple[Strategy, ...]:
    y, memory, real = layer.y, layer.context.memory, compute_type(layer.y.dtype)
    filters = min(max(1 << (layer.filters - 1).bit_length(), _FEWEST_FILTERS), _TILE_BYTES // real.itemsize)
    # A transposed convolution is one ordinary convolution for each phase: each place within a stride.
    spacing = [axis.stride if layer.transposed else 1 for axis in layer.work.window]
    phases, positions = math.prod(spacing), list(map(ceil_div, y.shape[2:], spacing))
    # Padding is read from the start of a plane and then dropped, so an empty plane must have no terms.
    depth = layer.depth * minimum(product(layer.x.shape[2:]), 1)
    sizes = {**layer.sizes, **layer.steps, "groups": groups, "J": depth, "F": layer.filters}
    label = "conv_transpose" if layer.transposed else "conv"

    # Two blocks on a multiprocessor hide each other's loads, but leave a thread only 128 registers.
    loads = sum(operand is not None for term in layer.prologue.terms for operand in term.operands)
    lean = real.itemsize == 4 and layer.index_type == "int" and len(spacing) <= 2 and loads <= _LEAN_LOADS
    blocks = 2 if lean and not layer.transposed else 1

    def tiles(pixels: int) -> Size:
        return ceil_div(product((y.shape[0], *positions)), pixels) * groups * ceil_div(layer.filters, filters)

    def launch(kernel: KernelBuilder, name: str, pixels: int, parts: Size, **text: Any) -> Launch:
        grid = (tiles(pixels), parts, phases)[: 3 if layer.transposed else 1 if parts == 1 else 2]
        text.update(filters=filters, pixels=pixels, blocks=blocks)
        return layer.launch(kernel, "conv.cu", f"{label}_{name}", grid, THREADS, sizes, **text)

    kernel, text = layer.reader()
    only = launch(kernel, "tiles", _PIXELS, 1, split=False, **text, **layer.writer(kernel))
    why = f"an implicit GEMM, in tiles of {filters} filters x {_PIXELS} pixels"
    whole = Strategy("tiles", why, (*layer.prepare, only))
    most_parts = min(layer.depth * layer.taps // phases // _PART_TERMS, _MAX_PARTS)
    if most_parts < 2:
        return (whole,)

    # Two blocks for each multiprocessor. Rounding up makes it under four, which bounds the partial sums.
    parts = minimum(ceil_div(SMS * 2, tiles(_SPLIT_PIXELS) * phases), most_parts)
    partial = Tensor((SMS * 4 * _SPLIT_PIXELS * (_TILE_BYTES // real.itemsize),), real)
    memory.assign_roles([partial], ["partial_sums"])
    kernel, text = layer.reader()
    kernel.pointer(memory[partial], "partial", written=True)
    first = launch(kernel, "split", _SPLIT_PIXELS, parts, split=True, epilogue="", **text)
    kernel = KernelBuilder(layer.context, y.dtype)
    kernel.pointer(memory[partial], "partial")
    shape = {"parts": parts, "N": y.shape[0], "M": y.shape[1], "plane": product(y.shape[2:])}
    grid = (ceil_div(y.size, THREADS),)
    second = layer.launch(
        kernel, "conv_finish.cu", "conv_finish", grid, THREADS, shape, **layer.writer(kernel)
    )
    why = "an implicit GEMM with too few tiles to fill the GPU, so several blocks share each sum"
    few = all_of(tiles(_PIXELS) * phases < SMS)
    return Strategy("split", why, (*layer.prepare, first, second), possible=few), whole


def _strips(layer: _Layer) -> Strategy:
    work, (batch, channels, rows, *others) = layer.work, layer.y.shape
    short = work.window[0].taps <= _STRIP_TAPS and not layer.transposed
    # Along the last axis, a strip would keep neighbouring threads from reading neighbouring values.
    strip = _STRIP if short and others and rows != 1 else 1
    sizes, steps = layer.sizes, layer.steps
    if isinstance(work, Pool):
        kind = "max_pool" if work.largest else "average_pool"
        if not work.largest and work.counts_padding:
            sizes |= layer.per_axis({"end_pad_$": [axis.after for axis in work.window]})
    else:
        kind, steps["F"] = "depthwise", layer.filters
    kernel, text = layer.reader()
    plane = product(layer.x.shape[2:])
    text.update(
        layer.writer(kernel), kind=kind, steps=steps, strip=strip, taps=layer.taps, short=short,
        counts_padding=isinstance(work, Pool) and work.counts_padding,
        may_be_empty=not isinstance(plane, int) or plane == 0,
    )  # fmt: skip
    grid = (ceil_div(product((batch, channels, ceil_div(rows, strip), *others)), _STRIP_THREADS),)
    launch = layer.launch(
        kernel, "strips.cu", kind + "_transpose" * layer.transposed, grid, _STRIP_THREADS, sizes, **text
    )
    share = f"strip of {strip} results" if strip > 1 else "result"
    return Strategy(
        "strips", f"each channel is on its own, so a thread takes one {share}", (*layer.prepare, launch)
    )
