// CUDA's keywords, vector types, barriers, warp operations and atomics, for a host compiler.
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDA_ARCH__ 750
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_assume(condition) ((void)0)
#define EMU_INLINE inline __attribute__((always_inline))
#define EMU_LINE int line = __builtin_LINE()

namespace emu {
// Constant, as each thread sees them.
EMU_EXPORT extern const uint3 threadIdx, blockIdx;
EMU_EXPORT extern const dim3 blockDim, gridDim;

template <class T> struct Element { typedef T type; };
template <class T> struct Element<T[]> : Element<T> {};
template <class T, size_t N> struct Element<T[N]> : Element<T> {};

template <class To, class From> EMU_INLINE To bits(From from) {
  To to{};
  __builtin_memcpy((void*)&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
EMU_INLINE int lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }
EMU_INLINE void launch_bounds(long long most, int = 0, int = 0) {
  if (blockDim.x * blockDim.y * blockDim.z > most) stop("launch bounds", "", 0, most);
}

template <class... A, size_t... I> EMU_INLINE void call(void (*kernel)(A...), void** values, bnlab::Codes<I...>) {
  kernel(*(A*)values[I]...);
}
template <size_t N, size_t... I> struct Count : Count<N - 1, N - 1, I...> {};
template <size_t... I> struct Count<0, I...> : bnlab::Codes<I...> {};
template <class... A> EMU_INLINE void call(void (*kernel)(A...), void** values) {
  call(kernel, values, Count<sizeof...(A)>());
}
template <size_t... C> const size_t* list(bnlab::Codes<C...>) {
  static const size_t codes[] = {C..., 0};
  return codes;
}
}  // namespace emu
using emu::blockDim, emu::blockIdx, emu::gridDim, emu::threadIdx;
constexpr int warpSize = 32;

// source.py renames each __shared__ variable to emu_var_<name>, and follows it with one of these.
#define EMU_VAR(name) emu_var_##name
#define EMU_ITEM(T) sizeof(typename emu::Element<T>::type)
extern "C" {
EMU_EXPORT emu::Label emu_label = {"dynamic shared memory", 1};
}
__attribute__((no_sanitize("thread"))) inline int emu_name(const char* name, size_t item) {
  return emu_label = {name, item}, 0;
}
#define EMU_DYNAMIC(name)                                       \
  const int emu_named_##name = emu_name(#name, EMU_ITEM(emu_var_##name)); \
  static auto& name = *(emu_var_##name*)emu::dynamic_shared()
#define EMU_FITS(name) static_assert(sizeof emu_var_##name <= 48 << 10, "a block has at most 48 KB of shared memory")
#ifdef EMU_CHECKED
#define __global__ __attribute__((flatten, noinline))  // GCC does not report a struct that a call copies
#define EMU_STATIC(name) \
  EMU_FITS(name);        \
  static auto& name =    \
      *(decltype(emu_var_##name)*)emu::static_shared(#name, sizeof emu_var_##name, EMU_ITEM(decltype(emu_var_##name)))
#else
#define __global__
#define EMU_STATIC(name) \
  EMU_FITS(name);        \
  static auto& name = emu_var_##name
#endif

#define EMU_ENTRY(id, ...)                                                                           \
  extern "C" EMU_EXPORT __attribute__((no_sanitize("thread", "alignment"))) void emu_run_##id(void** emu_values) { \
    emu::call(&__VA_ARGS__, emu_values);                                                                 \
  }                                                                                                  \
  extern "C" EMU_EXPORT const size_t* emu_signature_##id() {                                         \
    return emu::list(bnlab::Signature<decltype(&__VA_ARGS__)>::type());                              \
  }

#define EMU_VECTOR3(name, T) struct name##3 { T x, y, z; };
#define EMU_VECTORS(name, T)                                                       \
  struct name##1 { T x; };                                                         \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                               \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };    \
  inline name##1 make_##name##1(T x) { return {x}; }                               \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                       \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }               \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define EMU_ALL_VECTORS(name, T) EMU_VECTOR3(name, T) EMU_VECTORS(name, T)
EMU_ALL_VECTORS(char, signed char) EMU_ALL_VECTORS(uchar, unsigned char)
EMU_ALL_VECTORS(short, short) EMU_ALL_VECTORS(ushort, unsigned short)
EMU_ALL_VECTORS(int, int) EMU_VECTORS(uint, unsigned)
EMU_ALL_VECTORS(long, long) EMU_ALL_VECTORS(ulong, unsigned long)
EMU_ALL_VECTORS(longlong, long long) EMU_ALL_VECTORS(ulonglong, unsigned long long)
EMU_ALL_VECTORS(float, float) EMU_ALL_VECTORS(double, double)

#define __syncthreads() ((void)emu::barrier(__LINE__, __COUNTER__, false))
#define __syncthreads_count(vote) emu::barrier(__LINE__, __COUNTER__, vote)
#define __syncthreads_or(vote) int(__syncthreads_count(vote) != 0)
#define __syncthreads_and(vote) int(__syncthreads_count(!(vote)) == 0)
EMU_INLINE void __threadfence() { emu::fence(); }
EMU_INLINE void __threadfence_system() { emu::fence(); }
EMU_INLINE void __threadfence_block() {}
EMU_INLINE void __nanosleep(unsigned) {}

EMU_INLINE void __syncwarp(unsigned mask = ~0u, EMU_LINE) { emu::collective(emu::SYNC, mask, 0, 0, line); }
EMU_INLINE unsigned __ballot_sync(unsigned mask, int vote, EMU_LINE) {
  return emu::collective(emu::BALLOT, mask, vote != 0, 0, line);
}
EMU_INLINE int __any_sync(unsigned mask, int vote, EMU_LINE) { return __ballot_sync(mask, vote, line) != 0; }
EMU_INLINE int __all_sync(unsigned mask, int vote, EMU_LINE) { return __ballot_sync(mask, !vote, line) == 0; }
template <class T> EMU_INLINE unsigned __match_any_sync(unsigned mask, T value, EMU_LINE) {
  return emu::collective(emu::MATCH, mask, emu::bits<emu::u64>(value), 0, line);
}

// `from` is the lane that is read. A lane that would read outside its group of `width` keeps its own value.
#define EMU_SHUFFLE(name, from)                                                                           \
  template <class T> EMU_INLINE T name(unsigned mask, T value, int k, int width = 32, EMU_LINE) {         \
    static_assert(sizeof(T) <= 8, "a shuffle moves one number: shuffle a struct member by member");       \
    if (width < 1 || width > 32 || width & (width - 1)) emu::stop("width", "", line, width);              \
    const int lane = emu::lane(), first = lane & -width;                                                  \
    k &= 31;                                                                                              \
    return emu::bits<T>(emu::collective(emu::SHUFFLE, mask, emu::bits<emu::u64>(value), from, line));     \
  }
EMU_SHUFFLE(__shfl_sync, first + k % width)
EMU_SHUFFLE(__shfl_up_sync, lane - k >= first ? lane - k : lane)
EMU_SHUFFLE(__shfl_down_sync, lane + k < first + width ? lane + k : lane)
EMU_SHUFFLE(__shfl_xor_sync, (lane ^ k) < first + width ? lane ^ k : lane)

namespace emu {
// Threads take turns, so a plain update is atomic. The checker must not see it as a plain one.
template <class T> __attribute__((no_sanitize("thread"))) T peek(T* address) { return *address; }
template <class T> __attribute__((no_sanitize("thread"))) void poke(T* address, T value) { *address = value; }
}  // namespace emu
#define EMU_UPDATE(name, T, how, result, ...)            \
  EMU_INLINE T name(T* address, __VA_ARGS__) {           \
    emu::touch(address, sizeof(T), emu::how);            \
    const T old = emu::peek(address);                    \
    emu::poke<T>(address, result);                       \
    return old;                                          \
  }
#define EMU_ATOMIC(name, T, result) EMU_UPDATE(name, T, ATOMIC, result, T value)
#define EMU_CAS(T) EMU_UPDATE(atomicCAS, T, COMPARE_AND_SWAP, old == expected ? value : old, T expected, T value)
#define EMU_BITWISE_ATOMICS(T)                                                                          \
  EMU_ATOMIC(atomicMin, T, value < old ? value : old) EMU_ATOMIC(atomicMax, T, value > old ? value : old) \
  EMU_ATOMIC(atomicAnd, T, old & value) EMU_ATOMIC(atomicOr, T, old | value) EMU_ATOMIC(atomicXor, T, old ^ value)
#define EMU_INTEGER_ATOMICS(T) \
  EMU_BITWISE_ATOMICS(T) EMU_CAS(T) EMU_ATOMIC(atomicAdd, T, old + value) EMU_ATOMIC(atomicExch, T, value)
EMU_INTEGER_ATOMICS(int) EMU_INTEGER_ATOMICS(unsigned) EMU_INTEGER_ATOMICS(unsigned long long)
EMU_BITWISE_ATOMICS(long long) EMU_CAS(unsigned short)
EMU_ATOMIC(atomicSub, int, old - value) EMU_ATOMIC(atomicSub, unsigned, old - value)
EMU_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
EMU_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
EMU_ATOMIC(atomicAdd, float, old + value) EMU_ATOMIC(atomicAdd, double, old + value)
EMU_ATOMIC(atomicExch, float, value)
#define atomicAdd_block atomicAdd
#define atomicAdd_system atomicAdd

#define EMU_LOAD(name) template <class T> EMU_INLINE T name(const T* address) { return *address; }
#define EMU_STORE(name) \
  template <class T> EMU_INLINE void name(T* address, typename emu::Element<T>::type value) { *address = value; }
EMU_LOAD(__ldg) EMU_LOAD(__ldca) EMU_LOAD(__ldcg) EMU_LOAD(__ldcs) EMU_LOAD(__ldcv) EMU_LOAD(__ldlu)
EMU_STORE(__stwb) EMU_STORE(__stcg) EMU_STORE(__stcs) EMU_STORE(__stwt)

namespace emu {
__attribute__((no_sanitize("thread"))) inline void* copy(void* to, const void* from, size_t n) {
  return __builtin_memcpy(to, from, n);
}
__attribute__((no_sanitize("thread"))) inline void* fill(void* to, int value, size_t n) {
  return __builtin_memset(to, value, n);
}
}  // namespace emu
EMU_INLINE void* memcpy(void* to, const void* from, size_t n) {
  return emu::touch(from, n, emu::READ), emu::touch(to, n, emu::WRITE), emu::copy(to, from, n);
}
EMU_INLINE void* memset(void* to, int value, size_t n) { return emu::touch(to, n, emu::WRITE), emu::fill(to, value, n); }

#define printf emu::print
#define assert(...) ((__VA_ARGS__) ? (void)0 : emu::stop("assert", #__VA_ARGS__, __LINE__, 0))
#define __trap() emu::stop("trap", "", __LINE__, 0)
#define NULL 0
typedef __PTRDIFF_TYPE__ ptrdiff_t;
