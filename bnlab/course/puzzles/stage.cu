// x is (N, C) = (6, 4), one thread for each element: y = x / sqrt(var[c] + eps).
// Read each var[c] only once: let C threads put the factors in shared memory for all to use.
__global__ void stage(const float* x, const float* var, float* y, int C, float eps) {
  __shared__ float factor[4];
  int t = threadIdx.x;
  // SOLUTION
  if (t < C) factor[t] = 1 / sqrtf(var[t] + eps);
  __syncthreads();
  y[t] = x[t] * factor[t % C];
  // END
}
