// x (rows x K, in shared memory) times the weights (K x N). A thread sums four rows of one column,
// so neighbouring threads read neighbouring weights. finish(row, column, sum) gets each result.
template <int K, int N, class Real, class Finish>
FORMULA void layer(const Real* x, int rows, const Real* __restrict__ weights, Finish finish) {
  __syncthreads();  // x must be whole before any thread reads it
  for (int item = threadIdx.x; item < (rows + 3) / 4 * N; item += blockDim.x) {
    const int first = item / N * 4, column = item % N;
    Real sums[4] = {};
    for (int k = 0; k < K; ++k) {
      const Real weight = weights[k * N + column];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += x[min(first + i, rows - 1) * K + k] * weight;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i < rows) finish(first + i, column, sums[i]);
  }
}
