"""The emulator back end: the CUDA text and launch list, run on the CPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bnlab.codegen import render
from bnlab.codegen.program import Buffer, Program, Real, Target
from bnlab.runtime import cxx, emulator
from bnlab.runtime.arrays.libraries import Dims, Kind, NumPy
from bnlab.runtime.blas import multiply
from bnlab.runtime.interface import Bound
from bnlab.runtime.launches import LaunchList, by_alignment

# The emulated device is sized like a T4, with the shared memory that every GPU grants unasked.
FACTS = {"sms": 40, "shared_bytes": 48 << 10, "cache_bytes": 4 << 20, "aligned": 1}

_sources: WeakKeyDictionary[Program, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class Emulated:
    """`load` turns CUDA text into a module; the emulator's CheckedModule can stand in."""

    load: Callable[[str], Any] = emulator.load
    name: str = "emulator"
    target: Target = "cuda"

    def workplace(self, kind: Kind) -> Kind:
        return NumPy()

    def facts(self, kind: Kind) -> dict[str, int]:
        return FACTS

    def pointer(self, kind: Kind, order: Dims) -> Callable[[Any], Any]:
        return lambda array: np.require(array.transpose(order).reshape(-1), requirements="A")

    def bind(self, program: Program, symbols: Mapping[str, int], kind: Kind, strategy: str | None) -> Bound:
        def bind(aligned: int) -> Callable[..., None]:
            return self._runner(LaunchList(program, {**symbols, "aligned": aligned}, strategy))

        return Bound(program.decided(symbols, strategy), by_alignment(program, bind, kind.address))

    def _runner(self, plan: LaunchList) -> Callable[..., None]:
        program = plan.program
        if program not in _sources:
            _sources[program] = render.source(program)
        module = self.load(_sources[program]) if program.functions else None
        constants = {
            buffer: np.array(buffer.data, buffer.dtype, order="C").ravel() for buffer in program.constants
        }

        def run(*args: Any) -> None:
            values: dict[Any, Any] = dict(
                zip(program.inputs + program.outputs + program.reals, args, strict=True)
            )
            # NaN, so that reading scratch memory before writing it shows.
            values |= {
                buffer: np.full(plan.value(buffer.size), np.nan, buffer.dtype) for buffer in plan.offsets
            }
            values |= constants
            for each in plan.launches:
                arguments: list[Any] = [values[a] if isinstance(a, Buffer | Real) else a for a in each.args]
                if module and each.name:
                    module.launch(each.name, each.grid, each.block, arguments, each.shared)
                else:
                    multiply(*arguments)

        return run


def backend() -> Emulated:
    cxx.compiler()
    return Emulated()
