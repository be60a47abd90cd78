"""A Program's guards and launches as pieces of C, for the templates of host code."""

from dataclasses import dataclass, replace
from itertools import zip_longest

from bnlab.codegen.expr import Printer
from bnlab.codegen.program import Argument, Buffer, Launch, MatrixProduct, Program, Real, Step


@dataclass(frozen=True)
class HostCall:
    """`name` is None for a matrix product."""

    name: str | None
    args: list[str]
    grid: tuple[str, ...] = ()
    block: tuple[str, ...] = ()
    shared: str = "0"


@dataclass(frozen=True)
class Branch:
    """`opening` is `if (guard) {`, `} else if (guard) {`, `} else {` or, for a lone strategy, `{`."""

    opening: str
    name: str
    why: str
    calls: list[HostCall]


@dataclass(frozen=True)
class HostStep:
    title: str
    declarations: list[str]
    branches: list[Branch]


class Host:
    """Print `scratch_declarations` first, then each step's declarations and branches, in one scope."""

    def __init__(self, program: Program) -> None:
        self._names = program.functions
        self._print = Printer()
        offsets, size = program.scratch
        # Steps name their own scratch buffers, so the same name can come up twice.
        self._renamed = {buffer: replace(buffer, name=self._print.unique(buffer.name)) for buffer in offsets}
        self.scratch = [(self._renamed[buffer], self._print(offset)) for buffer, offset in offsets.items()]
        self.scratch_bytes = self._print(size)
        self.scratch_declarations = list(self._print.declarations())
        self.steps = [self._step(step) for step in program.steps]

    def _step(self, step: Step) -> HostStep:
        branches: list[Branch] = []
        for guard, strategy in step.reachable():
            opening = ("} else " if branches else "") + (
                "{" if guard == 1 else f"if ({self._print(guard)}) {{"
            )
            branches.append(
                Branch(opening, strategy.name, strategy.why, [self._call(each) for each in strategy.launches])
            )
        return HostStep(step.title, list(self._print.declarations()), branches)

    def _call(self, launch: Launch | MatrixProduct) -> HostCall:
        if isinstance(launch, MatrixProduct):
            sizes = launch.m, launch.k, launch.n, launch.transpose_a, launch.transpose_b
            return HostCall(
                None, [self._argument(a) for a in (launch.out.dtype.itemsize, *launch.args, *sizes)]
            )
        # A bare number says which parameter it is.
        args = [
            f"/*{name}=*/" * (name is not None and isinstance(a, int | float)) + self._argument(a)
            for a, name in zip_longest(launch.args, launch.function.parameters[: len(launch.args)])
        ]
        return HostCall(
            self._names[launch.function],
            args,
            tuple(map(self._print, launch.grid)),
            tuple(map(self._print, launch.block)),
            self._print(launch.shared),
        )

    def _argument(self, argument: Argument) -> str:
        if isinstance(argument, Buffer):
            return self._renamed.get(argument, argument).name
        if isinstance(argument, Real):
            return argument.name
        return c_double(argument) if isinstance(argument, float) else self._print(argument)


def c_double(value: float) -> str:
    """A double literal that reads back to the same bits, without any header."""
    text = repr(float(value))
    return {"inf": "(1e308 * 10)", "-inf": "(-1e308 * 10)", "nan": "(1e308 * 10 * 0)"}.get(text, text)
