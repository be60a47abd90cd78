"""A CUDA program's launch list for one set of sizes. The GPU and the emulator run the same one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bnlab.codegen.expr import Expr, Size, evaluate
from bnlab.codegen.program import Buffer, Launch, MatrixProduct, Program, Real

Value = Buffer | Real | int | float


@dataclass(frozen=True)
class Resolved:
    """A kernel launch; or, if `name` is None, a matrix product whose args are those of `multiply`."""

    name: str | None
    args: tuple[Value, ...]
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    shared: int = 0
    overlaps: bool = False


class LaunchList:
    def __init__(self, program: Program, symbols: Mapping[str, int], strategy: str | None) -> None:
        self.program = program = program.decided(symbols, strategy)
        known: dict[Expr, int] = {}
        self.value: Callable[[Size], int] = lambda size: evaluate(size, symbols, known)
        offsets, size = program.scratch
        self.offsets = {buffer: self.value(offset) for buffer, offset in offsets.items()}
        self.scratch_bytes = self.value(size)
        self.launches: list[Resolved] = []
        launched = False
        for each in program.launches():
            if isinstance(each, MatrixProduct):
                sizes = map(self.value, (each.m, each.k, each.n, each.transpose_a, each.transpose_b))
                self.launches.append(Resolved(None, (*each.args, *sizes)))
            elif all(grid := tuple(map(self.value, each.grid))):
                args = tuple(self.value(a) if isinstance(a, int | Expr) else a for a in each.args)
                name, block = program.functions[each.function], tuple(map(self.value, each.block))
                # It reads its inputs before it waits, so it may overlap only our previous launch.
                # That is of its own step, so the arena has not handed its scratch to this one.
                overlaps = each.overlaps and launched
                self.launches.append(Resolved(name, args, grid, block, self.value(each.shared), overlaps))
            launched = isinstance(each, Launch) and all(grid)


def by_alignment(
    program: Program, bind: Callable[[int], Callable[..., None]], address: Callable[..., int] | None = None
) -> Callable[..., None]:
    """Runs `bind(1)` when every packed buffer starts on a 16-byte boundary, and `bind(0)` otherwise."""
    packed = [i for i, buffer in enumerate(program.inputs + program.outputs) if buffer.packed]
    runs = {1: bind(1)}

    def run(*args: object) -> None:
        bits = 0
        for i in packed:
            bits |= address(args[i]) if address else args[i]  # type: ignore[operator]
        aligned = not bits & 15
        if aligned not in runs:
            runs[aligned] = bind(0)
        runs[aligned](*args)

    return run
