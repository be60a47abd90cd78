"""The unchecked, in-process emulator that the back end uses."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bnlab.errors import InputError, KernelError
from bnlab.runtime import emulator

SOURCE = """
extern "C" __global__ void __launch_bounds__(1024) sum(const double* x, double* out, long long n) {
  extern __shared__ __align__(16) unsigned char raw[];
  double* warps = (double*)raw;
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  double v = i < n ? x[i] : 0;
  for (int k = 16; k; k /= 2) v += __shfl_xor_sync(~0u, v, k);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = v;
  __syncthreads();
  if (threadIdx.x) return;
  for (int w = 1; w < blockDim.x / 32; w++) v += warps[w];
  out[blockIdx.x] = v;
}
extern "C" __global__ void __launch_bounds__(64) stall() { if (threadIdx.x) __syncthreads(); }
"""


def total(n, block=96):
    out = np.zeros(-(-n // block))
    emulator.load(SOURCE).launch(
        "sum", (len(out), 1, 1), block, [np.arange(n, dtype="d"), out, n], shared=256
    )
    return out.sum() - n * (n - 1) / 2


@pytest.mark.parametrize("block", [32, 96, 1024])
def test_reduction(block):
    assert total(5000, block) == 0


def test_a_fault_leaves_the_module_usable():
    module = emulator.load(SOURCE)
    for block, message in (64, "Divergent barrier"), (65, "__launch_bounds__"), (1025, "at most 1024"):
        with pytest.raises(KernelError, match=message):
            module.launch("stall", 1, block, [])
        assert total(500) == 0
    with pytest.raises(InputError, match="sum, stall"):
        module.launch("other", 1, 1, [])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_a_fork_among_them():
    with ThreadPoolExecutor(4) as pool:
        errors = pool.map(total, range(50_000, 50_016))
        child = multiprocessing.get_context("fork").Process(target=lambda: 1 / (total(500).item() == 0))
        child.start()
        child.join(60)
        assert not any(errors)
    assert child.exitcode == 0
