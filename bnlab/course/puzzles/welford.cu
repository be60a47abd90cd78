// x is (N, C) = (12, 4), with values near 1000. Thread c finds the biased variance of column c.
// Read each x once, and keep to float.
__global__ void welford(const float* x, float* var, int N, int C) {
  int c = threadIdx.x;
  // SOLUTION
  float mean = 0, m2 = 0;
  for (int n = 0; n < N; n++) {
    float v = x[n * C + c], delta = v - mean;
    mean += delta / (n + 1);
    m2 += delta * (v - mean);
  }
  var[c] = m2 / N;
  // END
}
