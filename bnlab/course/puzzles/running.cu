// Thread c updates channel c's running variance in place, as PyTorch does: it moves a share `momentum`
// of the way towards the batch's unbiased variance. var is the biased variance of `count` values.
__global__ void running(const float* var, float* running_var, int count, float momentum) {
  // SOLUTION
  int c = threadIdx.x;
  running_var[c] += momentum * (var[c] * count / (count - 1) - running_var[c]);
  // END
}
