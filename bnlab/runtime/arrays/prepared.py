"""Joins users' arrays to a bound program: allocation, layout, and copies between devices.

Everything that follows from the arrays' shapes, strides and dtypes is decided once, in `prepare`.
What is left for each call is written out as straight-line Python, because small calls are all overhead.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from bnlab.codegen.program import Buffer, Program
from bnlab.errors import InputError
from bnlab.runtime.arrays import Description, as_array, convert, describe
from bnlab.runtime.arrays.call_cache import CallCache, bytecode
from bnlab.runtime.arrays.libraries import Dims, NumPy, Torch
from bnlab.runtime.interface import Backend


def prepare(
    program: Program,
    backend: Backend,
    inputs: Sequence[Any],
    shapes: Sequence[Dims],
    sizes: Mapping[str, int],
    *,
    strategy: str | None = None,
    poison: bool = False,
    order: Dims | None = None,
    in_place: bool = False,
) -> Any:
    """`call(*inputs, *reals, out=None)`, for any inputs like these.

    It returns the outputs, which have `shapes`, as arrays of the first input's kind: one array, or a
    tuple. `out` takes the first. `call.program` holds the strategies that were picked. An input that is
    None here is no part of the program, and `call` ignores it.

    Arrays of the same rank as `order` have their axes in that order in memory; the rest are row-major.
    `in_place` promises that the first output may be the same memory as any one input of its shape.
    `poison` fills the outputs with NaN first.
    """
    given = [describe(each) for each in inputs if each is not None]
    writer = _CallWriter(program, backend, given, shapes, order, in_place, poison)
    return writer.compile(sizes, strategy, [each is not None for each in inputs])


class _CallWriter:
    def __init__(
        self,
        program: Program,
        backend: Backend,
        inputs: list[Description],
        shapes: Sequence[Dims],
        order: Dims | None,
        in_place: bool,
        poison: bool,
    ) -> None:
        self.program, self.backend, self.inputs, self.shapes = (
            program,
            backend,
            inputs,
            list(map(tuple, shapes)),
        )
        self.order, self.in_place, self.poison = order, in_place, poison
        self.updated = [i for i, buffer in enumerate(program.inputs) if buffer.role == "updated"]
        self.caller_kind = inputs[0].kind if inputs else NumPy()
        self.kind = backend.workplace(self.caller_kind)
        self.staged = [i for i, each in enumerate(inputs) if not self._usable(each)]
        self.out_rules: CallCache[Callable[..., bool]] = CallCache()

    def _order(self, shape: Dims) -> Dims:
        return self.order if self.order and len(self.order) == len(shape) else tuple(range(len(shape)))

    def _usable(self, array: Description) -> bool:
        return array.kind == self.kind and not array.negated and array.is_dense(self._order(array.shape))

    def _allocator(self, buffer: Buffer, shape: Dims) -> Callable[[], Any]:
        return self.kind.allocator(shape, buffer.dtype, self._order(shape))

    def _stage(self, allocate: Callable[[], Any], array: Any, spare: Any = None) -> Any:
        """`array` dense, and on the back end's device. A copy goes into `spare`, if that is given."""
        array = convert(array, self.kind)
        if self._usable(describe(array)):
            return array
        target = allocate() if spare is None else spare
        self.kind.assign(target, array)
        return target

    def _put(self, target: Any, result: Any) -> Any:
        kind = describe(target).kind
        kind.assign(target, convert(result, kind))
        return target

    def _can_write(self, out: Any, *arrays: Any) -> bool:
        """Whether kernels can write straight to `out`. If not, the result is copied there."""
        if (rule := self.out_rules.find(None, (out,))) is None:
            rule = self._out_rule(out)
            self.out_rules.add(None, (out,), rule)
        _require_writable(out, "out")
        return rule(out, arrays)

    def _out_rule(self, out: Any) -> Callable[..., bool]:
        if as_array(out, "out") is not out:
            raise InputError(f"out must be a plain NumPy, PyTorch or CuPy array, not {type(out).__name__}.")
        have, shape, dtype = describe(out), self.shapes[0], self.program.outputs[0].dtype
        if (have.shape, have.dtype) != (shape, dtype):
            raise InputError(f"out is {have.dtype} {have.shape}, but the result is {dtype} {shape}.")
        if any(n > 1 and not step for n, step in zip(shape, have.strides, strict=True)) and 0 not in shape:
            raise InputError("out is a broadcast view, whose elements share memory: pass a real array.")
        if not self._usable(have):
            return lambda out, arrays: False
        size, address = have.extent[1], self.kind.address
        may_alias = self.in_place and not self.staged and not self.poison
        neighbours = [
            (i, each.kind.address, *each.extent, may_alias and (each.shape, each.dtype) == (shape, dtype))
            for i, each in enumerate(self.inputs)
            if each.kind.device == self.kind.device
        ]

        # Reading a NumPy array's address is slower than `may_share_memory`.
        all_numpy = all(isinstance(each.kind, NumPy) for each in self.inputs)

        def is_disjoint(out: Any, arrays: tuple[Any, ...]) -> bool:
            if all_numpy and not any(map(np.may_share_memory, repeat(out), arrays)):
                return True
            start = address(out)
            for i, address_of, low, high, same in neighbours:
                gap = start - address_of(arrays[i])
                if low - size < gap < high and not (same and gap == 0):
                    return False
            return True

        return is_disjoint

    def compile(self, sizes: Mapping[str, int], strategy: str | None, slots: Sequence[bool]) -> Any:
        program, kind = self.program, self.kind
        bound = self.backend.bind(program, {**sizes, **self.backend.facts(kind)}, kind, strategy)
        names: dict[str, Any] = {
            "run": bound.run,
            "fail": bound.fail,
            "nan": math.nan,
            "null_pointer": _null_pointer,
        }
        names.update(
            assign=kind.assign, written=kind.written, to_caller=partial(convert, kind=self.caller_kind)
        )
        names.update(can_write=self._can_write, put=self._put, writable=_require_writable)
        ins = [f"a{i}" for i in range(len(self.inputs))]
        outs = [f"o{i}" for i in range(len(self.shapes))]
        reals = [f"r{i}" for i in range(len(program.reals))]
        shapes = [each.shape for each in self.inputs] + self.shapes
        arguments = []
        for i, (name, buffer) in enumerate(zip(ins + outs, program.inputs + program.outputs, strict=True)):
            names[f"pointer_{name}"] = self.backend.pointer(kind, self._order(shapes[i]))
            names[f"new_{name}"] = self._allocator(buffer, shapes[i])
            names[f"stage_{name}"] = partial(self._stage, names[f"new_{name}"])
            null_check = " or null_pointer()" if isinstance(kind, Torch) and 0 not in shapes[i] else ""
            arguments.append(f"pointer_{name}({f's{i}' if i in self.staged else name}){null_check}")

        names["pack"], listed = bound.pack, ", ".join(arguments + reals)
        given = iter(ins)
        parameters = [next(given) if present else f"_{i}" for i, present in enumerate(slots)]
        lines = [
            f"def call({', '.join([*parameters, *reals, 'out=None'])}):",
            *self._before(ins, outs),
            f"if status := run({f'pack({listed})' if bound.pack else listed}): fail(status)",
            *self._after(outs),
        ]
        exec(bytecode("\n    ".join(lines), "exec"), names)
        call = names.pop("call")
        call.program = bound.program
        return call

    def _before(self, ins: list[str], outs: list[str]) -> Iterator[str]:
        for i in self.updated:
            if isinstance(self.inputs[i].kind, NumPy):
                yield f"writable(a{i}, {self.program.inputs[i].name!r})"
        yield f"o0 = out if out is not None and can_write({', '.join(['out', *ins])}) else new_o0()"
        yield from (f"{name} = new_{name}()" for name in outs[1:])
        for name, buffer in zip(outs, self.program.outputs, strict=True):
            if self.poison and buffer.dtype.kind not in "biu":
                yield f"assign({name}, nan)"
        # The first output's memory can hold one staged input, which saves an allocation.
        first = (self.shapes[0], self.program.outputs[0].dtype) if self.in_place else None
        in_output = next(
            (i for i in self.staged if (self.inputs[i].shape, self.inputs[i].dtype) == first), None
        )
        yield from (f"s{i} = stage_a{i}(a{i}{', o0' * (i == in_output)})" for i in self.staged)

    def _after(self, outs: list[str]) -> Iterator[str]:
        yield from (f"put(a{i}, s{i})" for i in self.updated if i in self.staged)
        if self.kind.written and (direct := [f"a{i}, " for i in self.updated if i not in self.staged]):
            yield f"written(({''.join(direct)}))"
        results = outs if self.kind == self.caller_kind else [f"to_caller({name})" for name in outs]
        yield f"if out is None: return {', '.join(results)}"
        yield "if o0 is not out: put(out, o0)"
        if self.kind.written:
            yield "else: written((out,))"
        yield f"return {', '.join(['out', *results[1:]])}"


def _null_pointer() -> None:
    raise InputError("A tensor has a shape but no memory (was its storage freed?): pass a real one.")


def _require_writable(array: Any, name: str) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise InputError(f"{name} is read-only: pass an array that can be written.")
