"""The CUDA that BN kernels use gives the same answers on the emulator and on a GPU."""

import ml_dtypes
import numpy as np
import pytest

from bnlab import Kernel

INDICES = """
__global__ void k(int* out) {
  int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  int lanes = __shfl_sync(0xffffffff, thread, 1);
  out[block * 64 + thread] = 1000 * block + lanes;
}"""

SHARED = """
#include <cuda_runtime.h>
#include <stdint.h>
#define TILE(name) __shared__ float name[2][32]
struct Pair { float a, b; };
__shared__ float outside[64];
template <class T> __device__ T* scratch() {
  extern __shared__ __align__(16) unsigned char raw[];
  return (T*)raw;
}
// __shared__ in a comment
extern "C" __global__ void k(const float* __restrict__ x, float* y, int64_t* votes) {
  TILE(tile);
  static __shared__ Pair pairs[64],
      *unused;
  __align__(16) __shared__ struct { float v[64]; } boxed;
  const int t = threadIdx.x;
  auto mirror = [](int i) { return tile[1 - i / 32][31 - i % 32]; };
  tile[t / 32][t % 32] = outside[t] = pairs[t].b = boxed.v[t] = scratch<double>()[t] = x[t];
  votes[0] = __syncthreads_count(t < 5) + 10 * __syncthreads_or(t == 9) + 100 * __syncthreads_and(t < 63);
  y[t] = mirror(t) + outside[63 - t] + pairs[63 - t].b + boxed.v[63 - t] + scratch<double>()[63 - t];
}"""

WARP = """
__global__ void k(double* out, int width) {
  const unsigned ALL = 0xffffffff;
  const int t = threadIdx.x;
  const double v = t + 0.5;
  out[t] = __shfl_sync(ALL, v, 3, width);
  out[64 + t] = __shfl_up_sync(ALL, v, 2, width);
  out[128 + t] = __shfl_down_sync(ALL, v, 2, width);
  out[192 + t] = __shfl_xor_sync(ALL, v, 5, width);
  const unsigned odd = __ballot_sync(ALL, t % 2);
  out[256 + t] = __shfl_xor_sync(t % 2 ? odd : ~odd, t, 2);
  out[320 + t] = __any_sync(ALL, t == 3) + 2 * __all_sync(ALL, t > 3)
      + 4 * __popc(__match_any_sync(ALL, t % 4));
}"""

ATOMICS = """
__global__ void k(float* f, double* d, int* n, unsigned long long* big) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  __syncthreads();
  if (threadIdx.x == 0) atomicSub(n, count);
  atomicAdd(f, i); atomicAdd(d, 0.5); atomicAdd(big, 1ull << 33);
  atomicMax(n + 1, i); atomicMin(n + 2, -i); atomicOr(n + 3, i); atomicInc((unsigned*)n + 4, 6);
}"""

HALVES = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
__device__ void narrow(double x, __half* y) { *y = __double2half(x); }
__device__ void narrow(double x, __nv_bfloat16* y) { *y = __float2bfloat16_rn(x); }
template <class H, class H2>
__global__ void k(const H* all, float* wide, const double* x, H* y, H2* pairs, H s) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  wide[i] = all[i];
  narrow(x[i], y + i);
  if (i < 32) pairs[i] = __hfma2(pairs[i], H2(s, -s), pairs[i]) + H2(H(1.0f), __shfl_xor_sync(~0u, s, 1));
}"""


def test_three_dimensional_grid_and_block(cuda_backend):
    out = np.zeros((24, 2, 32), np.int32)
    launch = Kernel(INDICES, "k").launch((2, 3, 4), (8, 4, 2), out, backend=cuda_backend)
    assert (out == 1000 * np.arange(24)[:, None, None] + np.array([[1], [33]])).all()
    assert launch.backend == cuda_backend


def test_every_form_of_shared_memory(cuda_backend):
    x, y, votes = np.arange(64, dtype="f"), np.zeros(64, "f"), np.zeros(1, np.int64)
    Kernel(SHARED, "k").launch(1, 64, x, y, votes, shared=512, backend=cuda_backend)
    assert (y == 5 * x[::-1]).all()
    assert votes == 15


@pytest.mark.parametrize("width", [32, 8])
def test_warp_operations(width, cuda_backend):
    out, t = np.zeros((6, 64)), np.arange(64)
    Kernel(WARP, "k").launch(1, 64, out, width, backend=cuda_backend)
    lane = t % width
    sources = [t - lane + 3, np.where(lane >= 2, t - 2, t), np.where(lane + 2 < width, t + 2, t), t ^ 5]
    assert (out[:4] == np.array(sources) + 0.5).all()
    assert (out[4] == t ^ 2).all()
    assert (out[5] == np.where(t < 32, 33, 34)).all()


def test_atomics(cuda_backend):
    f, d, n, big = np.zeros(1, "f"), np.zeros(1), np.zeros(5, np.int32), np.zeros(1, np.uint64)
    Kernel(ATOMICS, "k").launch(2, 50, f, d, n, big, backend=cuda_backend)
    assert (f[0], d[0], big[0], *n) == (4950, 50, 100 << 33, -100, 99, -99, 127, 100 % 7)


@pytest.mark.parametrize(("dtype", "name"), [(np.float16, "__half"), (ml_dtypes.bfloat16, "__nv_bfloat16")])
def test_halves_convert_and_round_as_numpy_does(dtype, name, cuda_backend, rng):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float64)
        x = (
            (exact + np.roll(exact, 1)) / 2 * rng.choice([1, 1 + 2**-20, 1 - 2**-20], 2**16)
        )  # on and beside ties
        x[:4] = 65520, 1e39, 1e-50, -0.0
        expected = (x if dtype == np.float16 else x.astype("f")).astype(dtype)
    wide, y, pairs = np.zeros(2**16, "f"), np.zeros(2**16, dtype), np.full((32, 2), 3, dtype)
    Kernel(HALVES, f"k<{name}, {name}2>").launch(256, 256, every, wide, x, y, pairs, 2, backend=cuda_backend)
    np.testing.assert_array_equal(wide, exact)
    assert (y.view(np.uint16) == expected.view(np.uint16))[~np.isnan(x)].all()
    assert (pairs.astype("f") == [10, -1]).all()


@pytest.mark.parametrize(
    ("dtype", "h", "name"),
    [(np.float16, "__half", "half"), (ml_dtypes.bfloat16, "__nv_bfloat16", "bfloat16")],
)
def test_intrinsics_on_pairs_of_halves(dtype, h, name, cuda_backend, rng):
    a, b = rng.choice([-2.5, -0.75, 0, 0.25, 0.5, 1.5, np.nan], (2, 64, 2))
    x = rng.normal(0, 100, 64).astype("f")
    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype("f")
    every = np.unique(every[np.isfinite(every)])
    down, up = every[np.searchsorted(every, x, "right") - 1], every[np.searchsorted(every, x)]
    cases = {
        "__lowhigh2highlow(a)": a[:, ::-1],
        f"__low2{name}2(a)": a[:, [0, 0]],
        f"__highs2{name}2(a, b)": np.c_[a[:, 1], b[:, 1]],
        "__hneg2(__habs2(a))": -abs(a),
        "__hlt2(a, b)": a < b,
        "__hgeu2(a, b)": ~(a < b),
        "__hne2(a, b)": (a < b) | (a > b),
        "__hisnan2(a)": np.isnan(a),
        "{int(__hbge2(a, b)), int(a != b)}": np.c_[(a >= b).all(1), (a != b).all(1)],
        "{__heq2_mask(a, b) & 1, __heq2_mask(a, b) >> 31}": a == b,
        "__hadd2_sat(a, b)": np.nan_to_num(a + b).clip(0, 1),
        "__hmax2_nan(a, b)": np.maximum(a, b),
        "__hfma2_relu(a, b, a)": np.maximum(a * b + a, 0),
        "h2floor(a) + h2rint(b)": np.floor(a) + np.rint(b),
        f"{{__{name}2int_rd(a.x), __{name}2uint_rn(a.y)}}": np.nan_to_num(
            np.c_[np.floor(a[:, 0]), np.rint(a[:, 1]).clip(0)]
        ),
        f"{{__float2{name}_rd(x[t]), __float2{name}_ru(x[t])}}": np.c_[down, up],
        f"{{__float2{name}_rz(x[t]), __uint2{name}_rn(t)}}": np.c_[np.where(x < 0, up, down), range(64)],
    }
    lines = "".join(f"y[{64 * i} + t] = {h}2({case.strip('{}')});\n" for i, case in enumerate(cases))
    source = f"""#include <cuda_fp16.h>
    #include <cuda_bf16.h>
    __global__ void k(const {h}2* as, const {h}2* bs, const float* x, {h}2* y) {{
      const int t = threadIdx.x;
      const {h}2 a = as[t], b = bs[t];
      {lines}
    }}"""
    y = np.zeros((len(cases), 64, 2), dtype)
    Kernel(source, "k").launch(1, 64, a.astype(dtype), b.astype(dtype), x, y, backend=cuda_backend)
    for (case, expected), got in zip(cases.items(), y.astype("f"), strict=True):
        np.testing.assert_array_equal(got, expected, case)


def test_mathematics_and_printf(cuda_backend, capsys):
    source = r"""
    #include <math.h>
    __constant__ float table[2] = {4, 9};
    __global__ void k(double* y) {
      y[0] = rsqrtf(table[0]) + sqrt(9.0) + fmaf(2, 3, 1) + pow(2.0f, 3) + fabs(-1.0f)
          + min(1u, 2u) + max(1.5f, 2.0);
      y[1] = fmaxf(NAN, 2) + isinf(INFINITY) + isfinite(FLT_MAX) + __umulhi(1u << 31, 6)
          + __float2int_rn(2.5f);
      printf("thread %d has %.1f\n", threadIdx.x, y[0]);
    }"""
    y = np.zeros(2)
    Kernel(source, "k").launch(1, 1, y, backend=cuda_backend)
    assert y.tolist() == [22.5, 9]
    assert capsys.readouterr().out == "thread 0 has 22.5\n"
