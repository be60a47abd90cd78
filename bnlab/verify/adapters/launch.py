"""A kernel's launch rule: a Python function of the sizes, or the text between CUDA's chevrons."""

import ast
import inspect
import operator
from collections.abc import Callable
from typing import Any

from bnlab.errors import InputError
from bnlab.verify.adapters.target import sizes_of
from bnlab.verify.names import canonical

Rule = Callable[[tuple[int, ...]], tuple[Any, ...]]  # shape -> (grid, block[, shared bytes])

_SIZES = tuple(sizes_of((1, 1)))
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
