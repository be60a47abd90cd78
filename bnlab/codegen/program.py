"""What code generation hands to a runtime: kernels, buffers and launches, as plain data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, cast

import numpy as np

from bnlab.codegen.arena import Life, place
from bnlab.codegen.expr import (
    Expr,
    Printer,
    Size,
    all_of,
    any_of,
    conditions_of,
    equal,
    evaluate,
    round_up,
    select,
    symbol,
)
from bnlab.dtypes import DType
from bnlab.errors import InputError

Target = Literal["cuda", "cpp"]

# Facts about the device, which the runtime or the standalone code fills in.
SMS = symbol("sms")  # cuda: multiprocessors
SHARED_BYTES = symbol("shared_bytes")  # cuda: the most shared memory that a block can ask for
ALIGNED = symbol("aligned")  # cuda: 1 if every packed buffer starts on a 16-byte boundary
CACHE_BYTES = symbol("cache_bytes")  # both: the last-level cache
CPU_THREADS = symbol("threads")  # cpp: as of each call, so it may set a grid but never a guard

SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Buffer:
    """Dense memory. `name` is a C identifier of bnlab's own making, never a user's text.

    An "updated" buffer is an input that kernels also write to.
    """

    name: str
    dtype: DType
    size: Size
    role: Literal["input", "updated", "output", "constant", "scratch"]
    data: np.ndarray | None = field(default=None, repr=False)
    packed: bool = True  # False if kernels only take single values from it, so ALIGNED can ignore it
    shape: tuple[Size, ...] | None = None  # of a model's input or output


@dataclass(frozen=True)
class Real:
    """A double that arrives at run time, such as eps."""

    name: str


# A kernel gets a Buffer as a pointer, a Size as long long, and a float or a Real as double.
Argument = Buffer | Size | float | Real


@dataclass(frozen=True)
class Function:
    """One kernel's text, with the header templates that it needs.

    For "cuda" it is `extern "C" __global__ void name(...)`. For "cpp" it is
    `static void name(..., long long task, long long tasks)`, and threads share the tasks.
    `body` is a function template that it calls, which kernels that differ only in a constant have in common.
    """

    name: str
    text: str = field(repr=False)
    headers: tuple[str, ...] = ()
    includes: tuple[str, ...] = ()  # of the standard library
    body: Function | None = None
    parameters: tuple[str, ...] = ()  # their names


def unique_names(functions: Iterable[Function]) -> dict[Function, str]:
    """Each distinct function with its name, which is numbered if an earlier one has it."""
    names = Printer()
    return {function: names.unique(function.name) for function in dict.fromkeys(functions)}


@dataclass(frozen=True)
class Launch:
    """A launch with an empty grid is skipped. For "cpp", the grid is (tasks,), or () for a plain call.

    A CUDA kernel that `overlaps` may start before the previous one ends, and waits for it itself.
    """

    function: Function
    args: tuple[Argument, ...]
    grid: tuple[Size, ...]
    block: tuple[Size, ...] = (1,)
    shared: Size = 0
    overlaps: bool = False


@dataclass(frozen=True)
class MatrixProduct:
    """out (m, n) = a (m, k) @ b (k, n), by NumPy's BLAS or CuPy's cuBLAS. A flag means stored transposed."""

    a: Buffer
    b: Buffer
    out: Buffer
    m: Size
    k: Size
    n: Size
    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def args(self) -> tuple[Buffer, ...]:
        return self.a, self.b, self.out


@dataclass(frozen=True)
class Strategy:
    """One way to do a step: right wherever it is `possible`, and picked where it is also `preferred`."""

    name: str
    why: str
    launches: tuple[Launch | MatrixProduct, ...]
    possible: Size = 1
    preferred: Size = 1

    @property
    def guard(self) -> Size:
        return all_of(self.possible, self.preferred)


@dataclass(frozen=True)
class Step:
    """The first strategy that is possible and preferred runs; the last is the fallback.

    `title` and `formula` go into comments, so they hold bnlab's words only. `nodes` holds the user's names.
    """

    title: str
    strategies: tuple[Strategy, ...]
    nodes: tuple[str, ...] = ()
    formula: tuple[str, ...] = ()

    def reachable(self) -> Iterator[tuple[Size, Strategy]]:
        """Each strategy that can still be picked, with its guard. The last guard is 1."""
        earlier: list[frozenset[Size]] = []
        for strategy in self.strategies[:-1]:
            guard = strategy.guard
            conditions = conditions_of(guard)
            # An earlier strategy that asks for no more than this one always wins.
            if guard != 0 and not any(each <= conditions for each in earlier):
                earlier.append(conditions)
                yield guard, strategy
            if guard == 1:
                return
        yield 1, self.strategies[-1]

    def choose(self, symbols: Mapping[str, int], forced: str | None = None) -> Strategy:
        """`forced` names a strategy to use instead of the preferred one."""
        if forced is None:
            return next(strategy for guard, strategy in self.reachable() if evaluate(guard, symbols))
        possible = [s for s in self.strategies if evaluate(s.possible, symbols)]
        for strategy in possible:
            if strategy.name == forced:
                return strategy
        names = ", ".join(dict.fromkeys(repr(s.name) for s in possible))
        raise InputError(f"Strategy {forced!r} can't run {self.title} on this input. Use one of: {names}.")


@dataclass(frozen=True, eq=False)
class Program:
    """A caller passes `inputs`, `outputs`, `sizes` and `reals`; the runtime owns the other buffers."""

    target: Target
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    sizes: tuple[Expr, ...] = ()
    reals: tuple[Real, ...] = ()

    def launches(self) -> Iterator[Launch | MatrixProduct]:
        """Every launch that some input can reach."""
        for step in self.steps:
            for _, strategy in step.reachable():
                yield from strategy.launches

    def _buffers(self, role: str) -> tuple[Buffer, ...]:
        used = (a for launch in self.launches() for a in launch.args if isinstance(a, Buffer))
        return tuple(dict.fromkeys(buffer for buffer in used if buffer.role == role))

    @cached_property
    def constants(self) -> tuple[Buffer, ...]:
        return self._buffers("constant")

    @cached_property
    def functions(self) -> dict[Function, str]:
        """Each distinct kernel, with a name that is unique in this program."""
        return unique_names(launch.function for launch in self.launches() if isinstance(launch, Launch))

    @cached_property
    def scratch(self) -> tuple[dict[Buffer, Size], Size]:
        """The byte offset of each scratch buffer in one arena, and the arena's size.

        A buffer takes room from its first step to its last, and none if no strategy that uses it is picked.
        """
        needed: dict[Buffer, list[Size]] = {buffer: [] for buffer in self._buffers("scratch")}
        steps: dict[Buffer, list[int]] = {buffer: [] for buffer in needed}
        for number, step in enumerate(self.steps):
            unclaimed: Size = 1
            for guard, strategy in step.reachable():
                picked = all_of(unclaimed, guard)
                unclaimed = all_of(unclaimed, equal(guard, 0))
                for buffer in {a for launch in strategy.launches for a in launch.args if a in needed}:
                    needed[cast(Buffer, buffer)].append(picked)
                    steps[cast(Buffer, buffer)].append(number)
        lives = {}
        for buffer, picks in needed.items():
            size = select(any_of(*picks), round_up(buffer.size * buffer.dtype.itemsize, SCRATCH_ALIGNMENT), 0)
            lives[buffer] = Life(buffer.name, size, steps[buffer][0], steps[buffer][-1])
        return place(lives)

    def decided(self, symbols: Mapping[str, int], forced: str | None = None) -> Program:
        """This program with one strategy a step: those that run for these sizes and facts."""
        chosen = [step.choose(symbols, forced) for step in self.steps]
        key = tuple(map(id, chosen))
        if key not in self._decisions:
            steps = (replace(step, strategies=(one,)) for step, one in zip(self.steps, chosen, strict=True))
            self._decisions[key] = replace(self, steps=tuple(steps))
        return self._decisions[key]

    @cached_property
    def _decisions(self) -> dict[tuple[int, ...], Program]:
        # The same choice gives the same object, by which a runtime finds its compiled code.
        return {}
