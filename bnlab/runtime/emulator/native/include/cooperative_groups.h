// Cooperative groups: blocks, tiles within a warp, coalesced groups, and the ranks of a grid.
#pragma once
#include <emu/collectives.h>

namespace cooperative_groups {
// Any group: some lanes of a warp, or else the block.
class thread_group {
 public:
  unsigned emu_mask = 0;
  EMU_INLINE unsigned long long size() const { return emu_mask ? __popc(emu_mask) : emu::block_threads(); }
  EMU_INLINE unsigned long long num_threads() const { return size(); }
  EMU_INLINE unsigned long long thread_rank() const {
    return emu_mask ? __popc(emu_mask & ((1u << emu::lane()) - 1)) : emu::rank_in_block();
  }
  EMU_INLINE void sync(EMU_LINE) const { emu_mask ? __syncwarp(emu_mask, line) : emu::block_barrier(line); }

 protected:
  EMU_INLINE explicit thread_group(unsigned mask) : emu_mask(mask) {}
};

struct thread_block : thread_group {
  struct arrival_token {};
  EMU_INLINE thread_block() : thread_group(0) {}
  static EMU_INLINE unsigned size() { return emu::block_threads(); }
  static EMU_INLINE unsigned num_threads() { return size(); }
  static EMU_INLINE unsigned thread_rank() { return emu::rank_in_block(); }
  static EMU_INLINE dim3 group_index() { return blockIdx; }
  static EMU_INLINE dim3 thread_index() { return threadIdx; }
  static EMU_INLINE dim3 group_dim() { return blockDim; }
  static EMU_INLINE dim3 dim_threads() { return blockDim; }
  static EMU_INLINE void sync(EMU_LINE) { emu::block_barrier(line); }
  EMU_INLINE arrival_token barrier_arrive() const { return {}; }
  EMU_INLINE void barrier_wait(arrival_token&&, EMU_LINE) const { sync(line); }
};
EMU_INLINE thread_block this_thread_block() { return {}; }

struct grid_group {
  static EMU_INLINE dim3 dim_blocks() { return gridDim; }
  static EMU_INLINE dim3 group_dim() { return gridDim; }
  static EMU_INLINE dim3 block_index() { return blockIdx; }
  static EMU_INLINE dim3 dim_threads() { return {gridDim.x * blockDim.x, gridDim.y * blockDim.y, gridDim.z * blockDim.z}; }
  static EMU_INLINE dim3 thread_index() {
    return {blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y, blockIdx.z * blockDim.z + threadIdx.z};
  }
  static EMU_INLINE unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static EMU_INLINE unsigned long long block_rank() { return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z); }
  static EMU_INLINE unsigned long long size() { return num_blocks() * emu::block_threads(); }
  static EMU_INLINE unsigned long long num_threads() { return size(); }
  static EMU_INLINE unsigned long long thread_rank() { return block_rank() * emu::block_threads() + emu::rank_in_block(); }
  EMU_INLINE bool is_valid() const { return false; }  // no launch here is cooperative
  template <class T = void> void sync(int = 0) const {
    static_assert(emu::supported<T>, "the emulator does not support a barrier over the grid: end the kernel there, and launch another");
  }
};
EMU_INLINE grid_group this_grid() { return {}; }

// Any lanes of one warp, ranked in their order.
class coalesced_group : public thread_group {
  unsigned meta_rank, meta_size;

  EMU_INLINE int lane_of(unsigned rank) const {
    unsigned rest = emu_mask;
    if (!(rest & (rest + (rest & -rest)))) return __builtin_ctz(rest) + rank;  // no gaps
    while (rank--) rest &= rest - 1;
    return __builtin_ctz(rest);
  }
  // A mask of lanes as a mask of ranks.
  EMU_INLINE unsigned ranks(unsigned lanes) const {
    unsigned packed = 0, rank = 0;
    for (unsigned rest = emu_mask; rest; rest &= rest - 1) packed |= (lanes >> __builtin_ctz(rest) & 1) << rank++;
    return packed;
  }

 public:
  EMU_INLINE explicit coalesced_group(unsigned mask, unsigned meta_rank = 0, unsigned meta_size = 1)
      : thread_group(mask), meta_rank(meta_rank), meta_size(meta_size) {}
  EMU_INLINE unsigned size() const { return __popc(emu_mask); }
  EMU_INLINE unsigned num_threads() const { return size(); }
  EMU_INLINE unsigned thread_rank() const { return thread_group::thread_rank(); }
  EMU_INLINE unsigned meta_group_rank() const { return meta_rank; }
  EMU_INLINE unsigned meta_group_size() const { return meta_size; }

  template <class T> EMU_INLINE T shfl(T value, int rank, EMU_LINE) const {
    return emu::shuffle(emu_mask, value, lane_of(unsigned(rank) % size()), line);
  }
  template <class T> EMU_INLINE T shfl_down(T value, unsigned delta, EMU_LINE) const {
    const unsigned rank = thread_rank();
    return shfl(value, rank + delta % 32 < size() ? rank + delta % 32 : rank, line);
  }
  template <class T> EMU_INLINE T shfl_up(T value, unsigned delta, EMU_LINE) const {
    const unsigned rank = thread_rank();
    return shfl(value, rank >= delta % 32 ? rank - delta % 32 : rank, line);
  }
  EMU_INLINE unsigned ballot(int vote, EMU_LINE) const { return ranks(__ballot_sync(emu_mask, vote, line)); }
  EMU_INLINE int any(int vote, EMU_LINE) const { return __any_sync(emu_mask, vote, line); }
  EMU_INLINE int all(int vote, EMU_LINE) const { return __ballot_sync(emu_mask, vote, line) == emu_mask; }
  template <class T> EMU_INLINE unsigned match_any(T value, EMU_LINE) const {
    return ranks(__match_any_sync(emu_mask, value, line));
  }
  template <class T> EMU_INLINE unsigned match_all(T value, int& same, EMU_LINE) const {
    return ranks(__match_all_sync(emu_mask, value, &same, line));
  }
};
EMU_INLINE coalesced_group coalesced_threads(EMU_LINE) { return coalesced_group(__activemask(line)); }

template <unsigned Size, class Parent = void> struct thread_block_tile : thread_block_tile<Size> {
  using thread_block_tile<Size>::thread_block_tile;
};
template <unsigned Size> struct thread_block_tile<Size, void> : coalesced_group {
  static_assert(Size && !(Size & (Size - 1)), "a tile's size is a power of two");
  static_assert(Size <= 32, "the emulator does not support tiles of more than 32 threads: use the block, or tiles of 32");
  EMU_INLINE thread_block_tile(unsigned rank, unsigned threads)  // in the parent
      : coalesced_group(emu::tile_mask(Size), rank / Size, (threads + Size - 1) / Size) {}
  static EMU_INLINE constexpr unsigned size() { return Size; }
  static EMU_INLINE constexpr unsigned num_threads() { return Size; }
  static EMU_INLINE unsigned thread_rank() { return emu::lane() % Size; }
  template <class T> EMU_INLINE T shfl_xor(T value, unsigned bits, EMU_LINE) const {
    const unsigned lane = emu::lane(), other = lane ^ bits % 32;
    return emu::shuffle(emu_mask, value, other <= (lane | (Size - 1)) ? other : lane, line);
  }
};

template <unsigned Size, class Parent> EMU_INLINE thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) {
  return {parent.thread_rank(), parent.size()};
}
EMU_INLINE thread_block_tile<1> this_thread() { return {0, 1}; }

EMU_INLINE coalesced_group tiled_partition(const thread_group& parent, unsigned size, EMU_LINE) {
  if (!size || size > 32 || size & (size - 1)) emu::stop("misuse", "asks for a tile whose size is not a power of two up to 32", line, 0);
  const unsigned rank = parent.thread_rank(), threads = parent.size(), first = emu::rank_in_block() & -32;
  const unsigned lanes = parent.emu_mask ? parent.emu_mask : threads - first < 32 ? (1u << threads % 32) - 1 : ~0u;
  unsigned mask = 0, seen = 0;
  for (unsigned rest = lanes; rest; rest &= rest - 1)
    if (seen++ / size == rank % 32 / size) mask |= rest & -rest;
  return coalesced_group(mask, rank / size, (threads + size - 1) / size);
}
EMU_INLINE coalesced_group binary_partition(const coalesced_group& parent, bool side, EMU_LINE) {
  const unsigned votes = __ballot_sync(parent.emu_mask, side, line);
  if (!votes || votes == parent.emu_mask) return coalesced_group(parent.emu_mask);
  return coalesced_group(side ? votes : parent.emu_mask & ~votes, side, 2);
}
template <class T> EMU_INLINE coalesced_group labeled_partition(const coalesced_group& parent, T label, EMU_LINE) {
  const unsigned mask = __match_any_sync(parent.emu_mask, label, line), leader = __builtin_ctz(mask);
  const unsigned leaders = __ballot_sync(parent.emu_mask, leader == unsigned(emu::lane()), line);
  return coalesced_group(mask, __popc(leaders & ((1u << leader) - 1)), __popc(leaders));
}

template <class Group> EMU_INLINE void sync(const Group& group, EMU_LINE) { group.sync(line); }
template <class Group> EMU_INLINE auto thread_rank(const Group& group) { return group.thread_rank(); }
template <class Group> EMU_INLINE auto group_size(const Group& group) { return group.size(); }
template <class Group, class F, class... A> EMU_INLINE void invoke_one(const Group& group, F&& function, A&&... arguments) {
  if (group.thread_rank() == 0) function(static_cast<A&&>(arguments)...);
}
}  // namespace cooperative_groups
