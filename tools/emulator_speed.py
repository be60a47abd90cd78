"""Times the emulator, and Numba's CUDA simulator if Numba is installed.

Both are CPU times for programs that stand in for a GPU. They say nothing of a GPU's speed.
"""

import math
import os
import sys
import timeit
from functools import partial
from importlib.util import find_spec

import numpy as np

import bnlab

BLOCKS, THREADS = 16, 256
OPERATOR = "(1025,512,1,1) through bnlab.batch_norm"
KERNEL = "the same through bnlab.Kernel, with every check on"
REDUCTION = f"a shared-memory reduction, {BLOCKS} blocks of {THREADS}, with every check on"
NUMBA = "the same in Numba's CUDA simulator"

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


def numba_reduce():
    """The same reduction, for Numba's simulator."""
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    global cuda  # the simulator swaps this name in the kernel's globals
    from numba import cuda, float32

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

    return reduce[BLOCKS, THREADS]


def seconds(run, result, expected, repeat=5):
    """The median, after one run that compiles and is checked."""
    result[...] = np.nan
    run()
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    return float(f"{np.median(timeit.repeat(run, number=1, repeat=repeat)):.3g}")


def measure(numba=True):
    """Seconds for each case. Numba's is left out if Numba is not installed."""
    rng = np.random.default_rng(0)
    x = rng.random((1025, 512, 1, 1), np.float32)
    y, (scale, bias, mean, var) = np.empty_like(x), rng.random((4, 512), np.float32) + 0.5
    check = y, bnlab.reference.batch_norm(x, scale, bias, mean, var)
    launch = partial(bnlab.Kernel(SOURCE, "per_sample").launch, backend="emulator")
    found = {
        OPERATOR: seconds(
            partial(bnlab.batch_norm, x, scale, bias, mean, var, backend="emulator", out=y), *check
        ),
        KERNEL: seconds(partial(launch, 1025, 256, x, mean, var, scale, bias, y, 512), *check),
    }

    x, sums = rng.random(BLOCKS * THREADS, np.float32), np.zeros(BLOCKS, np.float32)
    check = sums, x.reshape(BLOCKS, -1).sum(1)
    launch = partial(bnlab.Kernel(SOURCE, "reduce").launch, backend="emulator")
    found[REDUCTION] = seconds(partial(launch, BLOCKS, THREADS, x, sums), *check)
    if numba and find_spec("numba"):
        found[NUMBA] = seconds(partial(numba_reduce(), x, sums), *check, repeat=1)
    return found


def main():
    found = measure()
    for title, time in found.items():
        print(f"{title:<70}{time * 1e3:10.1f} ms")
    lead = found.get(NUMBA, math.inf) / found[REDUCTION]
    if NUMBA in found:
        print(f"The emulator is {lead:.0f} times faster than Numba's simulator (the aim is 100).")
    return 0 if lead >= 100 and max(found[OPERATOR], found[KERNEL]) < 1 else 1


if __name__ == "__main__":
    sys.exit(main())
