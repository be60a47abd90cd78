"""`bnlab cuda` through nvcc. A program must print on a GPU what it prints on the emulator."""

import shutil

import pytest

import bnlab
from tests.compile.windows import blocks

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]
each_place = pytest.mark.parametrize(
    "where", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_GPU)]
)

# Only what CUDA defines to the bit, and what no order of threads can change.
PROGRAM = r"""#include <cstdio>
#include <cstdlib>
#include <cuda_fp16.h>
__constant__ int offset;
__global__ void warps(int* y) {
  const int t = threadIdx.x;
  int sum = t * t;
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  y[t] = sum + __shfl_down_sync(~0u, t, 3, 8) + __shfl_up_sync(~0u, t, 5);
  y[t] += __popc(__ballot_sync(~0u, t % 3 == 0)) + __syncthreads_count(t % 5 == 0);
}
__global__ void transpose(int* y) {
  __shared__ int tile[8][9];
  const int i = threadIdx.y * 8 + threadIdx.x;
  tile[threadIdx.y][threadIdx.x] = i + offset;
  __syncthreads();
  y[i] = tile[threadIdx.x][threadIdx.y];
}
__global__ void histogram(int* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(y + i * i % 61, SCALE);
  atomicMax(y + 63, i * 7 % 1000);
}
__global__ void rounding(int* y) {
  const float x = (int(threadIdx.x) - 32) * 0.25f, third = x / 3;
  y[threadIdx.x] = __float2int_rn(x) + __float_as_int(__half2float(__float2half(third))) / 4
                   + __float_as_int(fmaf(third, 3, -x)) / 8 + __float_as_int(sqrtf(fabsf(x))) % 1024;
}
__global__ void greet(int n) { printf("device %d %.2f\n", n, n / 4.0); }

void show(const char* name, int* y) {
  int host[64];
  const cudaError_t error = cudaMemcpy(host, y, sizeof host, cudaMemcpyDeviceToHost);
  printf("%s %s", name, cudaGetErrorName(error));
  for (int value : host) printf(" %d", value);
  puts("");
  cudaMemset(y, 0, sizeof host);
}
int main(int, char** argv) {
  int *y, n = atoi(argv[1]);
  cudaMalloc(&y, 64 * sizeof(int));
  cudaMemcpyToSymbol(offset, &n, sizeof n);
  warps<<<1, 64>>>(y); show("warps", y);
  transpose<<<1, dim3(8, 8)>>>(y); show("transpose", y);
  histogram<<<9, 96>>>(y); show("histogram", y);
  rounding<<<1, 64>>>(y); show("rounding", y);
  greet<<<1, 1>>>(n); cudaDeviceSynchronize();
  cudaFree(y);
  return n;
}
"""


@each_place
def test_the_command_prints_what_the_emulator_does(where, cli, tmp_path):
    (path := tmp_path / "main.cu").write_text(PROGRAM)
    result, emulated = (
        cli("cuda", path, "-D", "SCALE=3", "--backend", each, "--", 7) for each in (where, "emulator")
    )
    assert result.code == 7, result.err
    assert ("Ran on the GPU" in result.err) == (where == "cuda")
    assert result.out.count("cudaSuccess") == 4
    assert "transpose cudaSuccess 7 15 23 " in result.out
    assert result.out.endswith("device 7 1.75\n")
    assert result.out == emulated.out


@each_place
def test_a_generated_cnn_passes_its_own_check(where, tmp_path):
    """Sums round differently where nvcc fuses a multiply and an add, so the program's tolerance judges."""
    run = bnlab.run_cuda(bnlab.generate(blocks().proto, tmp_path).main, backend=where, echo=False)
    assert (run.status, run.backend) == (0, where), run.output
    assert "PASS" in run.output
    assert "FAIL" not in run.output
