"""A kernel's launch rule: a Python function of the sizes, or the text between CUDA's chevrons."""

import ast
import bisect
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bnlab.errors import InputError
from bnlab.verify.adapters.target import sizes_of
from bnlab.verify.suite.names import canonical

Rule = Callable[[tuple[int, ...]], tuple[Any, ...]]  # shape -> (grid, block[, shared bytes])

Size = Callable[[str, tuple[int, ...]], Any]  # a name and a shape -> its value

SIZES = tuple(sizes_of((1, 1)))
_LONGEST = 1 << 27  # past 65535 blocks of 1024 threads
_EXAMPLE = 'launch="<<<cdiv(total, 256), 256>>>" or launch=lambda N, C, inner: (C, 256)'
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: a // b if isinstance(a, int) and isinstance(b, int) else a / b,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cdiv": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
    "dim3": lambda *sizes: sizes,
}


def require_rule(launch: Any) -> Any:
    if not isinstance(launch, str) and not callable(launch):
        raise InputError(
            f"A kernel needs a launch rule that gives its grid and block: {_EXAMPLE}. "
            "Or name the host function that launches it."
        )
    return launch


def launch_rule(launch: Any, theirs: Mapping[str, str] | None = None) -> Rule:
    """`theirs` gives the meaning of the kernel's own names for sizes, which the rule may use too."""

    def size(name: str, shape: tuple[int, ...]) -> Any:
        if theirs and name in theirs:
            return evaluate(theirs[name], shape)
        return _size(name, shape)

    rule = (_from_text if isinstance(require_rule(launch), str) else _from_function)(launch, size)
    try:
        example = rule((3, 5, 2, 4))
    except (SyntaxError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"The launch rule is not valid ({error}). Write it like {_EXAMPLE}.") from error
    if not isinstance(example, tuple | list) or len(example) not in (2, 3):
        raise InputError(
            f"The launch rule gives {example!r}, not (grid, block) or (grid, block, shared bytes)."
        )
    if any(isinstance(n, float) for part in example for n in (part if isinstance(part, tuple) else [part])):
        raise InputError(f"The launch rule gives {example!r}, not whole numbers. Write it like {_EXAMPLE}.")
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


def names_in(launch: Any) -> set[str]:
    return set(
        re.findall(r"\w+", launch) if isinstance(launch, str) else inspect.signature(launch).parameters
    )


def _size(name: str, shape: tuple[int, ...]) -> int:
    if (size := canonical(name, SIZES)) is None:
        raise SyntaxError(f"{name!r} is none of the sizes {', '.join(SIZES)}")
    return sizes_of(shape)[size]


def evaluate(text: str, shape: tuple[int, ...], size: Size = _size) -> Any:
    """Arithmetic on the sizes, as C does it. Anything else is a SyntaxError."""

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.Name(name):
                return size(name, shape)
            case ast.Tuple(items):
                return tuple(map(value, items))
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                a, b = value(left), value(right)
                if not isinstance(a, tuple) and not isinstance(b, tuple):
                    return _OPERATORS[type(op)](a, b)
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(value, arguments))
        raise SyntaxError(f"{ast.unparse(node)} is not arithmetic, cdiv, min, max or dim3")

    return value(ast.parse(text, mode="eval").body)


def _from_function(launch: Callable[..., Any], size: Size) -> Rule:
    names = [p.name for p in inspect.signature(launch).parameters.values() if p.default is p.empty]
    return lambda shape: launch(*(shape if name == "shape" else size(name, shape) for name in names))


def _from_text(text: str, size: Size) -> Rule:
    text = text.strip().removeprefix("<<<").removesuffix(">>>").strip()
    return lambda shape: evaluate(text, shape, size)
