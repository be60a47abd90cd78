// One block of 16 threads for each row of x, which is (2, 16). mean[row] is the row's mean.
// Add in shared memory, halving the number of working threads in each round.
__global__ void tree(const float* x, float* mean) {
  __shared__ float part[16];
  int t = threadIdx.x;
  part[t] = x[blockIdx.x * 16 + t];
  // SOLUTION
  for (int half = 8; half > 0; half /= 2) {
    __syncthreads();
    if (t < half) part[t] += part[t + half];
  }
  if (t == 0) mean[blockIdx.x] = part[0] / 16;
  // END
}
