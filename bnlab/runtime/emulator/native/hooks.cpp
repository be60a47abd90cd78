// What the compiler's instrumentation calls (see build.py). A kernel is linked to this file, and not to the
// sanitizers' libraries: the compiler places the calls, and we judge them.
#define CALLER __builtin_return_address(0)

namespace emu {
constexpr int MAX_DEPTH = 32;  // deeper calls are only counted
static struct Calls { int depth; const void* open[MAX_DEPTH]; } calls[MAX_THREADS];  // their return addresses

// GCC copies a struct in a function of its own, which reports a write and then a read. They belong to the caller's line.
static struct { const void* caller; size_t bytes; } copying;

static void forget_calls() {
  for (int t = 0; t < count; t++) calls[t].depth = 0;
  copying = {};
}

// A barrier in a function is another barrier for each place that the function is called from.
static void on_arrival() {
  const Calls &first = calls[gate.first], &mine = calls[me];
  for (int i = 0; i < mine.depth && i < first.depth && i < MAX_DEPTH; i++) {
    if (first.open[i] == mine.open[i]) continue;
    emu_fault.site = site_of(first.open[i]), emu_fault.other_site = site_of(mine.open[i]);
    stuck("calls", gate.first, me);
  }
}

static inline void observe_or_copy(const void* address, size_t bytes, Access how, const void* return_address) {
  if (copying.caller) {
    if (copying.bytes == (how == WRITE ? 0 : bytes)) return_address = copying.caller;
    if (how == WRITE && !copying.bytes) copying.bytes = bytes;
    else copying.caller = 0;
  }
  observe(address, bytes, how, return_address);
}

static void* copy_for(void* to, const void* from, size_t bytes, const void* return_address) {
  observe(from, bytes, READ, return_address), observe(to, bytes, WRITE, return_address);
  return memmove(to, from, bytes);
}
static void* fill_for(void* to, int value, size_t bytes, const void* return_address) {
  observe(to, bytes, WRITE, return_address);
  return memset(to, value, bytes);
}
void* copy(void* to, const void* from, size_t bytes) { return copy_for(to, from, bytes, CALLER); }
void* fill(void* to, int value, size_t bytes) { return fill_for(to, value, bytes, CALLER); }

// These layouts are the sanitizers', the same in GCC and Clang.
struct Global { char* data; size_t bytes, padded; const char *name, *file; size_t unused[3]; };
struct Place { const char* file; unsigned line, column; };
struct Type {
  unsigned short kind, info;
  char name[1];
  int bits() const { return kind ? info : 1 << (info >> 1); }
  long long integer(u64 value) const { return info & 1 && bits() < 64 ? (long long)(value << (64 - bits())) >> (64 - bits()) : value; }
};
struct Mismatch { Place place; Type* type; unsigned char log_alignment, use; };
struct Operands { Place place; Type *left, *right; };

[[noreturn]] static void undefined(const char* kind, const char* text, const Place& place, const void* return_address) {
  emu_fault.site = site_of(return_address);
  stop(kind, text, place.line, place.column);
}

extern "C" {
EMU_EXPORT void __cyg_profile_func_enter(void*, void* return_address) {
  Calls& mine = calls[me];
  if (mine.depth < MAX_DEPTH) mine.open[mine.depth] = return_address;
  copying = {mine.depth++ ? return_address : 0, 0};
  measure_frame((char*)__builtin_frame_address(0));
}
EMU_EXPORT void __cyg_profile_func_exit(void*, void*) { calls[me].depth--, copying.caller = 0; }

#define HOOK(name, handler, how, bytes, ...) \
  EMU_EXPORT void name(void* address, ##__VA_ARGS__) { handler(address, bytes, how, CALLER); }
#define HOOKS(n)                                                                                             \
  HOOK(__asan_load##n##_noabort, observe, READ, n) HOOK(__asan_store##n##_noabort, observe, WRITE, n)      \
  HOOK(__tsan_read##n, observe_or_copy, READ, n) HOOK(__tsan_write##n, observe_or_copy, WRITE, n)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK(__asan_loadN_noabort, observe, READ, n, size_t n) HOOK(__asan_storeN_noabort, observe, WRITE, n, size_t n)
HOOK(__tsan_read_range, observe_or_copy, READ, n, size_t n) HOOK(__tsan_write_range, observe_or_copy, WRITE, n, size_t n)
// Clang copies a struct through these.
EMU_EXPORT void* __asan_memcpy(void* to, const void* from, size_t n) { return copy_for(to, from, n, CALLER); }
EMU_EXPORT void* __asan_memmove(void* to, const void* from, size_t n) { return copy_for(to, from, n, CALLER); }
EMU_EXPORT void* __asan_memset(void* to, int value, size_t n) { return fill_for(to, value, n, CALLER); }

EMU_EXPORT void __asan_register_globals(const Global* globals, size_t n) {
  for (const Global* g = globals; g < globals + n; g++) {
    const char* const scope = strrchr(g->name, ':');
    declare({g->data, g->bytes, 1, 0, g->padded - g->bytes, VARIABLE}, scope ? scope + 1 : g->name);
  }
}
#define IGNORE(name) EMU_EXPORT void name() {}
IGNORE(__asan_init) IGNORE(__asan_unregister_globals) IGNORE(__asan_handle_no_return)
IGNORE(__asan_before_dynamic_init) IGNORE(__asan_after_dynamic_init) IGNORE(__tsan_init) IGNORE(__tsan_vptr_update)

EMU_EXPORT void __ubsan_handle_type_mismatch_v1(Mismatch* what, char* address) {
  emu_fault.count = 1 << what->log_alignment;
  bad_address("alignment", address, 0, READ, site_of(CALLER));
}
EMU_EXPORT void __ubsan_handle_out_of_bounds(Operands* what, u64 index) {
  emu_fault.offset = what->right->integer(index);
  undefined("index", what->left->name, what->place, CALLER);
}
EMU_EXPORT void __ubsan_handle_shift_out_of_bounds(Operands* what, u64, u64 distance) {
  emu_fault.offset = what->right->integer(distance), emu_fault.extent = what->left->bits();
  undefined("shift", "", what->place, CALLER);
}
EMU_EXPORT void __ubsan_handle_float_cast_overflow(Operands* what, u64 raw) {
  char text[sizeof emu_fault.text];
  const double value = what->left->bits() == 32 ? __builtin_bit_cast(float, unsigned(raw)) : __builtin_bit_cast(double, raw);
  snprintf(text, sizeof text, "%.10g to %s", value == value ? value : __builtin_nan(""), what->right->name);
  undefined("cast", text, what->place, CALLER);
}
EMU_EXPORT void __ubsan_handle_divrem_overflow(Place* place, u64, u64) { undefined("division", "", *place, CALLER); }
EMU_EXPORT void __ubsan_handle_missing_return(Place* place) { undefined("return", "", *place, CALLER); }
}
}  // namespace emu
