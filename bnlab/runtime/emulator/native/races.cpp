// Finds data races: unordered accesses to one address by two threads, unless both read or both are atomic.
// Shadow memory keeps each cell's last accesses, so a race is found whichever thread ran first.
namespace emu {
// Of many concurrent accesses, only the two in the most distant threads are kept. A barrier that orders both
// covers a warp or a block that holds both, and so orders the rest too.
struct Pair { Stamp first, second; };
struct Cell { Stamp writer; Pair readers; };
struct Atomics { Stamp latest, other; unsigned fences; };

enum Space { BUFFER, SHARED, VARIABLE, LOCAL };  // an argument, __shared__, __device__ or __constant__, the stack
struct Region {
  char* data;
  size_t bytes, item;
  size_t before, after;  // the unused space round it
  Space space;
  char name[96];
  const void* library;  // that declares it
  Cell* cells;
  Atomics* atomics;  // beside `cells`, from the region's first atomic on
  int shift;         // a cell covers 2^shift bytes
  unsigned seen;     // the clock of the last block that touched it
  bool* touched;     // for each PIECE, beside `cells`
  void* owner;       // in a program: its allocation
};

// A conflict that may yet prove benign: a write that changes nothing, or a read that proves to be `polling`.
struct Suspect {
  Region* region;
  size_t offset, bytes;
  Stamp mine, other;
  char before[16];
};
static List<Suspect> writes, reads;
static struct Recent {  // the thread's last reads since it wrote or waited
  struct { const void* address; unsigned site; } reads[4];
  unsigned count;
} recent;
static Sites volatiles;

// What the launch has overwritten of __device__ variables, which outlive it.
struct Saved { char* address; size_t bytes; char before[16]; };
static List<Saved> overwritten;

static const void* last_located;  // the owner

static Fault& locate(Fault& fault, const char* kind, const Region& region, long long offset, size_t bytes) {
  describe(fault, kind, region.name), last_located = region.owner;
  fault.offset = offset, fault.bytes = bytes, fault.extent = region.bytes, fault.item = region.item;
  fault.skew = region.space == BUFFER ? size_t(region.data) % 16 : 0, fault.space = region.space;
  return fault;
}

[[noreturn]] static void report_race(const Suspect& s) {
  Fault& fault = locate(emu_fault, "race", *s.region, s.offset, s.bytes);
  fault.count = volatiles.has(s.mine.site) + volatiles.has(s.other.site);
  if (!fault.count) fault.count = knowledge[me].saw_flag || knowledge[me].polled;  // the data behind a flag
  fault.block = in_turn(turn_of(s.mine), block_count), fault.other_block = in_turn(turn_of(s.other), block_count);
  fault.thread = s.mine.thread, fault.other_thread = s.other.thread;
  fault.site = s.mine.site * SITE_UNIT, fault.other_site = s.other.site * SITE_UNIT;
  fault.access = s.mine.how, fault.other_access = s.other.how;
  leave();
}

static inline void settle_writes() {
  for (; writes.size; writes.size--) {
    const Suspect& s = writes[writes.size - 1];
    if (memcmp(s.before, s.region->data + s.offset, s.bytes)) report_race(s);
  }
}

static unsigned read_site(const Suspect& s) { return s.mine.how == READ ? s.mine.site : s.other.site; }

__attribute__((noinline)) static void suspect(Region& region, size_t offset, Stamp mine, Stamp other) {
  Suspect s = {&region, offset, size_t(1) << region.shift, mine, other};
  if ((mine.releases() && other.how >= ATOMIC) || (other.releases() && mine.how >= ATOMIC)) return;
  const Stamp read = mine.how == READ ? mine : other, write = mine.how == READ ? other : mine;
  const bool fenced = write.how < ATOMIC ? write.releases()
                      : mine.how == READ ? region.atomics[offset >> region.shift].fences : knowledge[me].released;
  if (read.how == READ && (write.how == CONDITIONAL || (fenced && volatiles.has(read.site)))) {
    for (const Suspect& known : reads) if (read_site(known) == read.site) return;
    reads.add(s);
  } else if (mine.how == WRITE && other.how < ATOMIC && !other.stale()) {
    memcpy(s.before, region.data + offset, s.bytes);
    writes.add(s);
  } else {
    report_race(s);
  }
}

// Memory that costs only where it is touched. Null if there is no room.
constexpr size_t SMALL = 1 << 20, HEADER = 64, PIECE = 1 << 14;
static void* zeros(size_t bytes) {
  char* const space = bytes < SMALL ? (char*)calloc(HEADER + bytes, 1) : reserve(HEADER + bytes, PROT_READ | PROT_WRITE);
  return space ? *(size_t*)space = bytes, space + HEADER : 0;
}
static void discard(void* given) {
  if (!given) return;
  char* const space = (char*)given - HEADER;
  if (*(size_t*)space < SMALL) free(space);
  else munmap(space, HEADER + *(size_t*)space);
}

// Makes cells of 2^shift bytes for `bytes`, from those that the region has.
template <class T> static void regrid(const Region& region, T*& cells, int shift, size_t bytes) {
  T *const made = (T*)zeros(((bytes >> shift) + 1) * sizeof(T));
  if (!made) stop("memory", "", 0, 0);
  for (size_t piece = 0; cells && piece < region.bytes; piece += PIECE)
    for (size_t at = piece; region.touched[piece / PIECE] && at < piece + PIECE && at < region.bytes; at += size_t(1) << shift)
      made[at >> shift] = cells[at >> region.shift];
  discard(cells);
  cells = made;
}

// Cells start as wide as the first access, and split when a narrower or offset one comes.
__attribute__((noinline)) static void refine(Region& region, int shift, size_t bytes) {
  regrid(region, region.cells, shift, bytes);
  if (region.atomics) regrid(region, region.atomics, shift, bytes);
  bool* const touched = (bool*)zeros(bytes / PIECE + 1);
  if (!touched) stop("memory", "", 0, 0);
  if (region.touched) memcpy(touched, region.touched, region.bytes / PIECE + 1), discard(region.touched);
  region.shift = shift, region.bytes = bytes, region.touched = touched;
}

// From the running thread: 0 in its warp, 1 in its block, 2 in another.
static inline int distance(Stamp stamp) { return stamp.clock < block_began ? 2 : stamp.thread / 32 != me / 32; }

static inline void remember(Pair& pair, Stamp stamp, bool shared) {
  if (synchronised(pair.first, shared)) pair.first = stamp;
  else if (distance(pair.first) >= distance(pair.second) || synchronised(pair.second, shared)) pair.second = stamp;
  else pair.first = stamp;
}

// A plain access to a cell that has seen atomics.
__attribute__((noinline)) static void check_atomics(Region& region, size_t at, Stamp mine) {
  const Atomics& past = region.atomics[at >> region.shift];
  const bool shared = region.space == SHARED;
  if (!ordered(past.latest, shared)) suspect(region, at, mine, past.latest);
  if (ordered(past.other, shared)) return;
  // Whoever draws the last ticket may reset the counter. Another order of turns shows whether the ticket decided.
  if (ordered(past.latest, shared) && (mine.how == WRITE || knowledge[me].address == region.data + at)) relied_on_turns = true;
  else suspect(region, at, mine, past.other);
}

static inline void note_atomic(Region& region, size_t at, Stamp mine, bool first_cell) {
  Atomics& past = region.atomics[at >> region.shift];
  const bool shared = region.space == SHARED;
  for (Stamp* other = &past.latest; other <= &past.other; other++)
    if ((mine.block_scope() || other->block_scope()) && other->clock < block_began && !ordered(*other, shared)) suspect(region, at, mine, *other);
  if (shared && past.latest.clock < block_began) past = {};
  if (first_cell) hand_over(region.data + at, past.fences);
  if (!synchronised(past.latest, shared) && (distance(past.latest) >= distance(past.other) || synchronised(past.other, shared)))
    past.other = past.latest;
  past.latest = mine;
}

__attribute__((noinline)) static void note_volatile(Region& region, size_t offset, Stamp mine) {
  const size_t i = offset >> region.shift;
  if (mine.releases()) region.atomics[i].fences = release();
  if (mine.how != READ) return;
  if (!region.atomics) return poll(mine.site, 0, false);
  const bool other_block = region.cells[i].writer.clock < block_began && region.atomics[i].latest.clock < block_began;
  poll(mine.site, other_block && region.space == SHARED ? 0 : region.atomics[i].fences, other_block);
}

static inline void check_order(Region& region, size_t offset, size_t bytes, Stamp mine, bool is_volatile) {
  if (!region.cells || (offset | bytes) & ((1 << region.shift) - 1))
    refine(region, __builtin_ctzll(offset | bytes | 16), region.bytes);
  const Access how = Access(mine.how);
  const bool shared = region.space == SHARED;
  if (is_volatile) volatiles.insert(mine.site), mine.special = how == WRITE && knowledge[me].released;
  if (how == READ) {
    recent.reads[recent.count++ % 4] = {region.data + offset, unsigned(mine.site)};
  } else {
    settle_writes();
    for (unsigned i = 0; how == CONDITIONAL && i < 4 && i < recent.count; i++)
      if (recent.reads[i].address == region.data + offset) polling.insert(recent.reads[i].site);
    recent.count = 0;
    if (fenced_block && how == WRITE) memset(knowledge[me].polls, 0, sizeof knowledge->polls);
    if ((how != WRITE || mine.releases()) && !region.atomics) regrid(region, region.atomics, region.shift, region.bytes);
  }
  const size_t width = 1 << region.shift;
  size_t unwritten = 0, first_unwritten = 0;
  for (size_t at = offset; at < offset + bytes; at += width) {
    Cell& cell = region.cells[at >> region.shift];
    region.touched[at / PIECE] = true;
    const bool updated = region.atomics && region.atomics[at >> region.shift].latest.clock;
    const bool after_writer = ordered(cell.writer, shared) ||
                              (cell.writer.releases() && has_acquired(region.atomics[at >> region.shift].fences));
    if (!after_writer) suspect(region, at, mine, cell.writer);
    if (updated && how < ATOMIC) check_atomics(region, at, mine);
    if (shared && how != WRITE && cell.writer.clock < block_began && !unwritten++) first_unwritten = at;
    if (how == READ) {
      remember(cell.readers, mine, shared);
      continue;
    }
    if (region.space == VARIABLE && !cell.writer.clock && !updated) {
      overwritten.add({region.data + at, width});
      memcpy(overwritten[overwritten.size - 1].before, region.data + at, width);
    }
    for (Stamp* reader = &cell.readers.first; reader <= &cell.readers.second; reader++) {
      if (synchronised(*reader, shared)) reader->special |= reader->how == READ;
      else if (handed_over(*reader)) *reader = {};
      else suspect(region, at, mine, *reader);
    }
    if (how != WRITE) {
      note_atomic(region, at, mine, at == offset);
      continue;
    }
    // A write of the same value is benign, like a read, until the value changes.
    if (!after_writer) remember(cell.readers, cell.writer, shared);
    cell.writer = mine;
  }
  if (is_volatile) note_volatile(region, offset, mine);
  if (unwritten && (!emu_warning.kind[0] || !strcmp(emu_warning.kind, "gap")))  // a gap may be a struct's padding
    locate(emu_warning, unwritten * width < bytes ? "gap" : "unwritten", region, first_unwritten, width).site = mine.site * SITE_UNIT;
}

static void on_pause() { settle_writes(), recent.count = 0; }

static void finish_requests();
static void on_end() {
  finish_requests();
  for (const Suspect& s : reads) if (!polling.has(read_site(s))) report_race(s);
}

static void forget_races() { writes.size = reads.size = volatiles.size = overwritten.size = recent.count = 0; }

extern "C" EMU_EXPORT size_t emu_overwritten(Saved** first) { return *first = overwritten.items, overwritten.size; }

// Puts the __device__ variables back as they were before the last run. Returns whether it had written any.
extern "C" EMU_EXPORT int emu_undo() {
  for (const Saved& saved : overwritten) memcpy(saved.address, saved.before, saved.bytes);
  const bool any = overwritten.size;
  return overwritten.size = 0, any;
}
}  // namespace emu
