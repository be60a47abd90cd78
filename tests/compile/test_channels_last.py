"""What only the CPU's CNNs have: another layout, boxes, Winograd's method, and Concat without copies."""

from itertools import pairwise

import numpy as np
import pytest

import bnlab
from bnlab.codegen.arena import Life, place
from bnlab.codegen.expr import evaluate, symbol
from bnlab.codegen.operators.interpret import interpret
from bnlab.codegen.tracer import Graph
from tests.compile.graphs import assert_close
from tests.compile.in_torch import in_torch
from tests.compile.windows import Net
from tests.runtime.test_cpu_edges import fenced


def random_network(seed, layers):
    """Each layer takes any earlier tensor, so that some have several readers. All have one spatial size."""
    g = Net(seed)
    sizes = g.pick((1, 1), (5, 7), (13, 6), (23, 37))
    first = g.pick(1, 3, 8, 21)
    g.given.append(g.random(g.pick(1, 2, 5), first, *sizes))
    tensors = [(g.input(["batch", first, *g.pick(sizes, ["height", "width"])]), first)]

    def layer(x, channels):
        outputs, (other, others) = g.pick(3, 16, 24, 35), g.pick(*tensors)
        match g.rng.integers(13):
            case 0 | 1:
                return g.same(x, channels, outputs, g.pick(1, 3, 3, 5)), outputs
            case 2:
                return g.same(g("Relu", g.bn(x, channels)), channels, outputs, g.pick(1, 3)), outputs
            case 3:
                wide = g.silu(g.same(x, channels, outputs, 1))
                return g.same(wide, outputs, outputs, g.pick(3, 5), group=outputs), outputs
            case 4 | 5:
                return g("Concat", x, g.same(other, others, outputs, 1), axis=1), channels + outputs
            case 6:
                return g("Concat", x, other, axis=1), channels + others
            case 7:
                return g("Add", g.same(other, others, channels, 1), x), channels
            case 8:
                axes = g.pick([2, 3], [1], [3], [0, 2])
                return g("Mul", x, g("Sigmoid", g("ReduceMean", x, np.int64(axes)))), channels
            case 9:
                flipped = g("Tanh", g("Transpose", x, perm=[0, 2, 3, 1]))
                return g("Transpose", flipped, perm=[0, 3, 1, 2]), channels
            case 10:
                return g(g.pick("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], pads=[1] * 4), channels
            case 11:
                return g(
                    "Slice", g("Pad", x, np.int64([0, 1, 1, 0, 0, 1, 0, 0])), [1], [2**40], [2]
                ), channels + 2
        return g("Softmax", x, axis=1), channels

    for _ in range(layers):
        tensors.append(layer(*g.pick(*tensors[-3:])))
    g.keep(*dict.fromkeys([tensors[-1][0], tensors[-2][0], g.pick(*tensors[1:])[0]]))
    return g


def in_numpy(net):
    """ONNX's node tests vouch for `interpret`, which knows nothing of layouts or kernels."""
    graph = Graph(net.proto)
    traced, sizes = graph.trace(), graph.signature.bind([(x.shape, x.dtype) for x in net.given])
    return interpret(traced.work, dict(zip(traced.inputs, net.given, strict=True)), traced.outputs, sizes)


def run(net):
    model = bnlab.compile(net.proto, backend="cpu", poison=True)
    return model, model(*net.given)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_random_networks(seed):
    net = random_network(seed, layers=16)
    assert_close(run(net)[1], in_numpy(net))


def test_boxes_give_the_same_bits_on_any_threads_and_stay_inside_the_input():
    g = Net()
    x, image, line = (
        g.data(
            3,
            41,
            45,
            1,
        ),
        g.data(2, 3, 31, 150),
        g.data(2, 19, 1100),
    )
    g.keep(g.same(g.same(image, 3, 41, 7), 41, 19), g.conv(g.conv(line, 19, 33, [3]), 33, 33, [5], group=33))
    g.keep(g.same(g.same(x, 41, 40, 1), 40, 40, group=40), g.conv(line, 19, 8, [2], dilations=[300]))
    model, first = run(g)
    assert {"winograd", "direct", "channelwise"} <= {step.choices[0].strategy for step in model.plan}
    assert_close(first, in_torch(g.proto, *g.given))
    before = bnlab.get_num_threads()
    try:
        for threads in 1, 3, 7:
            bnlab.set_num_threads(threads)
            again = model(*(fenced(array, at_end=threads != 3) for array in g.given))
            assert all(map(np.array_equal, again, first))
    finally:
        bnlab.set_num_threads(before)


def test_pools_of_any_channels_and_pointwise_layers_that_end_in_padding():
    g = Net()
    g.given.append(fenced(g.random(1, 5, 3, 3), at_end=True))
    y = g("MaxPool", g.input(["batch", "channels", 3, 3]), kernel_shape=[1, 1])
    g.keep(g.conv(y, 5, 4, (1, 1), strides=[2, 2], pads=[0, 0, 2, 2]))
    assert_close(run(g)[1], in_torch(g.proto, *g.given))


def test_a_dense_block_has_no_pass_for_bn_and_no_copy():
    g = Net()
    parts = [g.same(g.data(2, 3, 6, 7), 3, 16)]
    for channels in 16, 24, 32:
        joined = g("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
        parts.append(g.same(g("Relu", g.bn(joined, channels)), channels, 8, 1))
    g.keep(g("GlobalAveragePool", g("Concat", *parts, axis=1)))
    model, y = run(g)
    assert_close(y, in_numpy(g))
    assert [len(step.choices[0].kernels) for step in model.plan] == [1, 1, 0, 1, 0, 1, 0, 1]
    assert "BatchNormalization + Relu is done on the input" in model.plan[1].fusion


def test_buffers_that_are_alive_together_never_overlap():
    rng, n = np.random.default_rng(0), symbol("n")
    lives = {}
    for key in range(60):
        first, (fixed, each) = int(rng.integers(30)), rng.integers(0, 99, 2).tolist()
        lives[key] = Life("buffer", n * each + fixed, first, first + int(rng.integers(4)))
    offsets, total = place(lives)
    for value in 0, 1, 32, 1000:
        spans = {
            key: [evaluate(edge, {"n": value}) for edge in (offsets[key], offsets[key] + life.size)]
            for key, life in lives.items()
        }
        steps = [
            [spans[key] for key, life in lives.items() if life.first <= t <= life.last] for t in range(34)
        ]
        for alive in map(sorted, steps):
            assert all(a[1] <= b[0] for a, b in pairwise(alive))
        needed = max(sum(end - start for start, end in alive) for alive in steps)
        assert max(end for _, end in spans.values()) <= evaluate(total, {"n": value}) <= 1.6 * needed
