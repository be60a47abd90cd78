"""The statements that take a value `v` through a group's fused stages.

Every kernel sees its result as rows and columns. On CUDA `v` is the value at (row, column); on the
CPU it is a vector of `count` values from there on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from bnlab.codegen.expr import Size, ceil_div
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import BATCH, COLUMN, ROW, THREADS, Context, KernelBuilder, offset, runs
from bnlab.codegen.lowering.memory import roles_of
from bnlab.codegen.operators.dims import Shape, dense_strides
from bnlab.codegen.operators.work import Map, Normalize, Operand, Tensor, known
from bnlab.codegen.program import Launch
from bnlab.dtypes import DType, compute_type

_LINE = ("mean", "slope", "offset", "unit")
# By the bytes of the working type: the powers of two that bring a line back into its range. A mean under the
# first can't make v - mean overflow.
_UNITS = {4: (2.0**100, 2.0**-126), 8: (2.0**900, 2.0**-900)}


@dataclass(frozen=True)
class Term:
    """v = formula(operands), where an operand of None is v itself. `keeps` names a copy of v as it was."""

    comment: str
    formula: str
    operands: tuple[Operand | None, ...]
    names: tuple[str, ...]
    keeps: str | None = None


@dataclass(frozen=True)
class Epilogue:
    """`prepare` must be launched before any kernel that holds the terms."""

    terms: list[Term] = field(default_factory=list)
    prepare: list[Launch] = field(default_factory=list)


def epilogue_of(group: Group, context: Context) -> Epilogue:
    """The group's stages. If its head is elementwise too, that comes first, and loads v."""
    result, kept = Epilogue(), group.kept
    work = [group.head, *(stage.work for stage in group.stages)]
    for before, item in zip([None, *work], work, strict=False):
        if not isinstance(item, Map | Normalize):
            continue
        v = before and before.out
        operands = [None if each.tensor is v or each.tensor in kept else each for each in item.operands]
        names = ["x" if i == 0 and not before else role for i, role in enumerate(roles_of(item))]
        if isinstance(item, Map):
            formula = item.formula
            for i, each in enumerate(item.operands):
                formula = formula.replace(f"{{{i}}}", kept.get(each.tensor, f"{{{i}}}"))
            term = Term(item.node.op_type, formula, tuple(operands), tuple(names))
        else:
            term = _normalisation(item, operands[0], result, context, may_take_bias=v not in kept)
        result.terms.append(replace(term, keeps=kept.get(v) if v else None))
    return result


def _normalisation(
    work: Normalize, x: Operand | None, earlier: Epilogue, context: Context, may_take_bias: bool
) -> Term:
    shape, comment = work.out.shape, "BatchNormalization"
    strides = dense_strides([size if axis == work.axis else 1 for axis, size in enumerate(shape)])
    parameters = [operand.tensor.value for operand in work.operands[1:]]
    values = [np.asarray(value, np.float64) for value in parameters if value is not None]
    if len(values) == len(parameters):
        if may_take_bias and earlier.terms and (bias := _bias_of(earlier.terms[-1], strides)) is not None:
            earlier.terms.pop()
            values[2] = values[2] - bias
            comment += ", with the layer's bias taken into the mean"
        line = [known(part) for part in _line(values, work.eps, compute_type(work.out.dtype))]
        context.memory.assign_roles(line, _LINE)
    else:
        line = [Tensor((shape[work.axis],), compute_type(work.out.dtype)) for _ in _LINE]
        context.memory.assign_roles(line, _LINE)
        earlier.prepare.append(_line_launch(work, line, context))
    operands = x, *(Operand(part, strides) for part in line)
    value = "{0} * {4}" if len(line) == len(_LINE) else "{0}"
    formula = "normalise(" + value + ", Line<V>{{{1}, {2}, {3}}})"
    return Term(comment, formula, operands, ("x", *_LINE[: len(line)]))


def title_of(terms: Sequence[Term]) -> str:
    return " + ".join(term.comment.split(",")[0] for term in terms)


def _bias_of(term: Term, strides: Shape) -> np.ndarray | None:
    """The constant that `term` adds to each channel, if that is all it does."""
    if term.formula != "{0} + {1}" or term.keeps or not (bias := term.operands[0] or term.operands[1]):
        return None
    if bias.tensor.value is None or bias.strides != strides:
        return None
    return np.asarray(bias.tensor.value, np.float64).reshape(-1)


def _line(parameters: Sequence[np.ndarray], eps: float, real: DType) -> list[np.ndarray]:
    """What model/line.j2 computes, worked out ahead. The unit is left out if it is 1 throughout."""
    scale, bias, mean, var = parameters
    limits, (up, down) = np.finfo(real), _UNITS[real.itemsize]
    with np.errstate(all="ignore"):
        std = np.sqrt(var + eps)
        size = abs(scale / std)
        shrinks = (scale != 0) & (size < limits.smallest_normal) | (size < 1) & (abs(mean) > up)
        unit = np.select([size > limits.max, shrinks], [up, down], 1.0)
        mean, slope = mean * unit, scale / (std * unit)
        error = mean - mean.astype(real)
        line = [mean, slope, np.where(abs(error) > 0, bias - error * slope, bias)]
        return [part.astype(real) for part in line + [unit] * bool((unit != 1).any())]


def _line_launch(work: Normalize, line: Sequence[Tensor], context: Context) -> Launch:
    kernel, channels = KernelBuilder(context, work.out.dtype), work.out.shape[work.axis]
    for name, operand in zip(("scale", "bias", "mean", "var"), work.operands[1:], strict=True):
        kernel.pointer(context.memory[operand.tensor], name)
    for name, part in zip(_LINE, line, strict=True):
        kernel.pointer(context.memory[part], f"line_{name}", written=True)
    grid = ceil_div(channels, THREADS) if context.target == "cuda" else 1
    text = {"count": kernel.size(channels), "eps": work.eps, "units": _UNITS[line[0].dtype.itemsize]}
    return kernel.launch("line.j2", "bn_line", grid, THREADS, ["formulas.h"], **text)


@dataclass
class EpilogueWriter:
    """Prints terms for a kernel whose columns are the axes of `shape` from `split` on.

    With `pack`, a CUDA thread has that many neighbouring values: `loads` fetch them, and `lane` picks one.
    On the CPU, `loads` may be added to prefetch the next two vectors of each whole tensor.
    The first `batch_axes` are indexed by `batch`, not by `row`. With `any_size`, sizes become arguments.
    """

    kernel: KernelBuilder
    shape: Shape
    split: int
    pack: int = 1
    loads: list[str] = field(default_factory=list)
    batch_axes: int = 0
    any_size: bool = False
    gathers: bool = False  # set once an operand's columns lie apart

    def statements(self, terms: Sequence[Term]) -> list[str]:
        lines = []
        for term in terms:
            pairs = zip(term.operands, term.names, strict=True)
            values = ["v" if operand is None else self._read(operand, name) for operand, name in pairs]
            lines += [f"const V {term.keeps} = v;"] if term.keeps else []
            lines += [f"// {term.comment}", f"v = {term.formula.format(*values)};"]
        return lines

    def column_stride(self, operand: Operand) -> Size:
        along = runs(self.shape[self.split :], operand.strides[self.split :])
        return along[0][1] if along else 0

    def _read(self, operand: Operand, name: str) -> str:
        kernel, buffer = self.kernel, self.kernel.context.memory[operand.tensor]
        name, stride = kernel.pointer(buffer, name), self.column_stride(operand)
        cuts = zip((BATCH, ROW, COLUMN), pairwise((0, self.batch_axes, self.split, None)), strict=True)
        start = sum(offset(index, self.shape[a:b], operand.strides[a:b]) for index, (a, b) in cuts)
        at = kernel.size(start, lifted=f"{name}_step" if self.any_size else None)
        address = name if start == 0 else f"{name} + {at}"
        if kernel.context.target == "cpp":
            if (
                stride == 1
                and buffer.role == "constant"
                and compute_type(buffer.dtype) == compute_type(kernel.dtype)
            ):
                return f"load({address})"  # constants are padded
            self.gathers |= stride not in (0, 1)
            if stride == 1 and operand.fills(self.shape):
                self.loads.append(f"__builtin_prefetch({address} + 2 * LANES<V>, 0, 2);")
            step = kernel.size(stride, lifted=f"{name}_step" if self.any_size else None)
            return f"fetch<V>({address}, {step}, count)"
        if self.pack > 1 and stride == 1:
            self.loads.append(f"const auto {name}_pack = load_pack<{self.pack}>({address});")
            value = f"{name}_pack.at[lane]"
        elif self.pack > 1 and stride != 0:
            value = f"{name}[{at} + lane * {kernel.size(stride, operand=True)}]"
        else:
            value = f"{name}[{at}]"
        return value if buffer.dtype == compute_type(kernel.dtype) else f"Real(widen({value}))"


def headers_for(context: Context) -> list[str]:
    return ["formulas.h"] if context.target == "cuda" else ["vector.h", "formulas.h", "model/fetch.h"]
