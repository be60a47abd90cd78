"""A kernel's launch rule: a Python function of the sizes, or the text between CUDA's chevrons."""

import ast
import bisect
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bnlab.errors import InputError
from bnlab.verify.adapters.target import sizes_of
from bnlab.verify.suite.names import canonical

Rule = Callable[[tuple[int, ...]], tuple[Any, ...]]  # shape -> (grid, block[, shared bytes])

_SIZES = tuple(sizes_of((1, 1)))
_LONGEST = 1 << 27  # past 65535 blocks of 1024 threads
_EXAMPLE = 'launch="<<<cdiv(total, 256), 256>>>" or launch=lambda N, C, inner: (C, 256)'
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cdiv": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
    "dim3": lambda *sizes: sizes,
}


def launch_rule(launch: Any) -> Rule:
    if not isinstance(launch, str) and not callable(launch):
        raise InputError(f"A kernel needs a launch rule that gives its grid and block: {_EXAMPLE}.")
    rule = _from_text(launch) if isinstance(launch, str) else _from_function(launch)
    try:
        example = rule((3, 5, 2, 4))
    except (SyntaxError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"The launch rule is not valid ({error}). Write it like {_EXAMPLE}.") from error
    if not isinstance(example, tuple | list) or len(example) not in (2, 3):
        raise InputError(
            f"The launch rule gives {example!r}, not (grid, block) or (grid, block, shared bytes)."
        )
    return rule


def grid_of(rule: Rule, shape: tuple[int, ...]) -> list[int]:
    grid = rule(shape)[0]
    return [*(grid if isinstance(grid, tuple | list) else [grid]), 1, 1][:3]


@dataclass(frozen=True)
class Cap:
    """A grid's axis grows with x up to `blocks`. `past` is a shape that needs more, and `few` needs three."""

    axis: int
    blocks: int
    past: tuple[int, ...]
    few: tuple[int, ...]


def caps(rule: Rule) -> Iterator[Cap]:
    """Each axis of the grid that stops growing, as with `min(cdiv(total, 256), 65535)`."""
    for axis in range(3):
        for along in range(4):
            with suppress(ArithmeticError):  # a rule that fails at some sizes is the suite's to report
                if cap := _cap(rule, axis, along):
                    yield cap
                    break


def _cap(rule: Rule, axis: int, along: int) -> Cap | None:
    def shape(size: int) -> tuple[int, ...]:
        return tuple(size if i == along else least for i, least in enumerate((2, 1, 1, 1)))

    def blocks(size: int) -> int:
        return grid_of(rule, shape(size))[axis]

    most = blocks(_LONGEST)
    if most != blocks(2 * _LONGEST) or most <= blocks(2):
        return None
    first, before = (bisect.bisect_left(range(_LONGEST), k, 1, key=blocks) for k in (most, most - 1))
    step = max(first - before, 1)
    return Cap(axis, most, shape(first + step + 1), shape(3 * step))


def _size(name: str) -> str:
    if (size := canonical(name, _SIZES)) is None:
        raise InputError(f"The launch rule uses {name!r}. The sizes that it may use are {', '.join(_SIZES)}.")
    return size


def _from_function(launch: Callable[..., Any]) -> Rule:
    parameters = inspect.signature(launch).parameters.values()
    names = [p.name if p.name == "shape" else _size(p.name) for p in parameters if p.default is p.empty]
    return lambda shape: launch(*({**sizes_of(shape), "shape": shape}[name] for name in names))


def _from_text(text: str) -> Rule:
    text = text.strip().removeprefix("<<<").removesuffix(">>>").strip()

    def value(node: ast.AST, sizes: dict[str, int]) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return sizes[_size(name)]
            case ast.Tuple(items):
                return tuple(value(item, sizes) for item in items)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](
                    operator.index(value(left, sizes)), operator.index(value(right, sizes))
                )
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*(value(argument, sizes) for argument in arguments))
        raise SyntaxError(f"{ast.unparse(node)} is not whole-number arithmetic, cdiv, min, max or dim3")

    return lambda shape: value(ast.parse(text, mode="eval").body, sizes_of(shape))
