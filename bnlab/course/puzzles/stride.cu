// One block of 16 threads for each sample, which has size = 56 elements. y = x - mean, in a loop.
// In each round, neighbouring threads must touch neighbouring elements.
__global__ void stride(const float* x, float* y, float mean, int size) {
  // SOLUTION
  int first = blockIdx.x * size;
  for (int j = threadIdx.x; j < size; j += blockDim.x) y[first + j] = x[first + j] - mean;
  // END
}
