// One block, with one thread for each element. Subtract the mean: y[i] = x[i] - mean.
// A thread finds its number in threadIdx.x.
__global__ void centre(const float* x, float* y, float mean) {
  // SOLUTION
  y[threadIdx.x] = x[threadIdx.x] - mean;
  // END
}
