import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bnlab import BnlabError
from bnlab.bench.cases import (
    SHAPES,
    TRAFFIC,
    WORKS,
    BenchCase,
    fresh_shapes,
    grid,
    is_listed_cnn,
    parse_shape,
)
from bnlab.zoo.images import IMAGES


def test_the_full_grid_covers_every_axis():
    cases = set(grid(full=True))
    assert {case.work for case in cases} == set(WORKS)
    for work in TRAFFIC:
        for shape in SHAPES:
            for dtype in ("float32", "bfloat16"):
                assert BenchCase(work, shape, dtype) in cases
                assert (BenchCase(work, shape, dtype, "nhwc") in cases) == (len(shape) > 2)
    assert {case.dtype for case in grid("cuda", full=True)} == {"float32", "float16", "bfloat16"}
    assert all(BenchCase.parse(str(case)) == case for case in cases)


def test_filters_replace_an_axis():
    found = grid(works=["train,nn"], shapes=[(5, 3)], dtypes=["float16"], layouts=["nhwc"])
    assert found == [BenchCase("train", (5, 3), "float16"), BenchCase("nn", (5, 3), "float16")]


@given(st.integers(), st.sampled_from(["cpu", "cuda"]))
def test_fresh_shapes_are_seeded_and_span_the_sizes(seed, backend):
    shapes = fresh_shapes(seed, 8, backend)
    assert shapes == fresh_shapes(seed, 8, backend) != fresh_shapes(seed + 1, 8, backend)
    sizes = [math.prod(shape) for shape in shapes]
    assert min(sizes) < 2**17 < 2**22 < max(sizes) < 2**27
    assert {len(shape) for shape in shapes} == {2, 4}
    assert min(shape[0] for shape in shapes) > 1


@pytest.mark.parametrize("text", ["8,64,56,56", "8x64x56x56", "(8, 64, 56, 56)"])
def test_ways_to_write_a_shape(text):
    assert parse_shape(text) == (8, 64, 56, 56)


@pytest.mark.parametrize("text", ["", "8", "8,0", "8,-1", "a,b", "1,2,3,4,5,6", "99999,99999"])
def test_bad_shapes(text):
    with pytest.raises(BnlabError, match=r"(?i)shape"):
        parse_shape(text)


def test_cnns_are_a_group_that_the_quick_grid_leaves_out():
    listed = grid(works=["cnns"])
    assert len(listed) == 14
    assert all(map(is_listed_cnn, listed))
    assert not {case.work for case in grid() + grid(seed=1)} & set(IMAGES)
    assert [case.shape[0] for case in grid("cuda", works=["densenet121"])] == [1, 32]
    assert [case.work for case in grid(works=["cnns"], shapes=[(3, 1, 28, 28)])] == ["mnist_cnn"]


@given(st.integers())
def test_fresh_cnns_are_untuned_and_fit_their_networks(seed):
    cases = grid(works=["cnns"], seed=seed)
    assert set(cases) <= set(grid(full=True, seed=seed))
    assert {len(case.shape) for case in cases} == {3, 4}
    assert not any(map(is_listed_cnn, cases))
    assert all(grid(works=[case.work], shapes=[case.shape]) == [case] for case in cases)


@pytest.mark.parametrize(
    ("work", "shape"),
    [("cnns", (8, 64, 56, 56)), ("mnist_cnn", (1, 1, 32, 32)), ("m5", (1, 1, 99)), ("tcn", (1, 12))],
)
def test_a_shape_that_a_cnn_cannot_take(work, shape):
    with pytest.raises(BnlabError, match="Give one such as 1,"):
        grid(works=[work], shapes=[shape])


def test_impossible_grids():
    with pytest.raises(BnlabError, match="two values a channel"):
        grid(shapes=[(1, 4)])
    with pytest.raises(BnlabError, match="cpu back end only"):
        grid("cuda", works=["resnet18_step"])
    with pytest.raises(BnlabError, match="float32 only"):
        grid(works=["mlp"], dtypes=["float16"])
