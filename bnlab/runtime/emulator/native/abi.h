// What a compiled kernel and the scheduler know of each other. No standard header: they are slow to compile.
#define EMU_EXPORT __attribute__((visibility("default")))

typedef __SIZE_TYPE__ size_t;
struct uint3 { unsigned x, y, z; };
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

namespace emu {
typedef unsigned long long u64;
enum Collective { SYNC, SHUFFLE, BALLOT, MATCH };
struct Label { const char* name; size_t item; };  // what a kernel calls its dynamic shared memory
// CONDITIONAL: an atomic that compares for itself (CAS, min, max, and, or), so a stale read before it is benign.
enum Access { READ, WRITE, ATOMIC, CONDITIONAL };
struct Position { uint3 threadIdx, blockIdx; dim3 blockDim, gridDim; };

constexpr size_t MAX_SHARED = 48 << 10;
constexpr size_t MARGIN = 64 << 10;  // a redzone round shared memory, wide enough to tell whose index overran
EMU_EXPORT extern char dynamic_shared[];  // starts with a MARGIN

EMU_EXPORT int barrier(int line, int site, bool vote);  // returns how many threads voted true
EMU_EXPORT u64 collective(Collective what, unsigned mask, u64 value, int source, int line);
EMU_EXPORT unsigned active_mask(int line);
// Threads take turns, so these two make one atomic update.
EMU_EXPORT u64 atomic_load(void* address, size_t bytes, Access how, bool whole_device);
EMU_EXPORT void atomic_store(void* address, size_t bytes, u64 value);
[[noreturn]] EMU_EXPORT void stop(const char* kind, const char* text, int line, long long count);
EMU_EXPORT int print(const char* format, ...);
#ifdef EMU_CHECKED
constexpr size_t PADDING = MARGIN;
EMU_EXPORT void declare_shared(const volatile void* address, size_t bytes, const char* name, size_t item);
EMU_EXPORT int name_dynamic(Label* label, const char* name, size_t item);
EMU_EXPORT void* copy(void* to, const void* from, size_t bytes);
EMU_EXPORT void* fill(void* to, int value, size_t bytes);
EMU_EXPORT void fence(bool whole_device);
EMU_EXPORT void uninitialise(const volatile void* variable, size_t bytes);
// Counts the iterations of a loop that holds a barrier.
struct EMU_EXPORT Loop {
  u64 outer;
  Loop();
  ~Loop();
  static bool iterate();  // always false
};
#else
constexpr size_t PADDING = 256;
inline void declare_shared(const volatile void*, size_t, const char*, size_t) {}
inline int name_dynamic(Label*, const char*, size_t) { return 0; }
inline void* copy(void* to, const void* from, size_t bytes) { return __builtin_memcpy(to, from, bytes); }
inline void* fill(void* to, int value, size_t bytes) { return __builtin_memset(to, value, bytes); }
inline void fence(bool) {}
#endif
}  // namespace emu
