"""Integer expressions that Python can evaluate and templates can print.

Sizes, grids and guards are written once with these. Comparisons give 0 or 1, and plain ints fold as they
meet. Nothing negative may be divided, since Python and C round it differently. A divisor of 0 counts as 1,
so empty tensors need no care.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce


@dataclass(frozen=True)
class Expr:
    """`==` compares structure; use `equal` for a run-time comparison."""

    op: str
    args: tuple[Size, ...] = ()
    name: str = ""
    note: str = ""

    def __add__(self, other: Size) -> Size:
        if isinstance(other, Expr):
            return Expr("+", (self, other))
        rest, known = _split_sum(self)
        known += other
        return rest if known == 0 else Expr("+" if known > 0 else "-", (rest, abs(known)))

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int) and self.op == "*" and isinstance(known := self.args[1], int):
            return self.args[0] * (known * other)
        return 0 if other == 0 else self if other == 1 else Expr("*", (self, other))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self + -other
        (rest, known), (other_rest, other_known) = _split_sum(self), _split_sum(other)
        return known - other_known if rest == other_rest else Expr("-", (self, other))

    def __rsub__(self, other: Size) -> Size:
        return Expr("-", (other, self))

    def __floordiv__(self, other: Size) -> Size:
        if other == 1:
            return self
        rest, known = _split_sum(self)
        if isinstance(other, int) and other > 1 and rest.args and isinstance(inner := rest.args[-1], int):
            # Sizes pass through many strides, and should stay short: ((n + 1) / 2 + 1) / 2 is (n + 3) / 4.
            if rest.op == "/":
                return (rest.args[0] + known * inner) // (inner * other)
            if rest.op == "*" and inner % other == 0:
                return rest.args[0] * (inner // other) + known // other
        return Expr("/", (self, maximum(other, 1)))

    def __rfloordiv__(self, other: Size) -> Size:
        return Expr("/", (other, maximum(self, 1)))

    def __mod__(self, other: Size) -> Size:
        if isinstance(other, int) and _known_factor(self) % max(other, 1) == 0:
            return 0
        return Expr("%", (self, maximum(other, 1)))

    def __rmod__(self, other: Size) -> Size:
        return Expr("%", (other, maximum(self, 1)))

    def __lt__(self, other: Size) -> Size:
        return Expr("<", (self, other))

    def __le__(self, other: Size) -> Size:
        return Expr("<=", (self, other))

    def __gt__(self, other: Size) -> Size:
        return Expr(">", (self, other))

    def __ge__(self, other: Size) -> Size:
        return Expr(">=", (self, other))

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is only known at run time: use select, all_of or any_of.")

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args, self.name))

    def __str__(self) -> str:
        return Printer()(self)


Size = int | Expr

# operator: (what it computes, how tightly C binds it; 0 for a function call)
_OPERATORS: dict[str, tuple[Callable[..., int], int]] = {
    "*": (operator.mul, 6),
    "/": (operator.floordiv, 6),
    "%": (operator.mod, 6),
    "+": (operator.add, 5),
    "-": (operator.sub, 5),
    "<": (operator.lt, 4),
    "<=": (operator.le, 4),
    ">": (operator.gt, 4),
    ">=": (operator.ge, 4),
    "==": (operator.eq, 4),
    "&&": (lambda a, b: bool(a and b), 2),
    "||": (lambda a, b: bool(a or b), 2),
    "?": (lambda condition, a, b: a if condition else b, 1),
    "smaller": (min, 0),
    "larger": (max, 0),
    "ceil_div": (lambda a, b: -(-a // max(b, 1)), 0),
    "ceil_pow2": (lambda a: 1 << max(a - 1, 0).bit_length(), 0),
}


def symbol(name: str) -> Expr:
    """A size that arrives at run time. `name` is a C identifier of bnlab's own making."""
    return Expr("symbol", name=name)


def named(name: str, value: Size, note: str = "") -> Size:
    """`value`, printed as a local constant instead of in full at every use. `note` is its comment."""
    return value if isinstance(value, int) or not value.args else explained(name, value, note)


def explained(name: str, value: Size, note: str) -> Size:
    """As `named`, but even for a plain int, which then no longer folds: so it is not for guards."""
    return Expr("named", (value,), name, note)


def _split_sum(value: Expr) -> tuple[Expr, int]:
    """`value` as something plus a plain int, which may be negative."""
    match value:
        case Expr("+" | "-" as sign, (Expr() as rest, int(known))):
            return rest, known if sign == "+" else -known
    return value, 0


def _known_factor(value: Size) -> int:
    """A number that divides `value`, whatever its symbols are."""
    if isinstance(value, int):
        return value
    return math.prod(map(_known_factor, value.args)) if value.op in ("*", "named") else 1


def _apply(op: str, *args: Size) -> Size:
    return int(_OPERATORS[op][0](*args)) if all(isinstance(a, int) for a in args) else Expr(op, args)


def minimum(a: Size, b: Size) -> Size:
    return _apply("smaller", a, b)


def maximum(a: Size, b: Size) -> Size:
    return _apply("larger", a, b)


def clamp(value: Size, low: Size, high: Size) -> Size:
    return maximum(minimum(value, high), low)


def floor_div(a: Size, b: Size) -> Size:
    """`a // b`, where both may be plain ints and b may be 0."""
    return a // maximum(b, 1) if isinstance(b, int) else a // b


def ceil_div(a: Size, b: Size) -> Size:
    return a if b == 1 else _apply("ceil_div", a, b)


def ceil_pow2(a: Size) -> Size:
    return _apply("ceil_pow2", a)


def round_up(a: Size, multiple: Size) -> Size:
    return ceil_div(a, multiple) * multiple


def equal(a: Size, b: Size) -> Size:
    return 1 if a == b else _apply("==", a, b)


def select(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int):
        return a if condition else b
    return a if a == b else Expr("?", (condition, a, b))


def copies_to_fill(size: Size, unit: int) -> Size:
    """The fewest copies of `size` that make a multiple of `unit`, a power of two."""
    copies: Size = unit
    for power in range(1, unit.bit_length()):
        copies = select(equal(size % 2**power, 0), unit >> power, copies)
    return copies


def all_of(*conditions: Size) -> Size:
    return 0 if 0 in conditions else _join("&&", conditions, empty=1)


def any_of(*conditions: Size) -> Size:
    return 1 if 1 in conditions else _join("||", conditions, empty=0)


def conditions_of(guard: Size) -> frozenset[Size]:
    """What `all_of` joined."""
    if isinstance(guard, Expr) and guard.op == "&&":
        return conditions_of(guard.args[0]) | conditions_of(guard.args[1])
    return frozenset([guard])


def in_full(value: Size) -> Size:
    """`value` with no named parts, so that it prints as one expression."""
    if isinstance(value, int) or not value.args:
        return value
    first, *rest = map(in_full, value.args)
    if value.op == "named":
        return first
    return first * rest[0] if value.op == "*" else _apply(value.op, first, *rest)


def _join(op: str, conditions: tuple[Size, ...], empty: int) -> Size:
    undecided = [c for c in conditions if isinstance(c, Expr)]
    return reduce(lambda a, b: Expr(op, (a, b)), undecided) if undecided else empty


def evaluate(value: Size, symbols: Mapping[str, int], known: dict[Expr, int] | None = None) -> int:
    """Pass one `known` to many calls, and shared parts are computed once."""
    if isinstance(value, int):
        return int(value)
    if value.op == "symbol":
        return symbols[value.name]
    known = {} if known is None else known
    if (result := known.get(value)) is None:
        args = [evaluate(a, symbols, known) for a in value.args]
        known[value] = result = args[0] if value.op == "named" else int(_OPERATORS[value.op][0](*args))
    return result


class Printer:
    """Prints expressions as C, and collects the constants that they need declared first."""

    def __init__(self) -> None:
        self._names: dict[Expr, str] = {}
        self._uses: dict[str, int] = {}
        self._pending: list[str] = []

    def __call__(self, value: Size, context: int = 0) -> str:
        if isinstance(value, int):
            return str(int(value))
        if value.op == "symbol":
            return value.name
        if value.op == "named":
            return self._names.get(value) or self._declare(value)
        binding = _OPERATORS[value.op][1]
        if binding == 0:
            return f"{value.op}({', '.join(map(self, value.args))})"
        first, *rest = value.args
        chains = binding >= 5 or (isinstance(first, Expr) and first.op == value.op and binding == 2)
        parts = [self(first, binding - chains), *(self(a, binding) for a in rest)]
        text = "{} ? {} : {}".format(*parts) if value.op == "?" else f" {value.op} ".join(parts)
        return f"({text})" if binding <= context else text

    def _declare(self, value: Expr) -> str:
        text = self(value.args[0])
        self._names[value] = name = self.unique(value.name)
        if value.note:
            self._pending.append(f"// {name}: {value.note}.")
        self._pending.append(f"const long long {name} = {text};")
        return name

    def unique(self, name: str) -> str:
        self._uses[name] = use = self._uses.get(name, 0) + 1
        return name if use == 1 else f"{name}_v{use}"

    def declarations(self) -> Iterator[str]:
        """The constants first used since the last call, in dependency order."""
        pending, self._pending = self._pending, []
        return iter(pending)
