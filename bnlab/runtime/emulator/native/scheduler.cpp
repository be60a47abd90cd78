// Runs a grid on one processor thread: blocks in turn, and a block's threads in turn until each must wait.
// A thread that never waits hands its stack to the next, so a kernel with no barrier switches no fiber.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

// Saves the callee-saved registers and the stack pointer, and returns on the stack `to`.
// swapcontext would do, but for a system call at every switch.
extern "C" void emu_switch(void** from, void* to) asm("emu_switch");
#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(".text\n.p2align 4\nemu_switch:\n"
    "push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n"
    "mov %rsp, (%rdi)\n mov %rsi, %rsp\n"
    "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n ret\n");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(".text\n.p2align 4\nemu_switch:\n sub sp, sp, #160\n"
    "stp x19, x20, [sp]\n stp x21, x22, [sp, #16]\n stp x23, x24, [sp, #32]\n stp x25, x26, [sp, #48]\n"
    "stp x27, x28, [sp, #64]\n stp x29, x30, [sp, #80]\n stp d8, d9, [sp, #96]\n stp d10, d11, [sp, #112]\n"
    "stp d12, d13, [sp, #128]\n stp d14, d15, [sp, #144]\n"
    "mov x2, sp\n str x2, [x0]\n mov sp, x1\n"
    "ldp x19, x20, [sp]\n ldp x21, x22, [sp, #16]\n ldp x23, x24, [sp, #32]\n ldp x25, x26, [sp, #48]\n"
    "ldp x27, x28, [sp, #64]\n ldp x29, x30, [sp, #80]\n ldp d8, d9, [sp, #96]\n ldp d10, d11, [sp, #112]\n"
    "ldp d12, d13, [sp, #128]\n ldp d14, d15, [sp, #144]\n add sp, sp, #160\n ret\n");
#else
#error "The CUDA emulator runs on x86-64 and arm64 only."
#endif

namespace emu {
EMU_EXPORT uint3 threadIdx, blockIdx;
EMU_EXPORT dim3 blockDim, gridDim;

constexpr int MAX_THREADS = 1024;
constexpr size_t MAX_SHARED = 48 << 10;
constexpr size_t STACK = 640 << 10, STACK_GUARD = 64 << 10;  // CUDA allows a thread 512 KB

// Mirrored by faults.py, which puts it into words.
struct Fault {
  char kind[32], text[224];
  long long block, thread, line, site, access;
  long long other_block, other_thread, other_line, other_site, other_access;
  long long offset, bytes, extent, item, skew, count;
};
struct Thread {
  void* stack;
  u64 value;
  uint3 index;
  int line;  // where it waits
  unsigned mask;
  int source;
  Collective what;
};
struct Warp { unsigned alive, waiting; };

extern "C" {
EMU_EXPORT Fault emu_fault, emu_warning;
EMU_EXPORT char emu_printed[1 << 20];
}
static size_t printed;
static void (*body)(void**);
static void** arguments;
static Thread threads[MAX_THREADS];
static Warp warps[MAX_THREADS / 32];
static int me, count, started, finished;
static volatile long long block;
static int ready[MAX_THREADS], ready_count;
static struct { int arrived, votes, result, site, first; } gate;  // the block's barrier
static char* stacks;
static int guarded, fibers, idle_count;
static void *idle[MAX_THREADS], *host;

// The checker's view of a launch. An unchecked build leaves these empty.
static void on_block(), on_pause(), on_barrier(), on_warp_sync(int warp, unsigned lanes);

static Fault& describe(Fault& fault, const char* kind, const char* text = "") {
  snprintf(fault.kind, sizeof fault.kind, "%s", kind);
  snprintf(fault.text, sizeof fault.text, "%s", text);
  fault.block = fault.other_block = block;
  fault.thread = me;
  return fault;
}

[[noreturn]] static void leave() {
  void* abandoned;
  emu_switch(&abandoned, host);
  __builtin_unreachable();
}

void stop(const char* kind, const char* text, int line, long long number) {
  describe(emu_fault, kind, text).line = line;
  emu_fault.count = number;
  leave();
}

// `waiter` waits for `absent`, which has returned or waits somewhere else.
[[noreturn]] static void stuck(const char* kind, int waiter, int absent) {
  me = waiter;
  emu_fault.other_thread = absent;
  emu_fault.other_line = warps[absent / 32].alive >> absent % 32 & 1 ? threads[absent].line : 0;
  emu_fault.extent = count;
  stop(kind, "", threads[waiter].line, gate.arrived);
}

[[noreturn]] static void deadlock() {
  for (int w = 0; w * 32 < count; w++) {
    if (!warps[w].waiting) continue;
    int waiter = w * 32 + __builtin_ctz(warps[w].waiting);
    for (int lane = 0; lane < 32; lane++) {
      const Thread &a = threads[waiter], &b = threads[w * 32 + lane];
      bool joined = warps[w].waiting >> lane & 1 && a.mask == b.mask && a.what == b.what;
      if ((a.mask & warps[w].alive) >> lane & 1 && !joined) stuck("warp", waiter, w * 32 + lane);
    }
  }
  int absent = 0;
  while (warps[absent / 32].alive >> absent % 32 & 1) absent++;
  stuck("barrier", gate.first, absent);
}

static void begin_block() {
  started = finished = 0;
  for (int w = 0; w * 32 < count; w++) warps[w] = {count - w * 32 >= 32 ? ~0u : (1u << count % 32) - 1, 0};
  on_block();
}

static bool next_block() {
  if (++blockIdx.x == gridDim.x) {
    blockIdx.x = 0;
    if (++blockIdx.y == gridDim.y) {
      blockIdx.y = 0;
      if (++blockIdx.z == gridDim.z) return false;
    }
  }
  block = block + 1;
  begin_block();
  return true;
}

static void work();

static void* new_fiber() {
  char* low = stacks + fibers * STACK;
  if (fibers == guarded) mprotect(low + STACK_GUARD, STACK - STACK_GUARD, PROT_READ | PROT_WRITE), guarded++;
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  void** frame = (void**)(low + STACK - fibers++ * 7 % 512 * 64) - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof *frame);
  frame[RETURN_WORD] = (void*)work;
  return frame;
}

// Parks this fiber in `save`, and runs a thread that can go on.
static inline void yield(void** save) {
  if (ready_count) {
    Thread& next = threads[me = ready[--ready_count]];
    threadIdx = next.index;
    if (save != &next.stack) emu_switch(save, next.stack);
  } else if (started < count) {
    emu_switch(save, idle_count ? idle[--idle_count] : new_fiber());
  } else {
    deadlock();
  }
}

// Completes the warp operation that `lane` waits in, if every living lane of its mask has joined it.
static void try_release(int w, int lane) {
  Thread* lanes = threads + w * 32;
  const unsigned mask = lanes[lane].mask, group = mask & warps[w].alive;
  const Collective what = lanes[lane].what;
  if (group & ~warps[w].waiting) return;
  u64 values[32];
  unsigned votes = 0;
  for (unsigned rest = group; rest; rest &= rest - 1) {
    int l = __builtin_ctz(rest);
    if (lanes[l].mask != mask || lanes[l].what != what) return;
    values[l] = lanes[l].value;
    votes |= unsigned(values[l] != 0) << l;
  }
  for (int l = 31; l >= 0; l--) {
    if (!(group >> l & 1)) continue;
    Thread& t = lanes[l];
    if (what == SHUFFLE && group >> t.source & 1) {
      t.value = values[t.source];
    } else if (what == SHUFFLE) {
      if (mask >> t.source & 1 && w * 32 + t.source < count) stuck("warp", w * 32 + l, w * 32 + t.source);
      t.value = ~0ull;  // undefined, and harmless if it is dropped: a NaN shows if it is not
      describe(emu_warning, "absent lane").line = t.line;
      emu_warning.thread = w * 32 + l;
      emu_warning.count = t.source;
    } else if (what == MATCH) {
      t.value = 0;
      for (int k = 0; k < 32; k++) t.value |= u64(group >> k & 1 && values[k] == values[l]) << k;
    } else {
      t.value = votes;
    }
    ready[ready_count++] = w * 32 + l;
  }
  warps[w].waiting &= ~group;
  on_warp_sync(w, group);
}

static void work() {
  for (;;) {
    threadIdx = threads[me = started++].index;
    body(arguments);
    on_pause();
    Warp& warp = warps[me / 32];
    warp.alive &= ~(1u << me % 32);
    for (int lane = 0; warp.waiting && lane < 32; lane++)
      if (warp.waiting >> lane & 1) try_release(me / 32, lane);
    if (++finished == count && !next_block()) leave();
    if (ready_count || started == count) yield(&idle[idle_count++]);
  }
}

int barrier(int line, int site, bool vote) {
  on_pause();
  threads[me].line = line;
  if (!gate.arrived) gate.site = site, gate.first = me;
  if (gate.site != site) stuck("barrier", gate.first, me);
  gate.votes += vote;
  if (++gate.arrived == count) {
    gate = {0, 0, gate.votes, 0, 0};
    for (int t = count; t--;) ready[ready_count++] = t;
    on_barrier();
  }
  yield(&threads[me].stack);
  return gate.result;
}

u64 collective(Collective what, unsigned mask, u64 value, int source, int line) {
  on_pause();
  Thread& t = threads[me];
  if (!(mask >> me % 32 & 1)) stop("mask", "", line, mask);
  t.what = what, t.mask = mask, t.value = value, t.source = source, t.line = line;
  warps[me / 32].waiting |= 1u << me % 32;
  try_release(me / 32, me % 32);
  yield(&t.stack);
  return t.value;
}

int print(const char* format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(emu_printed + printed, sizeof emu_printed - printed, format, values);
  va_end(values);
  if (length > 0) printed += length;
  if (printed >= sizeof emu_printed) printed = sizeof emu_printed - 1;
  return length;
}

// `shape` holds the grid and then the block. Returns whether emu_fault holds a fault. Not re-entrant.
extern "C" EMU_EXPORT bool emu_launch(void (*kernel)(void**), void** values, const unsigned* shape) {
  emu_fault = emu_warning = {};
  emu_printed[printed = 0] = 0;
  if (!stacks) {
    void* space = mmap(0, MAX_THREADS * STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED) return describe(emu_fault, "memory"), true;
    stacks = (char*)space;
  }
  body = kernel, arguments = values;
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], shape[4], shape[5]}, blockIdx = {};
  count = blockDim.x * blockDim.y * blockDim.z;
  for (int t = 0; t < count; t++)
    threads[t].index = {t % blockDim.x, t / blockDim.x % blockDim.y, t / (blockDim.x * blockDim.y)};
  block = 0, gate = {}, ready_count = idle_count = fibers = 0;
  begin_block();
  emu_switch(&host, new_fiber());
  host = 0;
  return emu_fault.kind[0];
}

#ifndef EMU_CHECKED
static void on_block() {}
static void on_pause() {}
static void on_barrier() {}
static void on_warp_sync(int, unsigned) {}
void* dynamic_shared() {
  alignas(256) static char memory[MAX_SHARED];
  return memory;
}
#endif
}  // namespace emu
