// The same, for n = 21 elements, with 3 blocks of 8 threads: three threads have nothing to do.
// Use blockIdx.x, blockDim.x and threadIdx.x.
__global__ void guard(const float* x, float* y, float mean, int n) {
  // SOLUTION
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] - mean;
  // END
}
