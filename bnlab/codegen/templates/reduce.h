// Adds across the lanes of a warp that are a multiple of `stride` apart. All of them get the total.
FORMULA Sums<double> warp_sum(Sums<double> sums, int stride = 1) {
  for (int distance = 16; distance >= stride; distance /= 2) {
    sums.first += __shfl_xor_sync(0xffffffffu, sums.first, distance);
    sums.second += __shfl_xor_sync(0xffffffffu, sums.second, distance);
  }
  return sums;
}

// Adds across a team: the threads that share threadIdx.y. Its first warp gets the total.
FORMULA Sums<double> team_sum(Sums<double> sums) {
  __shared__ Sums<double> of_warp[32];
  sums = warp_sum(sums);
  const unsigned warps = blockDim.x / 32;
  if (warps == 1) return sums;
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.y * warps + threadIdx.x / 32] = sums;
  __syncthreads();
  if (threadIdx.x >= 32) return sums;
  return warp_sum(threadIdx.x < warps ? of_warp[threadIdx.y * warps + threadIdx.x] : Sums<double>{});
}
