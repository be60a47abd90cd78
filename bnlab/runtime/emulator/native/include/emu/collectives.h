// What cooperative groups and CUB are built on. All that touches the caller's memory is inlined, so that a
// fault names the caller's line.
#pragma once

namespace emu {
EMU_INLINE unsigned block_threads() { return blockDim.x * blockDim.y * blockDim.z; }
EMU_INLINE unsigned rank_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
// The `width` lanes, aligned to `width`, that this thread is among.
EMU_INLINE unsigned tile_mask(int width) { return ~0u >> (32 - width) << (lane() & -width); }

// Not inlined: its return address tells two calls on one line apart.
inline void block_barrier(int line) { barrier(line, -line, false); }

// `value` as the lane `source` has it. A struct moves in pieces.
template <class T> EMU_INLINE T shuffle(unsigned mask, T value, int source, int line) {
  for (size_t at = 0; at < sizeof(T); at += sizeof(u64)) {
    const size_t bytes = sizeof(T) - at < sizeof(u64) ? sizeof(T) - at : sizeof(u64);
    u64 piece = 0;
    __builtin_memcpy(&piece, (char*)&value + at, bytes);
    piece = collective(SHUFFLE, mask, piece, source, line);
    __builtin_memcpy((char*)&value + at, &piece, bytes);
  }
  return value;
}

template <class...> constexpr bool supported = false;  // for a static_assert that waits for a use
}  // namespace emu

// A function object for one type, or for any two with `<>`.
#define EMU_FUNCTOR(name, result)                                                                        \
  template <class T = void> struct name {                                                                \
    EMU_INLINE constexpr T operator()(const T& a, const T& b) const { return result; }                   \
  };                                                                                                     \
  template <> struct name<void> {                                                                        \
    template <class A, class B> EMU_INLINE constexpr auto operator()(const A& a, const B& b) const { return result; } \
  };
