"""Seeded random graphs, with shared values, odd shapes and a dynamic size, against float64."""

import numpy as np
import pytest

import bnlab
from tests.compile.graphs import Builder, exact

BATCH = 7  # a prime that no other size here shares, so that it marks the dynamic axis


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
        lambda: (g(str(rng.choice(["Relu", "Tanh", "Sigmoid", "LeakyRelu", "Identity"])), x), shape),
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
            choices += [lambda: (g("MatMul", x, g.random(shape[-1], width) / 3), [*shape[:-1], width])] * 4
    if rank > 1 and fixed[1]:
        choices += [lambda: (g.bn(x, shape[1]), shape)] * 3
    return choices[rng.integers(len(choices))]()


def check_random_graph(seed, backend, fuse):
    g = Builder(dtype=np.float64)
    g.rng = rng = np.random.default_rng(seed)
    shapes, outputs = [], []
    for _ in range(4):
        shape = [BATCH, *rng.choice([1, 2, 4, 5, 16], rng.integers(1, 4)).tolist()]
        shapes.append(shape)
        values = [(g.input(["batch", *shape[1:]]), shape)]
        for _ in range(8):
            x, shape = values[-1]
            values.append(grow(g, x, shape, [name for name, theirs in values if theirs == shape]))
        outputs += [values[-1][0], values[rng.integers(1, 8)][0]]
    proto = g.model(*outputs)
    model = bnlab.compile(proto, backend=backend, fuse=fuse, poison=True)
    for batch in (BATCH, 1):
        given = [g.random(batch, *shape[1:]) for shape in shapes]
        for name, ours, theirs in zip(outputs, model(*given), exact(proto, *given), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-10, 1e-10, equal_nan=False, err_msg=name, strict=True)


@pytest.mark.parametrize(("seed", "fuse"), [(0, True), (1, True), (2, False)])
def test_random_graphs(backend, seed, fuse):
    check_random_graph(seed, backend, fuse)
