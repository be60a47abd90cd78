// Channels last: x is (N, C) = (8, 8), and one block has 8 x 8 threads. y[n][c] = x[n][c] - mean[c].
// One of threadIdx.x and threadIdx.y is the channel. Choose so that the accesses are coalesced.
__global__ void columns(const float* x, const float* mean, float* y, int C) {
  // SOLUTION
  int n = threadIdx.y, c = threadIdx.x;
  y[n * C + c] = x[n * C + c] - mean[c];
  // END
}
