"""A prepared call is found for arrays like its own, and for no others."""

import numpy as np
import pytest

from bnlab.runtime.arrays.call_cache import MAX_PER_KEY, CallCache


def variants(library):
    """Arrays that differ in one respect each from the first."""
    x = np.zeros((3, 3), np.float32)
    arrays = [x, x.T, x[:2], x.view(np.int32), np.zeros((3, 6), np.float32)[:, ::2]]
    if library == "numpy":
        return [*arrays, x.astype(">f4")]
    torch = pytest.importorskip("torch")
    return [*map(torch.from_numpy, arrays), torch._neg_view(torch.from_numpy(x)), x]


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_each_array_counts(library, position):
    def calls():
        arrays = variants(library) + [None] * (position > 0)
        return [[each if i == position else arrays[0] for i in range(3)] for each in arrays]

    cache = CallCache()
    for number, arrays in enumerate(calls()):
        assert cache.find("options", arrays) is None
        cache.add("options", arrays, number)
    for number, arrays in enumerate(calls()):
        assert cache.find("options", arrays) == number
        assert cache.find("others", arrays) is None


def test_what_is_no_array_matches_nothing():
    cache, x = CallCache(), np.zeros(2)
    cache.add(None, (x, x), "call")
    for other in [0.0, 0.0], None, "text", np.ma.array(x):
        assert cache.find(None, (x, other)) is cache.find(None, (other, x)) is None
    assert cache.find([], (x, x)) is None


def test_the_oldest_calls_are_evicted():
    cache, x = CallCache(max_keys=3), np.zeros(100)
    for n in range(5):
        cache.add(None, (x[:n],), n)
    assert [cache.find(None, (x[:n],)) for n in range(5)] == [None, None, 2, 3, 4]
    for n in range(MAX_PER_KEY + 1):
        cache.add(None, (x, x[:n]), n)
    assert [cache.find(None, (x, x[:n])) for n in (0, 1)] == [None, 1]
