// Inference on (N, C, HW) = (2, 3, 5), with 2 blocks of 16 threads: one for each element, and two
// to spare. y = (x - mean[c]) / sqrt(var[c] + eps) * scale[c] + bias[c].
// Which channel c does element i belong to?
__global__ void channels(const float* x, const float* scale, const float* bias, const float* mean,
                         const float* var, float* y, int N, int C, int HW, float eps) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  // SOLUTION
  if (i >= N * C * HW) return;
  int c = i / HW % C;
  y[i] = (x[i] - mean[c]) / sqrtf(var[c] + eps) * scale[c] + bias[c];
  // END
}
