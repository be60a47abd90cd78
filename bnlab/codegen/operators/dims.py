"""Arithmetic on shapes whose sizes may only be known at run time.

Products are kept in one normal form, so that equal sizes compare equal and a Reshape's -1 cancels.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from math import gcd
from operator import mul

from bnlab.codegen.expr import Expr, Size

Shape = tuple[Size, ...]


def _factors(size: Size) -> Iterator[Size]:
    if isinstance(size, Expr) and size.op == "*":
        for argument in size.args:
            yield from _factors(argument)
    else:
        yield size


def _split(sizes: Iterable[Size]) -> tuple[int, list[Expr]]:
    """The known part of a product, and its unknown factors."""
    known, unknown = 1, []
    for size in sizes:
        for factor in _factors(size):
            if isinstance(factor, Expr):
                unknown.append(factor)
            else:
                known *= int(factor)
    return known, unknown


def product(sizes: Iterable[Size]) -> Size:
    known, unknown = _split(sizes)
    return reduce(mul, sorted(unknown, key=str)) * known if unknown else known


def quotient(a: Size, b: Size) -> Size:
    """a // b, with common factors cancelled where they divide exactly."""
    (top, above), (bottom, below) = _split([a]), _split([b])
    if bottom and top % bottom == 0 and not Counter(below) - Counter(above):
        return product([top // bottom, *(Counter(above) - Counter(below)).elements()])
    return a // b if b != 0 else 0


def lowest_terms(a: Size, b: Size) -> tuple[Size, Size]:
    """The fraction a / b, with common factors cancelled."""
    (top, above), (bottom, below) = _split([a]), _split([b])
    common, ours, theirs = gcd(top, bottom) or 1, Counter(above), Counter(below)
    return (
        product([top // common, *(ours - theirs).elements()]),
        product([bottom // common, *(theirs - ours).elements()]),
    )


def dense_strides(shape: Sequence[Size]) -> Shape:
    """Row-major strides in elements. An axis of size 1 gets 0, so that it broadcasts."""
    return tuple(0 if size == 1 else product(shape[axis + 1 :]) for axis, size in enumerate(shape))


def is_static(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, Expr) for size in sizes)


def never_negative(size: Size) -> bool:
    """Whether its form shows that."""
    if isinstance(size, int):
        return size >= 0
    if size.op == "larger":
        return any(map(never_negative, size.args))
    return size.op != "-" and all(map(never_negative, size.args))


def symbols_in(sizes: Iterable[Size]) -> list[Expr]:
    """The distinct symbols that `sizes` mention, in order of appearance."""
    found: list[Expr] = []
    for size in sizes:
        if isinstance(size, Expr):
            found += [size] if size.op == "symbol" else symbols_in(size.args)
    return list(dict.fromkeys(found))


def text(shape: Sequence[object]) -> str:
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"
