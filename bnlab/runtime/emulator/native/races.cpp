// Finds accesses to one address, by two threads and not all reads, that nothing puts in order.
// Each cell of memory remembers one writer and one reader, so a race is found whichever thread ran first.
#include <stdlib.h>

namespace emu {
struct Stamp {
  u64 clock : 32;  // 0: never
  u64 thread : 10, atomic : 1;
  u64 site : 21;  // the instruction's offset in the kernel's library
};
struct Cell { Stamp writer, reader; };

struct Region {  // an argument's buffer, or a __shared__ variable
  char* data;
  size_t bytes, item, gap, skew;
  Cell* cells;
  int shift;  // a cell covers 2^shift bytes
  bool shared;
  unsigned seen;  // the clock of the last block that touched it
  char name[96];
};

template <class T> struct List {
  T* items;
  size_t size, capacity;
  void add(const T& item) {
    if (size == capacity) {
      T* larger = (T*)realloc(items, (2 * size + 1024) * sizeof(T));
      if (!larger) stop("memory", "", 0, 0);
      items = larger, capacity = 2 * size + 1024;
    }
    items[size++] = item;
  }
};

// The clock ticks wherever threads are put in order.
static unsigned now, block_began, last_barrier;
static unsigned warp_synced[MAX_THREADS / 32], lanes_synced[MAX_THREADS][32];
struct Past { unsigned began, fenced; };
static List<Past> blocks;
static bool block_used_atomic;

// A conflict that may yet prove harmless: a write that changes nothing, or the read before an atomicCAS.
struct Suspect {
  Region* region;
  size_t offset, bytes;
  Stamp mine, other;
  Access how, other_how;
  char before[16];
};
static List<Suspect> writes;
static Suspect early_read;

static size_t block_of(Stamp stamp) {
  size_t low = 0, high = blocks.size;
  while (high - low > 1) (blocks.items[(low + high) / 2].began <= stamp.clock ? low : high) = (low + high) / 2;
  return low;
}

static inline bool ordered(Stamp earlier, const Region& region) {
  if (earlier.clock < block_began)  // between blocks, only __threadfence and then an atomic give order
    return !earlier.clock || region.shared ||
           (block_used_atomic && blocks.items[block_of(earlier)].fenced > earlier.clock);
  if (earlier.clock < last_barrier || earlier.thread == me) return true;
  return earlier.thread / 32 == me / 32 &&
         (earlier.clock < warp_synced[me / 32] || earlier.clock < lanes_synced[me][earlier.thread % 32]);
}

static Fault& locate(Fault& fault, const char* kind, const Region& region, long long offset, size_t bytes) {
  describe(fault, kind, region.name);
  fault.offset = offset, fault.bytes = bytes, fault.extent = region.bytes, fault.item = region.item;
  fault.skew = region.skew;
  return fault;
}

[[noreturn]] static void convict(const Suspect& s) {
  Fault& fault = locate(emu_fault, "race", *s.region, s.offset, s.bytes);
  fault.site = s.mine.site, fault.access = s.how;
  fault.other_block = block_of(s.other), fault.other_thread = s.other.thread;
  fault.other_site = s.other.site, fault.other_access = s.other_how;
  leave();
}

static inline void settle_writes() {
  for (; writes.size; writes.size--) {
    const Suspect& s = writes.items[writes.size - 1];
    if (memcmp(s.before, s.region->data + s.offset, s.bytes)) convict(s);
  }
}

__attribute__((noinline)) static void suspect(Suspect s) {
  if (s.how == WRITE && !s.other.atomic) {
    memcpy(s.before, s.region->data + s.offset, s.bytes);
    writes.add(s);
  } else if (s.how == READ && s.other.atomic && !early_read.region) {
    early_read = s;
  } else {
    convict(s);
  }
}

// Cells start as wide as the first access, and split when a narrower or offset one comes.
__attribute__((noinline)) static void refine(Region& region, size_t offset, size_t bytes) {
  int shift = __builtin_ctzll(offset | bytes | 16);
  size_t size = (region.bytes >> shift) + 1;
  Cell* cells = (Cell*)calloc(size, sizeof(Cell));
  if (!cells) stop("memory", "", 0, 0);
  for (size_t i = 0; region.cells && i < size; i++) cells[i] = region.cells[i >> (region.shift - shift)];
  free(region.cells);
  region.cells = cells, region.shift = shift;
}

static inline void check_order(Region& region, size_t offset, size_t bytes, Access how, unsigned site) {
  if (!region.cells || (offset | bytes) & ((1 << region.shift) - 1)) refine(region, offset, bytes);
  const Stamp mine = {now, u64(me), how >= ATOMIC, site};
  const size_t width = 1 << region.shift;
  if (how != READ) settle_writes();
  if (how >= ATOMIC && !region.shared) block_used_atomic = true;
  if (how == COMPARE_AND_SWAP && early_read.region == &region && early_read.offset == offset) early_read.region = 0;
  for (size_t at = offset; at < offset + bytes; at += width) {
    Cell& cell = region.cells[at >> region.shift];
    if (!(mine.atomic && cell.writer.atomic) && !ordered(cell.writer, region))
      suspect({&region, at, width, mine, cell.writer, how, cell.writer.atomic ? ATOMIC : WRITE});
    if (region.shared && how != WRITE && cell.writer.clock < block_began && !emu_warning.kind[0])
      locate(emu_warning, "unwritten", region, at, width).site = site;
    if (how == READ) {
      if (ordered(cell.reader, region)) cell.reader = mine;  // else keep the one that can still race
      continue;
    }
    if (how == COMPARE_AND_SWAP && cell.reader.thread == me && cell.reader.clock >= block_began) cell.reader = {};
    if (!ordered(cell.reader, region)) suspect({&region, at, width, mine, cell.reader, how, READ});
    cell.writer = mine;
  }
}

static void on_block() {
  block_began = last_barrier = ++now;
  block_used_atomic = false;
  blocks.add({now, 0});
}

static void on_pause() {
  settle_writes();
  if (early_read.region) convict(early_read);
}

static void on_barrier() { last_barrier = ++now; }

static void on_warp_sync(int warp, unsigned lanes) {
  ++now;
  if (lanes == ~0u) {
    warp_synced[warp] = now;
    return;
  }
  for (unsigned a = lanes; a; a &= a - 1)
    for (unsigned b = lanes; b; b &= b - 1) lanes_synced[warp * 32 + __builtin_ctz(a)][__builtin_ctz(b)] = now;
}

void fence() { blocks.items[block].fenced = ++now; }

static void forget_order() {
  now = 0, blocks.size = writes.size = 0, early_read.region = 0;
  memset(warp_synced, 0, sizeof warp_synced);
  memset(lanes_synced, 0, sizeof lanes_synced);
}
}  // namespace emu
