// Prefix sums over the lanes of a group, and the operators that `reduce` shares with them.
#pragma once
#include <cooperative_groups.h>

namespace cooperative_groups {
EMU_FUNCTOR(plus, a + b) EMU_FUNCTOR(less, b < a ? b : a) EMU_FUNCTOR(greater, a < b ? b : a)
EMU_FUNCTOR(bit_and, a & b) EMU_FUNCTOR(bit_or, a | b) EMU_FUNCTOR(bit_xor, a ^ b)

template <class T, class Op = plus<T>> EMU_INLINE T inclusive_scan(const coalesced_group& group, T value, Op op = {}, EMU_LINE) {
  for (unsigned delta = 1; delta < group.size(); delta *= 2) {
    const T earlier = group.shfl_up(value, delta, line);
    if (delta <= group.thread_rank()) value = op(value, earlier);
  }
  return value;
}
template <class T, class Op = plus<T>> EMU_INLINE T exclusive_scan(const coalesced_group& group, T value, Op op = {}, EMU_LINE) {
  const T earlier = group.shfl_up(inclusive_scan(group, value, op, line), 1, line);
  return group.thread_rank() ? earlier : T{};
}
}  // namespace cooperative_groups
