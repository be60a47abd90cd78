import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnlab
from bnlab.errors import BackendError, InputError, KernelError
from bnlab.kernel import nvidia
from bnlab.runtime import arrays
from bnlab.runtime.cuda import nvrtc

SOURCE = """
typedef float real;
struct Affine { float a; int b; };
namespace mine {
__global__ void scale(const real* __restrict__ x, real y[], int n, float s) {
  if (threadIdx.x < n) y[threadIdx.x] = x ? x[threadIdx.x] * s : s;
}
}
__global__ void values(double* y, Affine f, float2 v, bool flag, unsigned char c, size_t n, const void* any) {
  y[0] = 1.0 * f.a + f.b + v.y + flag + c + n + *(const short*)any;
}
__global__ void wide(const float4* x, float4* y) { *y = *x; }
"""
scale = bnlab.Kernel(SOURCE, "mine::scale")
X = np.arange(8, dtype="f")


def test_parameters_come_from_the_compiler():
    facts = [(p.name, p.dtype, p.pointer, p.const) for p in scale.parameters]
    assert facts == [
        ("x", "f4", True, True),
        ("y", "f4", True, False),
        ("n", "i4", False, False),
        ("s", "f4", False, False),
    ]


def test_nvrtc_sees_the_same_signature():
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")

    for name in "mine::scale", "values":
        cubin, symbol, parameters = nvidia.build(SOURCE, name, "sm_75")
        assert symbol.encode() in cubin
        assert parameters == bnlab.Kernel(SOURCE, name).compile("emulator")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X, X, 8), r"takes 4 arguments \(x: float32 array, y: .*got 3"),
        ((X.astype("d"), X, 8, 1), r"Argument 1 .*x: float32 array.*float64"),
        ((X.astype(">f4"), X, 8, 1), ">f4"),
        (([1.0], X, 8, 1), "is a pointer.*not list"),
        ((X, 8, X, 1), "Argument 2 .* is a pointer"),
        ((X, X[::2], 4, 1), "not contiguous"),
        ((X, X, X, 1), "is a number"),
        ((X, X, 8.0, 1), "whole number"),
        ((X, X, 2**31, 1), "can't hold"),
        ((X, X, 8, 1e39), "can't hold"),
        ((X, X, 8, "1"), "is a number"),
        ((X, np.frombuffer(bytes(32), "f"), 8, 1), "read-only"),
    ],
)
def test_bad_argument(args, message, cuda_backend):
    with pytest.raises(InputError, match=message):
        scale.launch(1, 8, *args, backend=cuda_backend)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bnlab.Kernel(SOURCE, "scal"), "It has: mine::scale, values, wide"),
        (lambda: bnlab.Kernel(SOURCE, "wide); int x("), "not a function's name"),
        (lambda: bnlab.Kernel(b"", "k"), "text or as a file's path"),
        (lambda: scale.launch(1.5, 8, X, X, 8, 1), "whole numbers"),
        (lambda: scale.launch((1, 1, 1, 1), 8, X, X, 8, 1), "one to three"),
        (lambda: scale.launch(1, 8, X, X, 8, 1, backend="cpu"), "not on 'cpu'"),
        (lambda: scale.launch(1, 8, X, X, 8, 1, timeout=0), "positive"),
    ],
)
def test_bad_call(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_no_gpu_is_not_papered_over():
    if bnlab.cuda_backend() == "cuda":
        pytest.skip("this machine has a GPU")
    with pytest.raises(BackendError):
        scale.launch(1, 8, X, X, 8, 1, backend="cuda")
    with pytest.raises(BackendError, match="needs a GPU"):
        scale.time(1, 8, X, X, 8, 1)


@pytest.mark.gpu
def test_time_leaves_the_result_of_one_launch():
    x = X.copy()
    assert 0 < scale.time(1, 8, x, x, 8, 2) < 1
    assert (x == 2 * X).all()


@pytest.mark.parametrize(
    "kind", ["torch", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("torch-cuda", "cupy"))]
)
def test_other_kinds_of_array(kind, cuda_backend):
    pytest.importorskip(kind.partition("-")[0])
    x, y = arrays.from_numpy(X.copy(), kind), arrays.from_numpy(np.zeros(10, "f"), kind)
    scale.launch(1, 8, x, y[1:9], np.int64(8), np.float64(2), backend=cuda_backend)
    assert arrays.to_numpy(y).tolist() == [0, *(2 * X), 0]


def test_values_null_and_empty(cuda_backend):
    y, affine = np.zeros(1), np.array((0.5, 2), "f4,i4")
    args = affine, np.float32([0, 10]), True, 200, 2**40, np.int16([1000])
    bnlab.Kernel(SOURCE, "values").launch(1, 1, y, *args, backend=cuda_backend)
    assert y == 2**40 + 1213.5
    y = np.zeros(8, "f")
    scale.launch(1, 8, None, y, 8, 3, backend=cuda_backend)
    scale.launch(1, 8, X[:0], y[:0], 0, 1, backend=cuda_backend)
    assert (y == 3).all()


def test_arrays_that_overlap_still_do():
    x = X.copy()
    scale.launch(1, 8, x, x, 8, 2, backend="emulator")
    assert (x == 2 * X).all()
    with pytest.raises(KernelError, match="Race"):
        scale.launch(1, 7, x[:-1], x[1:], 7, 3, backend="emulator")


def test_a_misaligned_view_stays_misaligned(cuda_backend):
    wide, y = bnlab.Kernel(SOURCE, "wide"), np.zeros(4, "f")
    wide.launch(1, 1, X[4:], y, backend=cuda_backend)
    assert (y == X[4:]).all()
    with pytest.raises(KernelError, match=r"(?i)misaligned"):
        wide.launch(1, 1, X[1:], y, backend=cuda_backend)


def scaled(s):
    y = np.zeros(8, "f")
    scale.launch(1, 8, X, y, 8, s, backend="emulator")
    return y[1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_children():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scaled, range(20))) == list(range(20))
    child = multiprocessing.get_context("fork").Process(target=lambda: 1 / (scaled(5).item() == 5))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert scaled(6) == 6


def test_a_gpu_kernel_finds_the_headers_of_libcudacxx():
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    if not nvrtc.headers("cccl"):
        pytest.skip("cuda-toolkit[cccl] is not installed")
    source = "#include <cuda/std/cstdint>\n__global__ void k(cuda::std::int32_t* y) { *y = 1; }"
    assert nvidia.build(source, "k", "sm_90")[1] == "_Z1kPi"
