"""Seeded property tests over shape, dtype, layout and strategy.

Each kernel variant costs a compile. So a GPU runs them all, and the other back ends a set that has every pair
of a dtype, a kernel family, a strategy and a fusion.
"""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bnlab.errors import InputError
from tests.operator.judge import BF16, F16, F32, F64, Problem

EVERY = list(
    itertools.product([F32, F64, F16, BF16], ["planes", "rows"], ["resident", "split"], [False, True])
)
EVERY_PAIR = [
    *[(F32, *rest) for dtype, *rest in EVERY if dtype == F32],
    (F64, "planes", "resident", True),
    (F64, "rows", "split", False),
    (F16, "planes", "split", False),
    (F16, "rows", "resident", True),
    (BF16, "planes", "resident", False),
    (BF16, "rows", "split", True),
]
VARIANTS = [
    *[("cpu", *variant) for variant in EVERY_PAIR if variant[1:3] != ("rows", "resident")],  # it has none
    ("cpu", F16, "rows", "split", True),
    *[("emulator", *variant) for variant in EVERY_PAIR],
    *[pytest.param("cuda", *variant, marks=pytest.mark.gpu) for variant in EVERY],
]
AWKWARD = st.sampled_from([2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 49, 64, 65, 127, 199, 256, 257, 760, 1128])


@st.composite
def contiguous_problems(draw, dtype, family, fused):
    """Ranks 2 to 5, as planes (channels first) or rows (channels last), of at most 150000 values."""
    channels = draw(st.just(1) | AWKWARD)
    room = min(150_000 // channels, 2000)
    sizes = []
    for _ in range(draw(st.integers(1 + (family == "planes"), 4))):
        sizes.insert(0, min(draw(st.just(1) | AWKWARD if sizes else AWKWARD), room))
        room //= sizes[0]
    shape, axis = ([sizes[0], channels, *sizes[1:]], 1) if family == "planes" else ([*sizes, channels], -1)
    offset = draw(st.sampled_from([0, 30]))
    return Problem.draw(
        shape, dtype, fused=fused, channel_axis=axis, offset=offset, seed=draw(st.integers(0, 9))
    )


@pytest.mark.parametrize(("where", "dtype", "family", "strategy", "fused"), VARIANTS, ids=str)
@settings(max_examples=20)
@given(data=st.data())
def test_any_shape(where, dtype, family, strategy, fused, data):
    p = data.draw(contiguous_problems(dtype, family, fused))
    try:
        p.check_train(where, strategy=strategy)
        p.check_backward(where, strategy=strategy)
    except InputError as error:
        # Not every channel can be resident. If none could, hypothesis would fail the test.
        assume("Strategy 'resident' can't run" not in str(error))
        raise
    if strategy == "split" or where == "cuda":
        p.check_inference(where)
    if (dtype, strategy) == (F32, "split") or where == "cuda":
        p.check_backward(where, training=False, strategy=strategy)


@st.composite
def stored_anyhow(draw, a):
    """An array equal to `a`, with its axes in any order in memory, gaps, reversals and an odd start."""
    order = draw(st.permutations(range(a.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in order]
    shape = [a.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    start = draw(st.integers(0, 3))
    memory = np.full(start + np.prod(shape), np.nan, a.dtype)[start:].reshape(shape)
    view = memory[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = a
    return view


@settings(max_examples=80)
@given(data=st.data())
def test_any_strides_and_channel_axis(backend, data):
    shape = data.draw(st.lists(st.sampled_from([2, 3, 4, 8]), min_size=2, max_size=5))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    p = Problem.draw(shape, fused=data.draw(st.booleans()), channel_axis=axis)
    for name, value in vars(p).items():
        if isinstance(value, np.ndarray):
            setattr(p, name, data.draw(stored_anyhow(value), label=name))
    before = {name: value.copy() for name, value in vars(p).items() if isinstance(value, np.ndarray)}
    out = data.draw(st.none() | stored_anyhow(p.x), label="out")
    results = p.check_inference(backend, out=out), p.check_train(backend, out=out)[0]
    results += (p.check_backward(backend, out=out)[0],)
    assert out is None or all(result is out for result in results)
    assert all(np.array_equal(getattr(p, name), value) for name, value in before.items())


@pytest.mark.parametrize(
    "shape",
    [(2, 5000), (2, 3000, 2), (3, 1, 70001), (70001, 1), (70001, 3), (9, 3, 101, 103), (40, 130, 7, 7)],
    ids=str,
)
def test_lopsided_shapes_with_the_schedulers_own_choice(shape, backend):
    Problem.draw(shape).check_all(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "shape", [(8, 64, 56, 56), (32, 256, 14, 14), (32, 2048, 7, 7), (16, 3, 224, 224), (65536, 64)], ids=str
)
def test_the_shapes_of_real_networks(shape, last, dtype):
    shape, axis = ((shape[0], *shape[2:], shape[1]), -1) if last else (shape, 1)
    Problem.draw(shape, dtype, channel_axis=axis).check_all("cuda")
