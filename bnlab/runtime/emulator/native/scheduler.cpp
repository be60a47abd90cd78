// Runs a grid on one processor thread: blocks in turn, and a block's threads in turn until each must wait.
// A thread that never waits hands its stack to the next, so a kernel with no barrier switches no fiber.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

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
EMU_EXPORT Position position;
EMU_EXPORT int warpSize = 32;
alignas(256) char dynamic_shared[MARGIN + MAX_SHARED + MARGIN];

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_GUARD = 64 << 10;
constexpr int SPIN = 32, STALL = 1 << 14;  // polls before a spinning thread yields, and before it gives up

// Mirrored by faults.py, which puts it into words.
struct Fault {
  char kind[32], text[224];
  long long block, thread, line, site, access;
  long long other_block, other_thread, other_line, other_site, other_access;
  long long offset, bytes, extent, item, skew, space, count;
};
struct Thread {
  void* stack;
  char* stack_low;
  u64 value;
  uint3 index;
  int line;  // where it waits
  unsigned mask;
  int source;
  Collective what;
  int idle_atomics, volatile_reads;
  int asking;  // the line of the __activemask() that it is in
  bool overtaken;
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
static long long block_count;
static bool reversed;  // blocks and threads take their turns from the last to the first
static int ready[MAX_THREADS], ready_count;
static struct { int threads[MAX_THREADS]; unsigned first, end; } spinning;  // a queue
static struct { int arrived, votes, result, site, first; } gate;  // the block's barrier
static char* stacks;
static size_t stack_size;
static int guarded, fibers, idle_count;
static void *idle[MAX_THREADS], *host;

// The checker's view of a launch. An unchecked build leaves these empty.
static void on_block(), on_turn(), on_pause(), on_arrival(), on_barrier(), on_warp_sync(int warp, unsigned lanes), on_end();
static void on_atomic(void* address, size_t bytes, Access how, bool whole_device, const void* return_address);

// Address space that is reserved but not used still counts against `ulimit -v`: take at most 1 / `share` of that.
static size_t room(size_t wanted, size_t share) {
  rlimit cap;
  getrlimit(RLIMIT_AS, &cap);
  return cap.rlim_cur / share < wanted ? (cap.rlim_cur / share | (STACK_GUARD - 1)) + 1 : wanted;
}

static char* reserve(size_t bytes, int protection, void* hint = 0) {
  void* space = mmap(hint, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return space == MAP_FAILED ? 0 : (char*)space;
}

static bool reserve_stacks() {
  if (stacks) return true;
  stack_size = STACK_GUARD + room(576 << 10, 16 * MAX_THREADS);  // CUDA allows a thread 512 KB
  return (stacks = reserve(MAX_THREADS * stack_size, PROT_NONE));
}

// A program's host code has the same instrumentation as its kernels, and may call the same functions.
static inline bool on_device() { return size_t((char*)__builtin_frame_address(0) - stacks) < MAX_THREADS * stack_size; }
static void (*host_stop)(const char* kind, const char* text);

// Which of `total` blocks or threads has the n-th turn.
static inline long long in_turn(long long n, long long total) { return reversed ? total - 1 - n : n; }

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
  if (!on_device() && host_stop) host_stop(kind, text);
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

static void begin_block(long long number) {
  const dim3 grid = position.gridDim;
  block = number;
  position.blockIdx = {unsigned(number % grid.x), unsigned(number / grid.x % grid.y), unsigned(number / grid.x / grid.y)};
  started = finished = 0;
  for (int w = 0; w * 32 < count; w++) warps[w] = {count - w * 32 >= 32 ? ~0u : (1u << count % 32) - 1, 0};
  on_block();
}

static void next_block() {
  const long long turn = in_turn(block, block_count) + 1;
  if (turn == block_count) on_end(), leave();
  begin_block(in_turn(turn, block_count));
}

static void work();

static void* new_fiber() {
  char* low = stacks + fibers * stack_size;
  if (fibers == guarded) mprotect(low + STACK_GUARD, stack_size - STACK_GUARD, PROT_READ | PROT_WRITE), guarded++;
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  void** frame = (void**)(low + stack_size - fibers++ * 7 % 512 * 64) - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof *frame);
  frame[RETURN_WORD] = (void*)work;
  return frame;
}

// Parks this fiber in `save`, and runs a thread that can go on.
static inline void yield(void** save) {
  if (!ready_count && started == count && spinning.first != spinning.end)
    ready[ready_count++] = spinning.threads[spinning.first++ % MAX_THREADS];
  if (ready_count) {
    Thread& next = threads[me = ready[--ready_count]];
    position.threadIdx = next.index;
    on_turn();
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
  for (int turn = 32; turn--;) {
    const int l = in_turn(turn, 32);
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
  char* const low = stacks + (fibers - 1) * stack_size + STACK_GUARD;
  for (;;) {
    Thread& thread = threads[me = in_turn(started++, count)];
    position.threadIdx = thread.index, thread.stack_low = low, thread.idle_atomics = thread.volatile_reads = thread.overtaken = 0;
    on_turn();
    body(arguments);
    on_pause();
    Warp& warp = warps[me / 32];
    warp.alive &= ~(1u << me % 32);
    for (int lane = 0; warp.waiting && lane < 32; lane++)
      if (warp.waiting >> lane & 1) try_release(me / 32, lane);
    if (++finished == count) next_block();
    if (ready_count || started == count) yield(&idle[idle_count++]);
  }
}

int barrier(int line, int site, bool vote) {
  if (!on_device()) stop("misuse", "", line, 0);
  on_pause();
  threads[me].line = line;
  if (!gate.arrived) gate.site = site, gate.first = me;
  if (gate.site != site) stuck("barrier", gate.first, me);
  on_arrival();
  gate.votes += vote;
  if (++gate.arrived == count) {
    gate = {0, 0, gate.votes, 0, 0};
    for (int t = count; t--;) ready[ready_count++] = in_turn(t, count);
    on_barrier();
  }
  yield(&threads[me].stack);
  return gate.result;
}

u64 collective(Collective what, unsigned mask, u64 value, int source, int line) {
  if (!on_device()) stop("misuse", "", line, 0);
  on_pause();
  Thread& t = threads[me];
  if (!(mask >> me % 32 & 1)) stop("mask", "", line, mask);
  t.what = what, t.mask = mask, t.value = value, t.source = source, t.line = line;
  warps[me / 32].waiting |= 1u << me % 32;
  try_release(me / 32, me % 32);
  yield(&t.stack);
  return t.value;
}

// Lets the rest of the block run first.
static void step_aside() {
  on_pause();
  spinning.threads[spinning.end++ % MAX_THREADS] = me;
  yield(&threads[me].stack);
}

// The lanes that reach this line while the thread lets all others go first: a warp that is as converged as it can be.
unsigned active_mask(int line) {
  Thread &t = threads[me], *lanes = threads + (me & -32);
  t.asking = t.line = line;
  step_aside();
  if (t.asking) {
    unsigned mask = 0;
    for (int l = 0; l < 32; l++) mask |= unsigned(lanes[l].asking == line) << l;
    for (int l = 0; l < 32; l++)
      if (mask >> l & 1) lanes[l].value = mask, lanes[l].asking = 0;
  }
  return t.value;
}

// Counts one more poll of what may be a spin-wait.
static inline void spin(int& polls) {
  polls = (polls + 1) % STALL;
  if (polls % SPIN != SPIN - 1) return;
  if (reversed && polls == STALL - 1) leave();  // it waits for an earlier block, as a chained scan does
  step_aside();
}

u64 atomic_load(void* address, size_t bytes, Access how, bool whole_device) {
  if (on_device()) on_atomic(address, bytes, how, whole_device, __builtin_return_address(0));
  u64 value = 0;
  memcpy(&value, address, bytes);
  return value;
}

// A thread whose atomics change nothing may be waiting for another.
void atomic_store(void* address, size_t bytes, u64 value) {
  int& idle = threads[me].idle_atomics;
  if (!memcmp(address, &value, bytes) && on_device()) return spin(idle);
  memcpy(address, &value, bytes);
  idle = 0;
}

int print(const char* format, ...) {
  va_list values;
  va_start(values, format);
  if (!on_device()) {
    const int length = vprintf(format, values);
    return va_end(values), length;
  }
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
  if (!reserve_stacks()) return describe(emu_fault, "memory"), true;
  body = kernel, arguments = values;
  position.gridDim = {shape[0], shape[1], shape[2]}, position.blockDim = {shape[3], shape[4], shape[5]};
  block_count = 1ll * shape[0] * shape[1] * shape[2], count = shape[3] * shape[4] * shape[5];
  for (int t = 0; t < count; t++) threads[t].index = {t % shape[3], t / shape[3] % shape[4], t / (shape[3] * shape[4])};
  for (int t = 0; t < ((count + 31) & -32); t++) threads[t].asking = 0;
  gate = {}, ready_count = idle_count = fibers = spinning.first = spinning.end = 0;
  begin_block(in_turn(0, block_count));
  emu_switch(&host, new_fiber());
  host = 0;
  return emu_fault.kind[0];
}

#ifndef EMU_CHECKED
static void on_block() {}
static void on_turn() {}
static void on_pause() {}
static void on_arrival() {}
static void on_barrier() {}
static void on_warp_sync(int, unsigned) {}
static void on_end() {}
static void on_atomic(void*, size_t, Access, bool, const void*) {}
#endif
}  // namespace emu
