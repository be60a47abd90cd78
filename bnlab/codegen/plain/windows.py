"""The plain kernels of convolution and pooling."""

from collections.abc import Iterator
from dataclasses import dataclass

from bnlab.codegen.expr import Size
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import Context
from bnlab.codegen.operators.work import Convolve, Locate, Pool, Slide
from bnlab.codegen.plain.axes import Axis, loops, tensor_axes
from bnlab.codegen.plain.formulas import Formulas
from bnlab.codegen.plain.kernels import launches
from bnlab.codegen.plain.writer import launch
from bnlab.codegen.program import Launch


@dataclass(frozen=True)
class _Spatial:
    """The spatial axes of x, of the window and of y, and the parameters that relate them."""

    x: list[Axis]
    taps: list[Axis]
    y: list[Axis]
    numbers: dict[str, Size]

    @classmethod
    def of(cls, work: Slide | Locate) -> "_Spatial":
        x = tensor_axes(work.operands[0].tensor.shape)[2:]
        taps = [Axis(f"k{axis.index}", along.taps) for axis, along in zip(x, work.window, strict=True)]
        y = [Axis(f"o{axis.index}", size) for axis, size in zip(x, work.out.shape[2:], strict=True)]
        fields = {"stride": "stride", "dilation": "dilation", "pad": "before", "end_pad": "after"}
        numbers = {
            f"{name}_{axis.index}": getattr(along, field)
            for name, field in fields.items()
            for axis, along in zip(x, work.window, strict=True)
        }
        return cls(x, taps, y, numbers)

    def over_window(self, opening: str, *lines: str) -> str:
        """C for `lines` in a loop along each axis. Each starts with `opening`, where # is h and ## is H."""
        for axis, taps in reversed(list(zip(self.x, self.taps, strict=True))):
            start = opening.replace("##", axis.limit).replace("#", axis.index)
            lines = (loops([taps], start, *lines),)
        return lines[0]


@launches.register
def _convolve(work: Convolve, group: Group, context: Context) -> Iterator[Launch]:
    (x, weight), spatial = (operand.tensor for operand in work.operands), _Spatial.of(work)
    n, c, m = Axis("n", x.shape[0]), Axis("c", x.shape[1]), Axis("m", work.out.shape[1])
    each = [n, m, *spatial.y]
    formulas = Formulas(group, each, start="sum")
    label = "conv_transpose" if work.transposed else "conv"
    # Within a group, `j` counts the channels of x and `f` the filters.
    j, f = Axis("j", x.shape[1] // work.groups), Axis("f", m.size // work.groups)
    yield launch(
        context, "conv", each, {"x": x, "weight": weight, **formulas.reads}, {"y": group.out},
        spatial.numbers, axes=[n, c, *spatial.x, *each, j, f, *spatial.taps], label=label,
        x=[n, c, *spatial.x], y=each, spatial=spatial, lines=formulas.lines,
        transposed=work.transposed, weight=[*((c, f) if work.transposed else (m, j)), *spatial.taps],
    )  # fmt: skip


@launches.register
def _pool(work: Pool | Locate, group: Group, context: Context) -> Iterator[Launch]:
    x, spatial = work.operands[0].tensor, _Spatial.of(work)
    planes = tensor_axes(x.shape)[:2]
    if isinstance(work, Locate):
        template = label = "max_indices"
    else:
        template, label = "pool", "max_pool" if work.largest else "average_pool"
    yield launch(
        context, template, [*planes, *spatial.y], {"x": x}, {"y": work.out}, spatial.numbers,
        axes=[*planes, *spatial.x, *spatial.y, *spatial.taps],
        label=label,
        x=[*planes, *spatial.x], y=[*planes, *spatial.y], spatial=spatial, work=work,
    )  # fmt: skip
