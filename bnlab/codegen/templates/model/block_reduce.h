// Combines one value from each of a block's THREADS threads, in a fixed order, and gives all of them the result.
template <int THREADS, class Combine> FORMULA double across_block(double value, Combine combine) {
  __shared__ double values[THREADS];
  values[threadIdx.x] = value;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
  }
  __syncthreads();
  return values[0];
}
