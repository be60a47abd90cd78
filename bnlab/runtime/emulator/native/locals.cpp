// Local variables: their values before initialisation, their bounds and their scopes.

// With -mfentry, a function calls __fentry__ before it builds its frame, which is filled here with `emu_garbage`.
// A hash table keeps the size of each function's frame, less than 0 as the stack grows down. 0 is "not yet known".
extern "C" {
__attribute__((used)) long emu_frames[512], *emu_frame = emu_frames;
__attribute__((used)) char *emu_frame_top, emu_garbage[16], *emu_stacks;
__attribute__((used)) size_t emu_stack_bytes;
}
#if defined(__x86_64__) && defined(__linux__)
asm(".text\n.globl __fentry__\n.type __fentry__, @function\n__fentry__:\n"
    "mov %rsp, %r10\n sub emu_stacks(%rip), %r10\n cmp emu_stack_bytes(%rip), %r10\n jb 3f\n ret\n3:\n"  // host code
    "mov (%rsp), %r10\n and $0xff8, %r10\n lea emu_frames(%rip), %r11\n add %r10, %r11\n"
    "mov %r11, emu_frame(%rip)\n mov %rsp, emu_frame_top(%rip)\n"
    "mov (%r11), %r10\n test %r10, %r10\n jnz 1f\n mov $-16384, %r10\n movq $-32, (%r11)\n"
    "1: movups emu_garbage(%rip), %xmm15\n"
    "2: movups %xmm15, (%rsp,%r10)\n movups %xmm15, 16(%rsp,%r10)\n add $32, %r10\n jnz 2b\n ret\n");
#endif

// AddressSanitizer's code puts redzones round each variable whose address is taken, and marks them in a
// shadow of the stack: a byte for every 8, which is 0 if all are in use, or else how many are.
extern "C" {
EMU_EXPORT size_t __asan_shadow_memory_dynamic_address;  // Clang reads it. GCC has EMU_SHADOW built in.
}

namespace emu {
constexpr size_t FRAME_MAGIC = 0x41b58ab3;
constexpr signed char FRAME_START = (signed char)0xf1, OUT_OF_SCOPE = (signed char)0xf8;
static bool shadow_marked;  // a run that was cut short leaves its marks

static inline void measure_frame(char* bottom) {
  const long size = (bottom - emu_frame_top) & -32;
  if (size < *emu_frame && size > -long(stack_size)) *emu_frame = size;
}

// The largest floats and ints, of either sign in turn, so that they show in a minimum and in a maximum.
static inline void choose_garbage(bool zeros) { memset(emu_garbage, zeros ? 0 : (me + block) % 2 ? 0xfe : 0x7f, sizeof emu_garbage); }

void uninitialise(const volatile void* variable, size_t bytes) { memset((void*)variable, emu_garbage[0], bytes); }

static inline bool is_local(const void* address) { return size_t((char*)address - threads[me].stack_low) < stack_size - STACK_GUARD; }

static inline signed char* shadow(const char* address) {
  return (signed char*)((size_t(address) >> 3) + __asan_shadow_memory_dynamic_address);
}

static bool clear_shadow() {
  static char* mapped;
  if (!reserve_stacks()) return false;
  emu_stacks = stacks, emu_stack_bytes = MAX_THREADS * stack_size;
  if (mapped && !shadow_marked) return true;
  const size_t bytes = MAX_THREADS * stack_size / 8 + STACK_GUARD, start = (size_t(stacks) >> 3) + EMU_SHADOW;
  if (mapped) munmap(mapped, bytes);
  char* const wanted = (char*)(start & -STACK_GUARD);
  mapped = reserve(bytes, PROT_READ | PROT_WRITE, wanted);
  __asan_shadow_memory_dynamic_address = EMU_SHADOW + (mapped - wanted);
#ifndef __clang__
  if (mapped && mapped != wanted) munmap(mapped, bytes), mapped = 0;
#endif
  shadow_marked = false;
  return mapped;
}

// The variable nearest to `address`. A frame starts with the magic and "count (offset size length name:line)...".
static Region local_near(char* address, const char* low) {
  Region best = {address, 0, 1, 0, 0, LOCAL, "a local variable"};
  char* frame = (char*)(size_t(address) & -8);
  while (frame > low && !(*shadow(frame) == FRAME_START && *(size_t*)frame == FRAME_MAGIC)) frame -= 8;
  if (frame <= low) return best;
  char* text = ((char**)frame)[1];
  size_t least = -1;
  for (long variables = strtol(text, &text, 10); variables--;) {
    char* const data = frame + strtol(text, &text, 10);
    const size_t bytes = strtol(text, &text, 10), length = strtol(text, &text, 10);
    const size_t away = address < data ? data - address : address < data + bytes ? 0 : address - data - bytes;
    if (away < least) {
      least = away, best.data = data, best.bytes = bytes;
      const size_t name = strcspn(text + 1, ":");
      snprintf(best.name, sizeof best.name, "%.*s", int(name < length ? name : length), text + 1);
    }
    text += 1 + length;
  }
  return best;
}

static inline bool overruns_local(const char* address, size_t bytes) {
  const char* const last = address + bytes - 1;
  for (const signed char* mark = shadow(address); mark < shadow(last); mark++)
    if (*mark) return true;
  return *shadow(last) && *shadow(last) <= int(size_t(last) % 8);
}
}  // namespace emu
