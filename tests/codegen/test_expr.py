"""Python and C must agree on every expression, or standalone code would pick another strategy."""

import ctypes
import operator
import random

import pytest

from bnlab.codegen import expr, render
from bnlab.codegen.expr import Printer, evaluate, named, symbol
from bnlab.runtime.cxx import build_library

A, B = symbol("a"), symbol("b")
BINARY = [
    *(operator.add, operator.mul, expr.floor_div, operator.lt, operator.ge),
    *(expr.minimum, expr.maximum, expr.ceil_div, expr.round_up, expr.equal),
    lambda a, b: (a + A) % b,
    lambda a, b: expr.maximum(a, b) - expr.minimum(a, b),
    lambda a, b: expr.select(expr.all_of(a > 2, expr.any_of(b < 3, a > b)), a, b),
    lambda a, b: named("part", expr.ceil_pow2(a)) + b,
]


def draw(rng, depth):
    if depth == 0:
        return rng.choice([A, B, A, B, 1, 2, 7])
    return rng.choice(BINARY)(draw(rng, depth - 1), draw(rng, rng.randrange(depth)))


def test_c_computes_what_python_does():
    rng, printer = random.Random(0), Printer()
    values = [draw(rng, 3) for _ in range(300)]
    lines = [f"out[{i}] = {printer(value)};" for i, value in enumerate(values)]
    body = "\n".join([*printer.declarations(), *lines])
    prelude = render.template("scalar.h", target="cpp")
    source = f'{prelude}\nextern "C" void all(long long a, long long b, long long* out) {{\n{body}\n}}'
    function, out = ctypes.CDLL(build_library(source, ["-O0"])).all, (ctypes.c_longlong * len(values))()
    for a, b in [(0, 0), (0, 5), (1, 0), (3, 2), (13, 64), (100, 7)]:
        function(ctypes.c_longlong(a), ctypes.c_longlong(b), out)
        assert list(out) == [evaluate(value, {"a": a, "b": b}) for value in values]


def test_known_values_fold():
    assert expr.clamp(expr.ceil_div(10, 4), 1, 8) == 3
    assert expr.all_of(A > 1, 0) == 0
    assert str(expr.select(1, A * 1 + 0, B)) == "a"


def test_a_run_time_value_is_no_python_condition():
    with pytest.raises(TypeError, match="run time"):
        bool(A > 1)
