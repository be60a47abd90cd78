"""What is particular to the C++ kernels: conversions of halves, streaming, threads, other processors."""

import platform

import numpy as np
import pytest

import bnlab
from bnlab import reference
from bnlab.dtypes import BFLOAT16, FLOAT16
from bnlab.functional import prepare, programs
from bnlab.runtime.cpu import backend as cpu


@pytest.fixture
def afresh():
    """Forget prepared calls, so that a patched setting takes effect, and again afterwards."""

    def forget():
        prepare._prepared.clear()
        programs.program.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.usefixtures("afresh")
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_every_half_is_widened_and_rounded_as_numpy_does(dtype, portable, monkeypatch):
    if portable:
        if platform.machine() != "x86_64":
            pytest.skip("only x86 has code of its own to turn off")
        monkeypatch.setattr(cpu, "FLAGS", (*cpu.FLAGS, "-march=x86-64"))
    # Products that are exact in float32, so that the one rounding is the store's: ties and subnormals too.
    scale = np.array([1, 1.5, 2.0**-5, 1.0078125, 100], np.float32)
    x = np.tile(np.arange(65536, dtype=np.uint16).view(dtype), (1, scale.size, 1))
    y = bnlab.batch_norm(x, scale, None, 0 * scale, np.ones_like(scale), eps=0)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * scale[:, None]).astype(dtype)
        np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))


@pytest.mark.usefixtures("afresh")
@pytest.mark.parametrize("shape", [(24, 64, 7, 7), (3, 5, 71, 71), (9001, 19)])
def test_streaming_stores(shape, rng, monkeypatch):
    monkeypatch.setattr(cpu, "_cache_bytes", lambda: 0)
    x = rng.standard_normal(shape, np.float32)
    scale = np.ones(shape[1], np.float32)
    y, mean, var, _ = bnlab.batch_norm_train(x, scale, scale, poison=True)
    assert y.ctypes.data % 64 == 0
    for result in y, bnlab.batch_norm(x, scale, scale, mean, var, poison=True):
        np.testing.assert_allclose(result, reference.batch_norm_train(x, scale, scale)[0], atol=2e-6)


@pytest.mark.parametrize("shape", [(16, 3, 90, 90), (40000, 24)])
def test_the_bits_do_not_depend_on_the_thread_count(shape, rng):
    x, before = rng.standard_normal(shape, np.float32), bnlab.get_num_threads()
    scale, results = np.ones(shape[1], np.float32), set()
    try:
        for count in (1, 2, 7):
            bnlab.set_num_threads(count)
            results.add(b"".join(each.tobytes() for each in bnlab.batch_norm_train(x, scale, scale)))
    finally:
        bnlab.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**6])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(bnlab.BnlabError, match="thread count"):
        bnlab.set_num_threads(count)
