"""Seeded random graphs, with shared values, odd shapes and a dynamic size, in every type, against float64."""

import ml_dtypes
import numpy as np
import pytest

import bnlab
from bnlab.dtypes import FLOAT16, FLOAT64, FLOATS, compute_type
from tests.compile.graphs import Builder, exact, widened

BATCH = 7  # a prime that no other size here shares, so that it marks the dynamic axis
FUNCTIONS = ["Relu", "Tanh", "Sigmoid", "LeakyRelu", "Identity", "HardSwish", "HardSigmoid", "Elu", "Selu"]
FUNCTIONS += ["Softplus", "Erf", "Abs", "Neg"]


def grow(g, x, shape, others):
    """Add one random node that reads `x`. `others` are the earlier values of the same shape."""
    rng, rank = g.rng, len(shape)
    axis = int(rng.integers(rank))
    fixed = [size % BATCH != 0 for size in shape]
    order = rng.permutation(rank).tolist()
    width = int(rng.choice([1, 3, 8, 19, 130]))
    broadcast = [size if keep and rng.random() < 0.6 else 1 for size, keep in zip(shape, fixed, strict=True)]
    other = str(rng.choice(others)) if rng.random() < 0.5 else g.random(*broadcast[axis:])
    with_axis = [*shape[:axis], 1, *shape[axis + 1 :]]
    choices = [
        lambda: (g(str(rng.choice(FUNCTIONS)), x), shape),
        lambda: (g("Mul", x, g(str(rng.choice(FUNCTIONS[1:3])), x)), shape),
        lambda: (of_positive(g, g("Add", g("Sigmoid", x), g.random(low=0.5))), shape),
        lambda: (g("PRelu", g("Sum", x, other, x), g.random(*broadcast[axis:])), shape),
        # Both sides agree where the condition turns, so no rounding can make the result jump.
        lambda: (g("Where", g("And", g("Not", g("Less", x, other)), np.array(True)), x, other), shape),
        lambda: (g("ReduceMax", x, axes=[axis]), with_axis),
        lambda: (g("ReduceSum", x, np.array([axis])), with_axis),
        lambda: (g("Slice", x, *np.array([[-1], [-(2**63)], [axis], [-1]])), shape),
        lambda: (g(str(rng.choice(["Add", "Sub", "Mul"])), *[x, other][:: rng.choice([1, -1])]), shape),
        lambda: (g("Add", x, other), shape),
        lambda: (g("Transpose", x, perm=order), [shape[i] for i in order]),
        lambda: (g("Flatten", x, axis=axis), [int(np.prod(shape[:axis])), int(np.prod(shape[axis:]))]),
        lambda: (g(str(rng.choice(["Softmax", "LogSoftmax"])), x, axis=axis), shape),
        lambda: (g("ReduceMean", x, axes=[axis]), with_axis),
        lambda: (g("Gather", x, np.array([-1]), axis=axis), with_axis),
    ]
    if np.prod(shape) < 2000:
        doubled = [*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]]
        choices.append(lambda: (g("Concat", x, str(rng.choice(others)), axis=axis), doubled))
        if rank > 1 and shape[-2] < 50:
            swapped = [*range(rank - 2), rank - 1, rank - 2]
            choices.append(
                lambda: (g("MatMul", x, g("Transpose", x, perm=swapped)), [*shape[:-1], shape[-2]])
            )
        if fixed[-1]:
            weights = g.random(shape[-1], width, low=-0.3, high=0.3)
            choices += [lambda: (g("MatMul", x, weights), [*shape[:-1], width])] * 4
    if rank > 1 and fixed[1]:
        choices += [lambda: (g.bn(x, shape[1]), shape)] * 3
    if fixed[axis] and np.prod(shape) < 2000:
        choices += resizing(g, x, shape, axis)
    if 2 < rank < 6 and all(fixed[1:]) and np.prod(shape) < 2000:
        choices += sliding(g, x, shape) * 2
    y, grown = choices[rng.integers(len(choices))]()
    if g.nodes[-1].op_type not in ("MatMul", "Flatten") and dynamic_axes(grown) > dynamic_axes(shape):
        return grow(g, x, shape, others)  # a fixed size came out as a multiple of BATCH
    return y, grown


def dynamic_axes(shape):
    return sum(size % BATCH == 0 for size in shape)


def of_positive(g, x):
    operator = str(g.rng.choice(["Exp", "Log", "Sqrt", "Reciprocal", "Pow"]))
    return g(operator, x, *[g.random(low=-2, high=2)] * (operator == "Pow"))


def resizing(g, x, shape, axis):
    """Nodes that change the size of one axis."""
    size, along = shape[axis], np.arange(len(shape)) == axis

    def result(y, new_size):
        return y, np.where(along, new_size, shape).tolist()

    padding = str(g.rng.choice(["constant", "edge", "reflect" if size > 2 else "edge"]))
    mode, scales = str(g.rng.choice(["nearest", "linear"])), (along + 1).astype(np.float32)
    return [
        lambda: result(g("Slice", x, *np.array([[0], [size], [axis], [2]])), (size + 1) // 2),
        lambda: result(
            g("Split", x, np.array([size // 3, size - size // 3]), axis=axis, outputs=2)[1], size - size // 3
        ),
        lambda: result(g("Pad", x, np.concatenate([along * 1, along * 2]), mode=padding), size + 3),
        lambda: result(g("Resize", x, "", scales, mode=mode), 2 * size),
    ]


def sliding(g, x, shape):
    """Convolutions and pools, with 3 taps and a padding of 1."""
    (n, channels, *sizes), rng = shape, g.rng
    taps, stride, groups = [3] * len(sizes), int(rng.integers(1, 3)), int(rng.choice([1, 1, channels]))
    window = {"kernel_shape": taps, "pads": [1, 1] * len(sizes), "strides": [stride] * len(sizes)}
    fewer, more = [(size - 1) // stride + 1 for size in sizes], [(size - 1) * stride + 1 for size in sizes]
    out, limit = int(rng.choice([3, 8, 19])) if groups == 1 else channels, (groups / channels) ** 0.5 / 2

    def weights(*first):
        return g.random(*first, *taps, low=-limit, high=limit)

    return [
        lambda: (
            g("Conv", x, weights(out, channels // groups), g.random(out), group=groups, **window),
            [n, out, *fewer],
        ),
        lambda: (g("ConvTranspose", x, weights(channels, out), **window), [n, out, *more]),
        lambda: (g(str(rng.choice(["MaxPool", "AveragePool"])), x, **window), [n, channels, *fewer]),
    ]


def random_graphs(seeds, dtype):
    """One model with a graph for each seed, so that they share a run of the compiler; and its inputs."""
    g, shapes, outputs = Builder(dtype=dtype), [], []
    for seed in seeds:
        g.rng = rng = np.random.default_rng(seed)
        shape = [BATCH, *rng.choice([1, 2, 4, 5, 16], rng.integers(1, 4)).tolist()]
        shapes.append(shape[1:])
        values = [(g.input(["batch", *shape[1:]]), shape)]
        for _ in range(8):
            x, shape = values[-1]
            values.append(grow(g, x, shape, [name for name, theirs in values if theirs == shape]))
        outputs += [values[-1][0], values[rng.integers(1, 8)][0]]
    return g.model(*outputs), lambda batch: [g.random(batch, *shape) for shape in shapes]


def check(models, proto, given):
    """Allows a few roundings, and a few times the error that rounding each node's result makes."""
    dtype = given[0].dtype
    eps = float(ml_dtypes.finfo(dtype).eps)
    arithmetic = 16 * np.finfo(compute_type(dtype)).eps  # a small result may come from values near 1
    true, stored = exact(proto, *given), exact(proto, *given, stored=dtype)
    for model in models:
        for name, ours, theirs, rounded in zip(model.output_names, model(*given), true, stored, strict=True):
            allowed = (
                4 * np.abs(rounded - theirs).max()
                + (2 * eps + arithmetic) * np.abs(theirs).max()
                + arithmetic
            )
            assert (ours.shape, ours.dtype) == (theirs.shape, dtype), name
            assert np.abs(widened(ours) - theirs).max() <= allowed < np.inf, (name, model.plain)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_tuned_and_plain_kernels(backend, dtype, request):
    """Each back end gets graphs of its own, which doubles the seeds at no cost."""
    if dtype != np.float32:
        request.getfixturevalue("quick_builds")
    first = 100 * FLOATS.index(dtype) + 50 * (backend == "cpu")
    proto, inputs = random_graphs(range(first, first + 7), dtype)
    tuned, plain = (bnlab.compile(proto, backend=backend, plain=p, poison=True) for p in (False, True))
    for batch in (BATCH, 1):
        check([tuned, plain], proto, inputs(batch))

    # A second opinion: a NaN reaches the same elements.
    given = inputs(BATCH)
    for x in given:
        x.flat[x.size // 3] = np.nan
    for name, ours, theirs in zip(tuned.output_names, tuned(*given), plain(*given), strict=True):
        assert np.array_equal(np.isnan(ours), np.isnan(theirs)), name


@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT16], ids=str)
def test_unfused(backend, dtype, quick_builds):
    first = 1000 + 100 * FLOATS.index(dtype) + 50 * (backend == "cpu")
    proto, inputs = random_graphs(range(first, first + 3), dtype)
    model = bnlab.compile(proto, backend=backend, fuse=False, poison=True)
    for batch in (BATCH, 1):
        check([model], proto, inputs(batch))
