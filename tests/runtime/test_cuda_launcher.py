"""The cuda back end's own Python, with the emulator standing where the driver would. No GPU is involved."""

import contextlib
import ctypes
import gc
import re
from types import SimpleNamespace
from weakref import WeakKeyDictionary, ref

import numpy as np
import pytest

import bnlab
from bnlab import reference
from bnlab.codegen.program import Buffer
from bnlab.doctor import diagnose
from bnlab.dtypes import FLOAT32
from bnlab.functional.programs import program
from bnlab.runtime import cxx, emulator
from bnlab.runtime.arrays.libraries import CuPy, NumPy
from bnlab.runtime.cuda import backend as cuda
from bnlab.runtime.cuda import cublas, devices, nvrtc
from bnlab.runtime.emulator.backend import FACTS

CONTEXT_OF_ONE = 101


class OnDeviceOne(NumPy):
    def stream(self):
        return lambda: 77


class Driver:
    """Reads arguments as cuLaunchKernel does: through a table of pointers, by the kernel's types."""

    def __init__(self):
        self.context, self.created, self.seen, self.pooled = 0, set(), [], True

    def retain(self, device):
        self.created.add(device)
        return 100 + device

    @contextlib.contextmanager
    def using_allocator(self, allocator):
        self.pooled = allocator is not None
        yield
        self.pooled = True

    def load(self, source, device):
        return SimpleNamespace(function=lambda name: SimpleNamespace(ptr=(source, name)))

    def launch(self, function, gx, gy, gz, bx, by, bz, shared, stream, table, extra):
        source, name = function
        parameters = re.search(rf"{name}\((.*?)\)", source, re.S)[1].split(",")
        types = [ctypes.c_double if each.split()[0] == "double" else ctypes.c_longlong for each in parameters]
        slots = (ctypes.c_void_p * len(types)).from_address(table)
        args = [c_type.from_address(slot).value for c_type, slot in zip(types, slots, strict=True)]
        emulator.load(source).launch(name, (gx, gy, gz), (bx, by, bz), args, shared)
        self.seen.append((name, self.context, stream))


@pytest.fixture
def driver(monkeypatch):
    """There is no setDevice and no Device here: either makes a context on the device that it restores."""
    driver = Driver()
    calls = SimpleNamespace(
        launchKernel=driver.launch,
        ctxGetCurrent=lambda: driver.context,
        ctxSetCurrent=lambda context: setattr(driver, "context", context),
    )
    runtime = SimpleNamespace(getDevice=lambda: 0)
    fake = SimpleNamespace(runtime=runtime, driver=calls, using_allocator=driver.using_allocator)
    monkeypatch.setattr(devices, "cupy", lambda: SimpleNamespace(cuda=fake))
    monkeypatch.setattr(devices, "context", driver.retain)
    monkeypatch.setattr(cuda, "_load", driver.load)
    monkeypatch.setattr(cuda, "_modules", WeakKeyDictionary())
    monkeypatch.setattr(cuda, "_can_overlap", lambda device: False)
    return driver


@pytest.mark.parametrize("context", [0, 100, CONTEXT_OF_ONE], ids=["none", "another", "its own"])
def test_arguments_stream_context_and_alignment(driver, context, rng):
    driver.context = context
    train = program("cuda", "train", (("x", FLOAT32), ("scale", FLOAT32)), False, False)
    sizes = {"outer": 3, "channels": 5, "inner": 8}
    run = cuda.Cuda().bind(train, sizes | FACTS, OnDeviceOne(1), "split").run

    memory, scale = rng.standard_normal(121, np.float32), rng.standard_normal(5, np.float32)
    for x, scalar in (memory[:-1], False), (memory[1:], True):
        results = [np.full(120, np.nan, np.float32), *np.full((3, 5), np.nan)]
        run(*(each.ctypes.data for each in (x, scale, *results)), 0.25)
        expected = reference.batch_norm_train(x.reshape(3, 5, 8), scale, None, eps=0.25)
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_allclose(ours, theirs.ravel(), atol=1e-6)
        assert ("scalar" in driver.seen[-1][0]) == scalar
    assert [each[1:] for each in driver.seen] == [(CONTEXT_OF_ONE, 77)] * 6
    assert (driver.context, driver.created) == (context, {1})


@pytest.mark.parametrize(("device", "left"), [(0, 100), (1, 0)])
def test_a_thread_with_no_context_keeps_only_its_own_devices(driver, device, left):
    with devices.on(device):
        assert driver.context == 100 + device
    assert (driver.context, driver.created) == (left, {device})


def test_constants_bypass_the_pool_and_are_freed_only_at_an_upload(driver, monkeypatch):
    class Uploaded:
        data = SimpleNamespace(ptr=8)

    def upload(kind, array):
        assert (driver.pooled, driver.context) == (False, CONTEXT_OF_ONE)
        uploads.append(ref(uploaded := Uploaded()))
        return uploaded

    def constant():
        return Buffer("weights", FLOAT32, 1, "constant", data=np.ones(1))

    uploads = []
    monkeypatch.setattr(CuPy, "from_numpy", upload)
    cuda._constant(kept := constant(), 1)
    cuda._constant(constant(), 1)
    gc.collect()
    assert [each() is not None for each in uploads] == [True, True]
    cuda._constant(kept, 1)
    cuda._constant(constant(), 1)
    assert [each() is not None for each in uploads] == [True, False, True]


# cuBLAS's documented meaning, column-major, with its header's types.
GEMM = """
#include <cstdint>
extern "C" {
void* stream;
int cublasCreate_v2(void** handle) { return *handle = &stream, 0; }
int cublasSetStream_v2(void* handle, void* to) { return stream = to, handle != &stream; }
#define GEMM(name, T) \\
  int name(void*, int ta, int tb, int64_t m, int64_t n, int64_t k, const T* alpha, const T* a, int64_t lda, \\
           const T* b, int64_t ldb, const T* beta, T* c, int64_t ldc) { \\
    if (lda < (ta ? k : m) || ldb < (tb ? n : k) || ldc < m) return 7; \\
    for (int i = 0; i < m; i++) for (int j = 0; j < n; j++) { \\
      T sum = 0; \\
      for (int l = 0; l < k; l++) \\
        sum += a[ta ? l + i * lda : i + l * lda] * b[tb ? j + l * ldb : l + j * ldb]; \\
      c[i + j * ldc] = *alpha * sum + (*beta ? *beta * c[i + j * ldc] : 0); \\
    } \\
    return 0; \\
  }
GEMM(cublasSgemm_v2_64, float) GEMM(cublasDgemm_v2_64, double)
}"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_product_goes_to_cublas_on_the_stream(driver, monkeypatch, rng, dtype, transpose_a, transpose_b):
    library = ctypes.CDLL(str(cxx.build_library(GEMM)))
    monkeypatch.setattr(cublas, "K_CHUNK", 2)
    monkeypatch.setattr(cublas, "_library", lambda: library)
    monkeypatch.setattr(cublas, "_handle", cublas._handle.__wrapped__)
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in ((3, 5), (5, 7)))
    stored = (
        a.T.copy() if transpose_a else a,
        b.T.copy() if transpose_b else b,
        np.full((3, 7), np.nan, dtype),
    )
    run = cublas.product(1, np.dtype(dtype), 3, 5, 7, transpose_a, transpose_b)
    run(*(each.ctypes.data for each in stored), 1 << 40)
    np.testing.assert_array_equal(stored[2], a @ b)
    assert ctypes.c_void_p.in_dll(library, "stream").value == 1 << 40


@pytest.fixture
def card(driver, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: "13.0")
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 80, 86, 90, 100, 120])
    monkeypatch.setattr(devices, "facts", lambda device: FACTS)
    return lambda capability: monkeypatch.setattr(devices, "capability", lambda device: capability)


@pytest.mark.parametrize(("capability", "target"), [(75, "sm_75"), (89, "sm_86"), (103, "sm_100")])
def test_a_card_gets_the_nearest_code_that_it_runs(card, driver, capability, target):
    card(capability)
    assert (devices.architecture(0), bnlab.cuda_backend()) == (target, "cuda")
    assert not driver.created


@pytest.mark.parametrize(("capability", "remedy"), [(61, "cuda12"), (70, "cuda12"), (130, "newer NVRTC")])
def test_a_card_that_nvrtc_cannot_serve_is_named(card, capability, remedy):
    card(capability)
    assert bnlab.cuda_backend() == "emulator"
    assert re.search(rf"capability {capability / 10}.*NVRTC 13.0.*{remedy}", diagnose().backends["cuda"])
