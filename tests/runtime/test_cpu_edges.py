"""The C++ kernels at the edges of their vectors, rows, strips and tasks, between pages that can't be read."""

import ctypes
import mmap

import numpy as np
import pytest

import bnlab
from bnlab.functional import prepare
from bnlab.runtime.cpu import backend as cpu
from tests.operator.judge import BF16, F32, F64, Problem, assert_within

SHAPES = [
    (2, 3),  # less than a pair in all
    (1031, 3),  # samples joined into rows, with some left over
    (2051, 12),
    (70, 37),  # rows that end within a pair, and lines that start on odd columns
    (130, 1040),  # two strips
    (600, 64),  # whole cache lines, which can be streamed
    (110, 7, 3, 7),  # short planes as columns
    (130, 45, 5, 5),  # several strips of them
    (5, 35, 17),  # an odd sample left over, and more channels than a batch
    (4, 48, 7, 7),
    (90, 35, 5, 7),  # short planes in many samples: split by rows in the cache, and resident past it
    (3, 2, 2 * 2048 + 5),  # a piece that ends just short of its plane
    (3, 2, 129, 131),  # planes cut between tasks
]


def fenced(array, at_end):
    """A copy that starts, or ends, at a page whose reading kills the process."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + room):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE + (room - array.nbytes) * at_end)
    copy[...] = array
    return copy


@pytest.fixture(params=["in cache", "past it"])
def cache(request, monkeypatch):
    monkeypatch.setattr(prepare, "_prepared", type(prepare._prepared)())
    monkeypatch.setattr(cpu, "_cache_bytes", lambda: 2**40 if request.param == "in cache" else 0)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize(
    ("dtype", "fused"), [(F32, True), (BF16, False), (BF16, True), (F64, False)], ids=str
)
def test_no_access_leaves_its_tensor(dtype, fused, monkeypatch):
    for at_end in (False, True):
        # The results, too.
        def allocator(_, shape, dtype, order, at_end=at_end):
            return lambda: fenced(np.empty(shape, dtype), at_end)

        prepare._prepared.clear()
        monkeypatch.setattr(cpu.NumPy, "allocator", allocator)
        for shape in SHAPES:
            p = Problem.draw(shape, dtype, fused=fused, offset=30)
            p.x, p.dy = fenced(p.x, at_end), fenced(p.dy, at_end)
            p.residual = fenced(p.residual, at_end) if fused else None
            p.check_all("cpu")
            p.check_train("cpu", strategy="split")
            p.check_backward("cpu", strategy="split")


def test_many_channels_with_empty_planes():
    Problem.draw((2, 200_000, 0)).check_all("cpu")


def test_the_zeros_of_a_relu_do_not_bias_the_variance(rng):
    x = np.maximum(rng.standard_normal((8, 64, 56, 56), F32) - 1, 0)
    true = x.var((0, 2, 3), dtype=F64)
    assert_within(bnlab.batch_norm_train(x, None, None)[2], true, 1e-7 * true)


@pytest.mark.parametrize("strategy", ["resident", "split"])
def test_a_pivot_far_from_the_mean_is_replaced(strategy, rng):
    # Zeros wherever the kernel might sample a plane, in data that is otherwise far from zero.
    x = rng.standard_normal((1, 2, 9 * 1800), F32) + 1000
    x[..., :16] = x[..., 9000:9016] = 0
    true = x.var((0, 2), dtype=F64)
    assert_within(bnlab.batch_norm_train(x, None, None, strategy=strategy)[2], true, 1e-6 * true)
