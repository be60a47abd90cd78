// y = x - mean for n = 27 elements with 8 threads. Thread t moves elements 4t to 4t + 3 as one float4
// if all four exist, and what is left of them one by one if not.
__global__ void vectors(const float* x, float* y, float mean, int n) {
  int i = 4 * threadIdx.x;
  // SOLUTION
  if (i + 4 <= n) {
    float4 v = *(const float4*)(x + i);
    *(float4*)(y + i) = make_float4(v.x - mean, v.y - mean, v.z - mean, v.w - mean);
  } else {
    for (int j = i; j < i + 4 && j < n; j++) y[j] = x[j] - mean;
  }
  // END
}
