// The happens-before relation. A barrier orders a block, and a _sync call its lanes. A fence and then an atomic or
// a volatile store is a release. A later atomic on that address acquires it, as does a volatile load and then a fence.
#include <stdlib.h>

namespace emu {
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
  T* begin() const { return items; }
  T* end() const { return items + size; }
  T& operator[](size_t i) const { return items[i]; }
};

constexpr size_t SITE_UNIT = 4, MAX_SITE = SITE_UNIT << 21;  // a call is no shorter than the unit
struct Stamp {
  u64 clock : 30;  // 0: never
  u64 thread : 10, how : 2;
  u64 special : 1;  // its meaning depends on `how`: see below
  u64 site : 21;    // the instruction's offset in the kernel's library, in SITE_UNITs
  bool stale() const { return special && how == READ; }  // its value has been overwritten since
  bool releases() const { return special && how == WRITE; }  // a volatile store after a fence
  bool block_scope() const { return special && how >= ATOMIC; }
};

struct Sites : List<unsigned> {
  bool has(unsigned site) const {
    for (unsigned known : *this) if (known == site) return true;
    return false;
  }
  void insert(unsigned site) { if (!has(site)) add(site); }
};
// Loads that may race, because they only synchronise: they lead to a conditional atomic on their address or,
// if they are volatile, to a fence.
static Sites polling;

// A logical clock, which ticks at each synchronisation.
static unsigned now, block_began, last_barrier;
static unsigned warp_synced[MAX_THREADS / 32], lanes_synced[MAX_THREADS][32];
static List<unsigned> beginnings;  // of each block

// A node of the happens-before graph: a fence, or the join of its parents. Event 0 is none.
struct Event {
  unsigned clock, parents[2], mark;
  bool is_fence, whole_device;
  unsigned short thread;
  unsigned barrier, warp_sync;  // the last before the fence
};
static List<Event> events;
static struct Knowledge {
  unsigned acquired, released;  // the fences that a thread comes after, and those that its next release publishes
  unsigned passed;              // `released` as of its last atomic, which was on `address`
  const void* address;
  unsigned polled;              // the releases that its volatile loads have seen, which its next fence acquires
  bool polled_other_block;      // then the fence must have device scope
  bool saw_flag;                // it has ever seen one
  unsigned polls[4];            // the sites of its volatile loads since its last store
} knowledge[MAX_THREADS];
static bool fenced_block, news;          // whether `knowledge` has changed in this block, and since the last barrier
static unsigned swept, sweep, frontier;  // events above `frontier` that `swept` reaches have the mark `sweep`
static bool relied_on_turns;             // an access was in order only because of which thread's atomic came first

template <class T, class Early> static size_t count_while(const List<T>& sorted, Early early) {
  size_t low = 0, high = sorted.size;
  while (low < high) {
    const size_t middle = (low + high) / 2;
    if (early(sorted[middle])) low = middle + 1;
    else high = middle;
  }
  return low;
}

static size_t turn_of(Stamp stamp) { return count_while(beginnings, [=](unsigned clock) { return clock <= stamp.clock; }) - 1; }

static inline bool synchronised(Stamp earlier, bool shared) {
  if (earlier.clock < block_began) return !earlier.clock || shared;
  if (earlier.clock < last_barrier || earlier.thread == me) return true;
  return earlier.thread / 32 == me / 32 &&
         (earlier.clock < warp_synced[me / 32] || earlier.clock < lanes_synced[me][earlier.thread % 32]);
}

// Marks the events from `first` on that `root` reaches.
static void mark_ancestors(unsigned root, size_t first) {
  if (root != swept) frontier = swept = root, events[root].mark = ++sweep;
  for (; frontier >= first; frontier--)
    if (events[frontier].mark == sweep)
      for (unsigned parent : events[frontier].parents) events[parent].mark = sweep;
}

static bool has_acquired(unsigned event) {
  const unsigned root = knowledge[me].acquired;
  if (!event || root < event) return false;
  mark_ancestors(root, event);
  return events[event].mark == sweep && (relied_on_turns = true);
}

// Whether a release and an acquire put `earlier` before the running thread.
__attribute__((noinline)) static bool handed_over(Stamp earlier) {
  const unsigned root = knowledge[me].acquired;
  if (!root) return false;
  const size_t first = count_while(events, [=](const Event& event) { return event.clock <= earlier.clock; });
  mark_ancestors(root, first);
  const bool own_block = earlier.clock >= block_began;
  const unsigned end = own_block ? now + 1 : beginnings[turn_of(earlier) + 1];
  for (size_t i = first; i <= root && events[i].clock < end; i++) {
    const Event& event = events[i];
    if (event.mark != sweep || !event.is_fence || !(own_block || event.whole_device)) continue;
    if (earlier.thread == event.thread || earlier.clock < event.barrier ||
        (earlier.thread / 32 == event.thread / 32 && earlier.clock < event.warp_sync))
      return relied_on_turns = true;
  }
  return false;
}

static inline bool ordered(Stamp earlier, bool shared) { return synchronised(earlier, shared) || handed_over(earlier); }

static unsigned join(unsigned a, unsigned b) {
  const unsigned old = a < b ? a : b, young = a < b ? b : a;
  if (!old || old == young || events[young].parents[0] == old || events[young].parents[1] == old) return young;
  events.add({now, {a, b}});
  return events.size - 1;
}

void fence(bool whole_device) {
  if (!on_device()) return;
  Knowledge& mine = knowledge[me];
  for (unsigned site : mine.polls) if (site) polling.insert(site);
  if (whole_device || !mine.polled_other_block)
    mine.acquired = join(mine.acquired, mine.polled), mine.polled = mine.polled_other_block = 0;
  unsigned warp_sync = warp_synced[me / 32];
  if (lanes_synced[me][me % 32] > warp_sync) warp_sync = lanes_synced[me][me % 32];
  events.add({++now, {mine.acquired, mine.released}, 0, true, whole_device, (unsigned short)me, last_barrier, warp_sync});
  mine.released = events.size - 1;
  fenced_block = news = true;
}

// An atomic acquires and releases. `held` is what has been released on its address.
static inline void hand_over(const void* address, unsigned& held) {
  Knowledge& mine = knowledge[me];
  if (held) mine.acquired = join(mine.acquired, held), fenced_block = news = true;
  if (mine.address != address || mine.passed != mine.released) held = join(held, mine.released);
  mine.address = address, mine.passed = mine.released;
}

// A volatile store after a fence. It is an event of its own, so that a thread that has seen it comes after it.
static unsigned release() {
  events.add({now, {knowledge[me].released}});
  return events.size - 1;
}

// A volatile load, of an address on which `held` has been released.
static void poll(unsigned site, unsigned held, bool other_block) {
  Knowledge& mine = knowledge[me];
  if (held) mine.polled = join(mine.polled, held), mine.polled_other_block |= other_block, news = mine.saw_flag = true;
  fenced_block = true;
  for (unsigned known : mine.polls) if (known == site) return;
  memmove(mine.polls + 1, mine.polls, sizeof mine.polls - sizeof *mine.polls);
  mine.polls[0] = site;
}

template <class Member> static void pool_knowledge(int first, int end, Member member) {
  Knowledge all = {};
  for (int t = first; t < end; t++) {
    if (!member(t)) continue;
    const Knowledge& own = knowledge[t];
    all.acquired = join(all.acquired, own.acquired), all.released = join(all.released, own.released);
    all.polled = join(all.polled, own.polled), all.polled_other_block |= own.polled_other_block;
  }
  for (int t = first; t < end; t++) {
    if (!member(t)) continue;
    Knowledge& own = knowledge[t];
    own.acquired = all.acquired, own.released = all.released;
    own.polled = all.polled, own.polled_other_block = all.polled_other_block;
  }
}

static void on_block() {
  beginnings.add(block_began = last_barrier = ++now);
  if (fenced_block) memset(knowledge, 0, count * sizeof *knowledge);
  fenced_block = news = false;
}

static void on_barrier() {
  last_barrier = ++now;
  if (news) pool_knowledge(0, count, [](int) { return true; });
  news = false;
}

static void on_warp_sync(int warp, unsigned lanes) {
  ++now;
  if (news) pool_knowledge(warp * 32, warp * 32 + 32, [=](int t) { return lanes >> t % 32 & 1; });
  if (lanes == ~0u) {
    warp_synced[warp] = now;
    return;
  }
  for (unsigned a = lanes; a; a &= a - 1)
    for (unsigned b = lanes; b; b &= b - 1) lanes_synced[warp * 32 + __builtin_ctz(a)][__builtin_ctz(b)] = now;
}

static void forget_order() {
  now = swept = polling.size = beginnings.size = events.size = 0, relied_on_turns = false;
  events.add({});
  memset(knowledge, 0, sizeof knowledge);
  memset(warp_synced, 0, sizeof warp_synced);
  memset(lanes_synced, 0, sizeof lanes_synced);
}
}  // namespace emu
