// Adds across the lanes of a warp that are a multiple of `stride` apart. All of them get the total.
// A Total holds two or four doubles.
template <class Total> FORMULA Total warp_sum(Total sums, int stride = 1) {
  for (int distance = 16; distance >= stride; distance /= 2) {
    const auto other = [=](double own) { return __shfl_xor_sync(0xffffffffu, own, distance); };
    if constexpr (sizeof sums == 16) sums = sums + Total{other(sums.first), other(sums.second)};
    else sums = sums + Total{other(sums.first), other(sums.second), other(sums.count), other(sums.shift)};
  }
  return sums;
}

// Adds across a team: the threads that share threadIdx.y. Its first warp gets the total.
template <class Total> FORMULA Total team_sum(Total sums) {
  __shared__ Total of_warp[16];  // a block has at most 512 threads
  sums = warp_sum(sums);
  const unsigned warps = blockDim.x / 32;
  if (warps == 1) return sums;
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.y * warps + threadIdx.x / 32] = sums;
  __syncthreads();
  if (threadIdx.x >= 32) return sums;
  return warp_sum(threadIdx.x < warps ? of_warp[threadIdx.y * warps + threadIdx.x] : Total{});
}
