"""The statements that take a value `v` through a group's fused stages.

Every kernel sees its result as rows and columns. On CUDA `v` is the value at (row, column); on the
CPU it is a vector of `count` values from there on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bnlab.codegen.expr import Size, ceil_div
from bnlab.codegen.lowering.fusion import Group, Stage
from bnlab.codegen.lowering.kernel import COLUMN, ROW, THREADS, Context, KernelBuilder, offset, runs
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
    """v = formula(operands), where an operand of None is v itself."""

    comment: str
    formula: str
    operands: tuple[Operand | None, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, work: Map, slot: int | None = None) -> "Term":
        operands = tuple(None if i == slot else operand for i, operand in enumerate(work.operands))
        names = tuple("x" if slot is None and i == 0 else role for i, role in enumerate(roles_of(work)))
        return cls(work.node.op_type, work.formula, operands, names)


@dataclass(frozen=True)
class Epilogue:
    """`prepare` must be launched before any kernel that holds the terms."""

    terms: list[Term] = field(default_factory=list)
    prepare: list[Launch] = field(default_factory=list)


def epilogue_of(group: Group, context: Context) -> Epilogue:
    result = Epilogue()
    for before, stage in zip([None, *group.stages], group.stages, strict=False):
        work = stage.work
        if isinstance(work, Map):
            result.terms.append(Term.of(work, stage.slot))
            continue
        shape, comment = work.out.shape, "BatchNormalization"
        strides = dense_strides([size if axis == 1 else 1 for axis, size in enumerate(shape)])
        parameters = [operand.tensor.value for operand in work.operands[1:]]
        values = [np.asarray(value, np.float64) for value in parameters if value is not None]
        if len(values) == len(parameters):
            if (bias := _bias_of(before, strides)) is not None:
                result.terms.pop()
                values[2] = values[2] - bias
                comment += ", with the layer's bias taken into the mean"
            line = [known(part) for part in _line(values, work.eps, compute_type(work.out.dtype))]
            context.memory.assign_roles(line, _LINE)
        else:
            line = [Tensor((shape[1],), compute_type(work.out.dtype)) for _ in _LINE]
            context.memory.assign_roles(line, _LINE)
            result.prepare.append(_line_launch(work, line, context))
        operands = None, *(Operand(part, strides) for part in line)
        value = "{0} * {4}" if len(line) == len(_LINE) else "{0}"
        formula = "normalise(" + value + ", Line<V>{{{1}, {2}, {3}}})"
        result.terms.append(Term(comment, formula, operands, ("", *_LINE[: len(line)])))
    return result


def title_of(terms: Sequence[Term]) -> str:
    return " + ".join(term.comment.split(",")[0] for term in terms)


def _bias_of(stage: Stage | None, strides: Shape) -> np.ndarray | None:
    """The constant that `stage` adds to each channel, if that is all it does."""
    if not (stage and isinstance(stage.work, Map) and stage.work.formula == "{0} + {1}"):
        return None
    bias = stage.work.operands[1 - stage.slot]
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
    kernel, channels = KernelBuilder(context, work.out.dtype), work.out.shape[1]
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
    """

    kernel: KernelBuilder
    shape: Shape
    split: int
    pack: int = 1
    loads: list[str] = field(default_factory=list)

    def statements(self, terms: Sequence[Term]) -> list[str]:
        lines = []
        for term in terms:
            pairs = zip(term.operands, term.names, strict=True)
            values = ["v" if operand is None else self._read(operand, name) for operand, name in pairs]
            lines += [f"// {term.comment}", f"v = {term.formula.format(*values)};"]
        return lines

    def column_stride(self, operand: Operand) -> Size:
        along = runs(self.shape[self.split :], operand.strides[self.split :])
        return along[0][1] if along else 0

    def _read(self, operand: Operand, name: str) -> str:
        kernel, buffer = self.kernel, self.kernel.context.memory[operand.tensor]
        name, stride = kernel.pointer(buffer, name), self.column_stride(operand)
        start = offset(ROW, self.shape[: self.split], operand.strides[: self.split]) + COLUMN * stride
        at = kernel.size(start)
        address = name if start == 0 else f"{name} + {at}"
        if kernel.context.target == "cpp":
            if (
                stride == 1
                and buffer.role == "constant"
                and compute_type(buffer.dtype) == compute_type(kernel.dtype)
            ):
                return f"load({address})"  # constants are padded
            return f"fetch<V>({address}, {kernel.size(stride)}, count)"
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
