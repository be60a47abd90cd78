"""What every kernel family shares: a parameter list, and offsets as C text."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bnlab.codegen import render
from bnlab.codegen.expr import Expr, Printer, Size, clamp, minimum, symbol
from bnlab.codegen.lowering.memory import Memory
from bnlab.codegen.operators.dims import product, symbols_in
from bnlab.codegen.program import Argument, Buffer, Launch, Target
from bnlab.dtypes import C_NAMES, FLOAT64, SHORT_NAMES, DType, compute_type

THREADS = 256
MAX_TASKS = 256
ROW, COLUMN, BATCH = symbol("row"), symbol("column"), symbol("batch")  # variables of the templates
_INDICES = ROW, COLUMN, BATCH


@dataclass(frozen=True)
class Context:
    target: Target
    memory: Memory
    library: bool


class KernelBuilder:
    """Collects a kernel's parameters as its text is put together. `dtype` is the type of its result."""

    def __init__(self, context: Context, dtype: DType) -> None:
        self.context, self.dtype = context, dtype
        self._pointers: dict[str, tuple[str, Buffer]] = {}
        self._sizes: dict[str, Size] = {}

    def pointer(self, buffer: Buffer, name: str, *, written: bool = False) -> str:
        """Add a parameter, and return its name, which is numbered if `name` is taken."""
        unique = _unused(name, self._pointers)
        kind = f"{'' if written else 'const '}{C_NAMES[buffer.dtype]}* __restrict__"
        self._pointers[unique] = f"{kind} {unique}", buffer
        return unique

    def argument(self, name: str, value: Size) -> str:
        """Pass a size as a parameter, so that layers that differ only in it share the kernel."""
        unique = _unused(name, self._sizes)
        self._sizes[unique] = value
        return unique

    def size(self, value: Size, *, operand: bool = False, lifted: str | None = None) -> str:
        """C for a size; bracketed if it is to be an `operand`. Its dynamic sizes become parameters.

        With `lifted`, so does every number in it, under that name.
        """
        if lifted:
            value = self._lift(value, lifted)
        else:
            self._sizes.update((s.name, s) for s in symbols_in([value]) if s not in _INDICES)
        return Printer()(value, 6 if operand else 0)

    def _lift(self, value: Size, name: str) -> Size:
        if isinstance(value, Expr) and any(s in _INDICES for s in symbols_in([value])):
            return replace(value, args=tuple(self._lift(part, name) for part in value.args))
        return value if value in (0, 1) else symbol(self.argument(name, value))

    def launch(
        self,
        template: str,
        label: str,
        grid: Size,
        threads: int = 1,
        headers: Sequence[str] = (),
        **context: Any,
    ) -> Launch:
        """The template sees `signature`, and the types T, Real and V."""
        name = f"{label}_{SHORT_NAMES[self.dtype]}"
        parameters = [text for text, _ in self._pointers.values()] + [f"long long {s}" for s in self._sizes]
        cuda = self.context.target == "cuda"
        real = compute_type(self.dtype)
        function = render.function(
            template if "/" in template else f"model/{template}",
            name,
            headers=headers,
            parameters=parameters if cuda else [*parameters, "long long task", "long long tasks"],
            cuda=cuda,
            threads=threads,
            T=C_NAMES[self.dtype],
            Real=C_NAMES[real],
            V="Real" if "vector.h" not in headers else "Doubles" if real == FLOAT64 else "Floats",
            **context,
        )
        arguments: tuple[Argument, ...] = (
            *(buffer for _, buffer in self._pointers.values()),
            *self._sizes.values(),
        )
        return Launch(function, arguments, (grid,), (threads if cuda else 1,))


def _unused(name: str, taken: Container[str]) -> str:
    unique, uses = name, 1
    while unique in taken:
        uses += 1
        unique = f"{name}{uses}"
    return unique


def tasks_for(pieces: Size, cost: Size, cost_per_task: int) -> Size:
    """How many CPU tasks share `pieces`, so that each is worth handing to a thread."""
    return minimum(pieces, clamp(cost // cost_per_task, 1, MAX_TASKS))


def runs(shape: Sequence[Size], strides: Sequence[Size]) -> list[tuple[Size, Size]]:
    """(size, stride) for each run of axes that one stride walks."""
    merged: list[tuple[Size, Size]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == product((size, stride)):
            size = product((merged.pop()[0], size))
        merged.append((size, stride))
    return merged


def offset(index: Expr, shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """Where the element number `index` of `shape` lies."""
    merged = runs(shape, strides)
    total: Size = 0
    for i, (size, stride) in enumerate(merged):
        position = index // product(later for later, _ in merged[i + 1 :])
        total += (position % size if i else position) * stride
    return total
