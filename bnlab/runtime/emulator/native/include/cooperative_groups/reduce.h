// `reduce` gives every lane the result, and combines the values in the order that NVIDIA's does.
#pragma once
#include <cooperative_groups/scan.h>

namespace cooperative_groups {
template <unsigned Size, class T, class Op> EMU_INLINE T reduce(const thread_block_tile<Size>& tile, T value, Op op, EMU_LINE) {
  for (unsigned bit = Size / 2; bit; bit /= 2) value = op(value, tile.shfl_xor(value, bit, line));
  return value;
}
template <class T, class Op> EMU_INLINE T reduce(const coalesced_group& group, T value, Op op, EMU_LINE) {
  if (group.size() == 32) return reduce(thread_block_tile<32>(0, 32), value, op, line);
  return group.shfl(inclusive_scan(group, value, op, line), group.size() - 1, line);
}
}  // namespace cooperative_groups
