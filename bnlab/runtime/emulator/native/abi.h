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
enum Access { READ, WRITE, ATOMIC, COMPARE_AND_SWAP };

EMU_EXPORT int barrier(int line, int site, bool vote);  // returns how many threads voted true
EMU_EXPORT u64 collective(Collective what, unsigned mask, u64 value, int source, int line);
EMU_EXPORT void* dynamic_shared();
[[noreturn]] EMU_EXPORT void stop(const char* kind, const char* text, int line, long long count);
EMU_EXPORT int print(const char* format, ...);
#ifdef EMU_CHECKED
EMU_EXPORT void* static_shared(const char* name, size_t bytes, size_t item);
EMU_EXPORT void touch(const volatile void* address, size_t bytes, Access how);
EMU_EXPORT void fence();
#else
inline void touch(const volatile void*, size_t, Access) {}
inline void fence() {}
#endif
}  // namespace emu
