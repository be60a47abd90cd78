"""Times the emulator, as `bnlab.Kernel` runs it, against Numba's CUDA simulator. Needs `pip install numba`.

Both are CPU times for programs that stand in for a GPU. They say nothing of a GPU's speed.
"""

import os
import sys
import timeit

import numpy as np

import bnlab

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
from numba import cuda, float32

BLOCKS, THREADS = 16, 256

SOURCE = """
__global__ void reduce(const float* x, float* sums) {
  __shared__ float part[256];
  const int t = threadIdx.x;
  part[t] = x[blockIdx.x * 256 + t];
  __syncthreads();
  for (int half = 128; half > 0; half /= 2) {
    if (t < half) part[t] += part[t + half];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = part[0];
}
__global__ void per_sample(const float* x, const float* mean, const float* var, const float* scale,
                           const float* bias, float* y, int C) {
  for (int c = threadIdx.x; c < C; c += blockDim.x)
    y[blockIdx.x * C + c] = (x[blockIdx.x * C + c] - mean[c]) * scale[c] / sqrtf(var[c] + 1e-5f) + bias[c];
}"""


@cuda.jit
def reduce(x, sums):
    part = cuda.shared.array(THREADS, float32)
    t = cuda.threadIdx.x
    part[t] = x[cuda.blockIdx.x * THREADS + t]
    cuda.syncthreads()
    half = THREADS // 2
    while half:
        if t < half:
            part[t] += part[t + half]
        cuda.syncthreads()
        half //= 2
    if t == 0:
        sums[cuda.blockIdx.x] = part[0]


def seconds(title, run, result, expected, repeat=5):
    """The median, after one run that compiles and is checked."""
    result[...] = np.nan
    run()
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    median = np.median(timeit.repeat(run, number=1, repeat=repeat))
    print(f"{title:<58}{median * 1e3:10.1f} ms")
    return median


def main():
    rng = np.random.default_rng(0)
    x, sums = rng.random(BLOCKS * THREADS, np.float32), np.zeros(BLOCKS, np.float32)
    check = sums, x.reshape(BLOCKS, -1).sum(1)
    kernel, title = bnlab.Kernel(SOURCE, "reduce"), f"Reduction, {BLOCKS} blocks of {THREADS}"
    ours = seconds(
        f"{title}: Kernel, all checks on",
        lambda: kernel.launch(BLOCKS, THREADS, x, sums, backend="emulator"),
        *check,
    )
    theirs = seconds(
        f"{title}: Numba's simulator", lambda: reduce[BLOCKS, THREADS](x, sums), *check, repeat=3
    )
    print(f"The emulator is {theirs / ours:.0f} times faster (the aim is 100).")

    x = rng.random((1025, 512, 1, 1), np.float32)
    y, (scale, bias, mean, var) = np.empty_like(x), rng.random((4, 512), np.float32) + 0.5
    check = y, bnlab.reference.batch_norm(x, scale, bias, mean, var)
    kernel = bnlab.Kernel(SOURCE, "per_sample")
    runs = {
        "Kernel, all checks on": lambda: kernel.launch(
            1025, 256, x, mean, var, scale, bias, y, 512, backend="emulator"
        ),
        "batch_norm": lambda: bnlab.batch_norm(x, scale, bias, mean, var, backend="emulator", out=y),
    }
    slowest = max(seconds(f"(1025, 512, 1, 1): {name}", run, *check) for name, run in runs.items())
    return 0 if theirs >= 100 * ours and slowest < 1 else 1


if __name__ == "__main__":
    sys.exit(main())
