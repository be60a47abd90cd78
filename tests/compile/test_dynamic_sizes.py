"""Shape arithmetic stays symbolic, and gives what it gives on plain numbers."""

import numpy as np
import pytest

import bnlab
from bnlab import peers
from bnlab.codegen.expr import evaluate
from bnlab.codegen.operators.interpret import interpret
from bnlab.codegen.operators.trace import Undecided
from bnlab.codegen.operators.work import Tensor
from bnlab.codegen.tracer import Graph
from bnlab.dtypes import FLOAT32
from tests.compile.graphs import Builder, assert_close

FLOAT, INT32, INT64 = 1, 6, 7


def ints(*values):
    return np.array(values, np.int64)


def random_integer(g, sizes, depth):
    if depth == 0:
        return str(g.rng.choice(sizes))
    a, constant = random_integer(g, sizes, depth - 1), ints(g.rng.choice([-3, -1, 1, 2, 3, 8]))
    b = constant if g.rng.random() < 0.7 else random_integer(g, sizes, depth - 1)
    real, factor = g("Cast", a, to=FLOAT), np.float32([g.rng.choice([0.5, 1.5, 2, 3, 0.1, -2])])
    choices = [
        lambda: g(str(g.rng.choice(["Add", "Sub", "Mul", "Max", "Min"])), *[a, b][:: g.rng.choice([1, -1])]),
        lambda: g(str(g.rng.choice(["Div", "Mod"])), a, abs(constant)),
        lambda: g("Neg", a),
        lambda: g("Where", g(str(g.rng.choice(["Equal", "Less", "GreaterOrEqual"])), a, b), constant, a),
        lambda: g(
            "Cast",
            g(
                str(g.rng.choice(["Floor", "Ceil", "Identity"])),
                g(str(g.rng.choice(["Mul", "Div", "Sub"])), real, factor),
            ),
            to=INT64,
        ),
    ]
    return choices[g.rng.integers(len(choices))]()


def test_random_arithmetic_agrees_with_a_trace_for_each_shape():
    """The result is read from the size of a padded tensor."""
    compared = 0
    for seed in range(60):
        g = Builder(18)
        g.rng, x = np.random.default_rng(seed), g.input(["h", "w"])
        amount = random_integer(g, g("Split", g("Shape", x), num_outputs=2, outputs=2), 3)
        graph = Graph(g.model(g("Pad", x, g("Concat", ints(10**7), amount, axis=0), "", ints(0))))
        try:
            general = graph.trace()
        except Undecided:
            continue
        for h, w in g.rng.integers(0, 30, (6, 2)).tolist():
            sizes = {"n0": h, "n1": w}
            if all(evaluate(condition, sizes) for condition in general.conditions):
                (expected,) = graph.trace([Tensor((h, w), FLOAT32)]).outputs
                assert evaluate(general.outputs[0].shape[0], sizes) == expected.shape[0], (seed, h, w)
                compared += 1
    assert compared > 200


def spatial(g, x):
    return g("Slice", g("Shape", x), ints(2), ints(4))


def scaled_sizes(g, x):
    """F.interpolate, with recompute_scale_factor."""
    sizes = g("Floor", g("Mul", g("Cast", spatial(g, x), to=FLOAT), np.float32([2, 0.5])))
    return g(
        "Resize",
        x,
        "",
        "",
        g("Concat", g("Shape", x, end=2), g("Cast", sizes, to=INT64), axis=0),
        mode="linear",
    )


def scales_from_sizes(g, x):
    """Paddle's way to resize one tensor to another's size."""
    wanted = g("Cast", g("Add", g("Cast", spatial(g, x), to=INT32), np.int32([0, 0])), to=FLOAT)
    small = g("Slice", x, ints(0, 0), ints(2**63 - 1, 2**31 - 1), ints(2, 3), ints(2, 2))
    scales = g("Concat", np.float32([1, 1]), g("Div", wanted, g("Cast", spatial(g, small), to=FLOAT)), axis=0)
    return g("Add", x, g("Resize", small, "", scales, mode="linear"))


def padded_to_a_multiple(g, x):
    """And cropped again, as U-Nets do."""
    extra = g("Mod", g("Neg", spatial(g, x)), ints(5))
    padded = g("Pad", x, g("Concat", ints(0, 0), extra, axis=0), "", ints(2, 3), mode="edge")
    return g("Slice", padded, ints(1, 1), g("Add", spatial(g, x), ints(1)), ints(2, 3))


def expanded(g, x):
    """Tensor.expand, as PyTorch's older exporter writes it."""
    shape = g("Concat", ints(-1, -1), g("Sub", spatial(g, x), ints(1)), axis=0)
    return g("Expand", g("GlobalMaxPool", x), g("Where", g("Equal", shape, ints(-1)), ints(1), shape))


@pytest.mark.parametrize("build", [scaled_sizes, scales_from_sizes, padded_to_a_multiple, expanded])
def test_what_exporters_write_needs_one_trace(build):
    g = Builder(18)
    proto = g.model(build(g, g.input(["n", 2, "h", "w"])))
    traced = Graph(proto).trace()
    for n, h, w in (1, 4, 6), (2, 8, 10):
        x, sizes = g.random(n, 2, h, w), {"n0": n, "n1": h, "n2": w}
        assert all(evaluate(condition, sizes) for condition in traced.conditions)
        ours = interpret(traced.work, {traced.inputs[0]: x}, traced.outputs, sizes)
        assert_close(*peers.session("onnxruntime", proto)({"x0": x}), ours)


@pytest.mark.parametrize("operator", ["Mul", "Clip", "Pow"])
def test_a_size_that_becomes_data_is_decided_by_the_call(operator):
    g = Builder()
    x = g.input(["n"])
    model = bnlab.compile(g.model(g(operator, x, g("Cast", g("Shape", x), to=FLOAT))))
    assert "first call" in str(model.plan)
