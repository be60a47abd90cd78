// cub::WarpReduce. As in CUB, only the first lane gets the result, and only a width that is no power of two
// goes through the TempStorage.
#pragma once
#include <cuda/functional>

namespace cub {
// CUDA 13 dropped these three names, which most code in use still has.
using Sum = ::cuda::std::plus<>;
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;

template <class K, class V> struct KeyValuePair {
  typedef K Key;
  typedef V Value;
  K key;
  V value;
  KeyValuePair() = default;
  EMU_INLINE KeyValuePair(const K& key, const V& value) : key(key), value(value) {}
};
#define EMU_ARG(name, op)                                                               \
  struct name {                                                                         \
    template <class Pair> EMU_INLINE Pair operator()(const Pair& a, const Pair& b) const { \
      return b.value op a.value || (a.value == b.value && b.key < a.key) ? b : a;       \
    }                                                                                   \
  };
EMU_ARG(ArgMax, >) EMU_ARG(ArgMin, <)

// Room for N values that no constructor touches.
template <class T, int N> struct Slots {
  alignas(T) char bytes[N * sizeof(T)];
  EMU_INLINE T& operator[](int i) { return ((T*)bytes)[i]; }
};

template <class T, int N, class Op> EMU_INLINE T ThreadReduce(const T (&items)[N], Op op) {
  T result = items[0];
  for (int i = 1; i < N; i++) result = op(result, items[i]);
  return result;
}

template <class T, int Width = 32, int = 0> class WarpReduce {
  static_assert(Width >= 1 && Width <= 32, "a logical warp has 1 to 32 threads");
  static constexpr bool SHUFFLES = !(Width & (Width - 1));
  static EMU_INLINE int rank() { return emu::lane() % Width; }
  static EMU_INLINE unsigned mask() { return SHUFFLES ? emu::tile_mask(Width) : ~0u >> (32 - Width); }

 public:
  struct Nothing {};
  struct TempStorage { Slots<T, SHUFFLES ? 1 : Width> lanes; };
  EMU_INLINE WarpReduce(TempStorage& storage) : storage(&storage) {}
  EMU_INLINE explicit WarpReduce(Nothing) {}

  template <class Op> EMU_INLINE T Reduce(T value, Op op, int valid = Width, EMU_LINE) {
    for (int delta = 1; delta < Width; delta *= 2) {
      const bool paired = rank() + delta < valid && rank() + delta < Width;
      if constexpr (SHUFFLES) {
        const T other = emu::shuffle(mask(), value, emu::lane() + paired * delta, line);
        if (paired) value = op(value, other);
      } else {
        storage->lanes[rank()] = value;
        __syncwarp(mask(), line);
        if (paired) value = op(value, T(storage->lanes[rank() + delta]));
        __syncwarp(mask(), line);
      }
    }
    return value;
  }
  template <int N, class Op> EMU_INLINE T Reduce(const T (&items)[N], Op op, EMU_LINE) {
    return Reduce(ThreadReduce(items, op), op, Width, line);
  }
#define EMU_NAMED(name)                                                                                        \
  EMU_INLINE T name(T value, int valid = Width, EMU_LINE) { return Reduce(value, cub::name(), valid, line); }  \
  template <int N> EMU_INLINE T name(const T (&items)[N], EMU_LINE) { return Reduce(items, cub::name(), line); }
  EMU_NAMED(Sum) EMU_NAMED(Max) EMU_NAMED(Min)

  // The first lane of each segment gets that segment's result.
  template <class Op, class Flag> EMU_INLINE T TailSegmentedReduce(T value, Flag tail, Op op, EMU_LINE) {
    return Reduce(value, op, end(__ballot_sync(mask(), bool(tail), line)), line);
  }
  template <class Op, class Flag> EMU_INLINE T HeadSegmentedReduce(T value, Flag head, Op op, EMU_LINE) {
    return Reduce(value, op, end(__ballot_sync(mask(), bool(head), line) >> 1), line);
  }
  template <class Flag> EMU_INLINE T TailSegmentedSum(T value, Flag tail, EMU_LINE) {
    return TailSegmentedReduce(value, tail, cub::Sum(), line);
  }
  template <class Flag> EMU_INLINE T HeadSegmentedSum(T value, Flag head, EMU_LINE) {
    return HeadSegmentedReduce(value, head, cub::Sum(), line);
  }

 private:
  TempStorage* storage = nullptr;
  static EMU_INLINE int end(unsigned tails) { return tails >> emu::lane() ? rank() + __ffs(tails >> emu::lane()) : Width; }
};
}  // namespace cub
