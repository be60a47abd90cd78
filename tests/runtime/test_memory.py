"""Large results reuse memory, but never memory that someone still holds."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnlab
from bnlab.runtime import memory

X = np.ones((512, 1024), np.float32)
ZEROS, ONES = np.zeros(1024, np.float32), np.ones(1024, np.float32)


def scaled(factor, x=X):
    return bnlab.batch_norm(x, ONES * factor, None, ZEROS, ONES, eps=0)


def test_a_dropped_result_is_reused():
    address = scaled(1).ctypes.data
    assert scaled(2).ctypes.data == address


@pytest.mark.parametrize(
    "hold", [lambda y: y, lambda y: y[3:5].T[7], memoryview, lambda y: y.flat, lambda y: y.base]
)
def test_any_view_keeps_its_values(hold):
    held = hold(scaled(3))
    for _ in range(3):
        scaled(5)
    values = np.asarray(held)
    assert (values.view(np.float32) == 3).all()


def test_a_tensor_keeps_its_values_through_a_view_and_through_autograd():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    x, weight = torch.from_numpy(X), torch.ones((), requires_grad=True)
    row, product = scaled(3, x)[0].numpy(), scaled(4, x) * weight
    for _ in range(3):
        scaled(5, x)
    product.mean().backward()
    assert (row == 3).all()
    assert weight.grad == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.untyped_storage().resize_(0),
        lambda y: y.resize_(2 * y.numel()),
        lambda y: y.resize_(0),
        lambda y: y.share_memory_(),
        lambda y: y.numpy(),
    ],
    ids=["freed", "grown", "emptied", "shared", "viewed by NumPy"],
)
def test_a_tensor_is_as_good_as_any_other_whatever_became_of_the_last(change):
    x = pytest.importorskip("torch", reason="needs PyTorch").from_numpy(X)
    change(scaled(3, x))
    y = scaled(5, x)
    storage = y.untyped_storage()
    assert (storage.nbytes(), storage.resizable(), storage.is_shared()) == (X.nbytes, True, False)
    assert (y == 5).all()


def test_a_tensors_memory_is_reused_unless_its_storage_is_held():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    x = torch.from_numpy(X)
    memory.release()
    storage = scaled(3, x).untyped_storage()
    for _ in range(3):
        scaled(5, x)
    assert len(memory._blocks) == 2
    assert (torch.empty(0).set_(storage) == 3).all()


def test_no_python_runs_when_a_result_is_dropped():
    """A KeyboardInterrupt that landed there would be lost."""
    results, calls = [scaled(1)], []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    results.clear()
    sys.setprofile(None)
    assert not calls


def test_threads_never_get_one_block():
    def work(factor):
        return all((scaled(factor) == factor).all() for _ in range(50))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 3 << 20)
    for extra in range(10):
        memory.take((1 << 20) + extra)
    memory.take(4 << 20)
    assert 0 < sum(block.size for block in memory._blocks) <= 3 << 20
    memory.release()
    assert not memory._blocks
