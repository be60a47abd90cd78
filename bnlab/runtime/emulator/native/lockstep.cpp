// Finds which lanes of a warp run each instruction together.
//
// Threads run in turn, so each leaves a trace of its basic blocks and accesses. A warp's traces are then replayed
// side by side. The lanes that are earliest in the flow graph go first, so that lanes which a branch has parted meet
// again where their paths join, and all finish one iteration of a loop before any starts the next.

namespace emu {
constexpr int BRANCH = 3;      // after READ, WRITE and ATOMIC: the start of a basic block, or the tally of a branch
constexpr int MAX_CALLERS = 8;  // that tell apart the calls of a function which was not inlined
constexpr size_t MAX_PENDING = 1 << 27;  // or an endless loop would fill the memory before it timed out

struct Step {
  u64 callers;
  unsigned site, bytes;
  int kind;
  bool loose;  // a struct that is aligned to less than its size
  bool operator==(const Step& s) const { return site == s.site && callers == s.callers && bytes == s.bytes && kind == s.kind; }
};
struct Node {
  Step step;
  List<unsigned> next, tallies;
  unsigned test;            // the site of the last comparison before the next node
  unsigned number;          // in the depth-first search
  int rank, end;            // its place in the order and, if it heads a loop, the place after the loop's last node
  bool shared_head;         // it heads two loops, because the outer one starts with the inner one
  long long runs, divergent, costly;
};
static List<Node> nodes;  // the flow graph, as far as threads have walked it. Node 0 comes before the kernel
static bool ranked;

static struct Lane {
  List<unsigned> trace;  // each node and, after an access, its region and the two halves of its offset
  unsigned last, replayed;  // nodes
  void** first_frame;
} lanes[MAX_THREADS];
static long long traced_block;
static size_t pending;  // words in all traces

static void count_request(unsigned node, int warp, unsigned mask, const unsigned* const* operands);

// Bourdoncle's weak topological order: a topological order in which each loop's nodes are side by side.
struct Ranking {
  List<unsigned> path;
  unsigned visited;
  int place;

  unsigned visit(unsigned at) {
    Node& node = nodes[at];
    unsigned head = node.number = ++visited;
    bool loop = false;
    path.add(at);
    for (unsigned next : node.next)
      if (const unsigned reached = nodes[next].number ? nodes[next].number : visit(next); reached <= head)
        head = reached, loop = true;
    if (head != node.number) return head;
    node.number = ~0u;
    while (path[--path.size] != at) nodes[path[path.size]].number = 0;
    if (loop) {
      node.end = place -= 2;
      for (unsigned next : node.next)
        if (!nodes[next].number) visit(next);
    }
    node.rank = place -= 2;
    return head;
  }
};

static void rank_nodes() {
  for (Node& node : nodes) node.number = node.end = node.shared_head = 0;
  Ranking ranking = {};
  ranking.visit(0), free(ranking.path.items);
  // Compilers move a loop's test to its end. A second way back to the head of such a loop is an inner loop's.
  for (const Node& node : nodes)
    for (unsigned next : node.next)
      if (nodes[next].rank <= node.rank && nodes[next].end == node.rank + 2)
        nodes[next].shared_head = node.test || node.next.size > 1;
  ranked = true;
}

static bool leaves_loop(const Node& node) {
  for (const Node& head : nodes)
    if (head.end && head.rank <= node.rank && node.rank < head.end)
      for (unsigned next : node.next)
        if (nodes[next].rank < head.rank || nodes[next].rank > head.end) return true;
  return false;
}

// The place in the order at which a lane waits to go from one node to another.
static inline int place_of(const Node& from, const Node& to) {
  return to.rank > from.rank ? to.rank : to.shared_head ? from.rank + 1 : to.end;
}

#define EMU_EACH_LANE(l, mask) for (unsigned rest = mask, l; rest && (l = __builtin_ctz(rest), true); rest &= rest - 1)

struct Replay {
  Lane* const own;
  const unsigned* cursor[32];
  int place[32];
  unsigned left;                     // the lanes with more of their trace to run
  unsigned parted_at[32], side[32];  // the branch at which a lane was left waiting, and the lanes that were with it

  // The lanes of `mask` have run one node together. Finds where each goes next.
  void advance(unsigned mask) {
    Node& from = nodes[own[__builtin_ctz(mask)].replayed];
    EMU_EACH_LANE(l, mask) {
      if (cursor[l] == own[l].trace.end()) left &= ~(1u << l);
      else place[l] = place_of(from, nodes[*cursor[l]]);
    }
    if (!(mask &= left)) return;
    int cuts = 0;
    unsigned before = *cursor[__builtin_ctz(mask)];
    EMU_EACH_LANE(l, mask) {
      if (nodes[*cursor[l]].step.kind != BRANCH) return;
      cuts += *cursor[l] != before, before = *cursor[l];
    }
    from.runs++, from.divergent += cuts > 0, from.costly += cuts > 1;
    // One cut, as at `if (i < n)`, is costly only if the lanes that wait then have a path of their own to run.
    if (const unsigned waiting = cuts == 1 ? mask & ~earliest(mask) : 0) {
      const int first = __builtin_ctz(waiting);
      parted_at[first] = &from - nodes.items, side[first] = waiting;
    }
  }

  unsigned earliest(unsigned among) const {
    int first = __builtin_ctz(among);
    unsigned mask = 0;
    EMU_EACH_LANE(l, among) {
      if (place[l] < place[first]) first = l, mask = 0;
      if (place[l] == place[first] && *cursor[l] == *cursor[first]) mask |= 1u << l;
    }
    return mask;
  }

  void run(int warp) {
    for (int l = 0; l < 32; l++) cursor[l] = own[l].trace.begin(), left |= unsigned(own[l].trace.size > 0) << l;
    if (!left) return;
    if (!ranked) rank_nodes();
    advance(left);  // they start together: at the kernel's start, or at a barrier
    while (left) {
      const unsigned mask = earliest(left), first = __builtin_ctz(mask), node = *cursor[first];
      const bool access = nodes[node].step.kind != BRANCH;
      if (side[first] == mask) nodes[parted_at[first]].costly++;
      if (access) count_request(node, warp, mask, cursor);
      EMU_EACH_LANE(l, mask) own[l].replayed = node, cursor[l] += access ? 4 : 1, side[l] = 0;
      advance(mask);
    }
    for (int l = 0; l < 32; l++) {
      pending -= own[l].trace.size, own[l].trace.size = 0;
      if (own[l].trace.capacity > 1 << 14) free(own[l].trace.items), own[l].trace = {};
    }
  }
};

static void replay(int warp) { Replay{lanes + 32 * warp}.run(warp); }

static void replay_block() {
  for (int warp = 0; warp * 32 < count; warp++) replay(warp);
}

// Replays traces as soon as they are whole, so that they take little memory.
static void replay_finished() {
  static unsigned barrier;
  static int warp;  // that had the last turn
  if (traced_block != block || barrier != last_barrier) replay_block();
  else if (!warps[warp].alive) replay(warp);
  if (traced_block != block)
    for (int t = 0; t < count; t++) lanes[t].last = lanes[t].replayed = 0;
  traced_block = block, barrier = last_barrier, warp = me / 32;
}

static unsigned follow(unsigned from, const Step& step) {
  for (unsigned next : nodes[from].next)
    if (nodes[next].step == step) return next;
  unsigned found = 1;
  while (found < nodes.size && !(nodes[found].step == step)) found++;
  if (found == nodes.size) nodes.add({step});
  nodes[from].next.add(found), ranked = false;
  return found;
}

static inline void trace(const Step& step) {
  if ((pending += step.kind == BRANCH ? 1 : 4) > MAX_PENDING)
    emu_fault.site = step.site, stop("trace", "", 0, MAX_PENDING * sizeof(unsigned) >> 20);
  lanes[me].trace.add(lanes[me].last = follow(lanes[me].last, step));
}

static void trace_access(int region, size_t offset, size_t bytes, Access how, unsigned site, bool loose) {
  Lane& lane = lanes[me];
  trace({nodes[lane.last].step.callers, site, unsigned(bytes), how < ATOMIC ? how : ATOMIC, loose});
  lane.trace.add(region), lane.trace.add(offset), lane.trace.add(offset >> 32);
}

static void forget_traces() {
  for (Node& node : nodes) free(node.next.items), free(node.tallies.items);
  for (Lane& lane : lanes) free(lane.trace.items), lane = {};
  nodes.size = pending = 0, traced_block = -1;
  nodes.add({{0, 0, 0, BRANCH}});
}

// What -fsanitize-coverage calls: at the start of each basic block, and before each comparison.
extern "C" {
EMU_EXPORT void __sanitizer_cov_trace_pc() {
  if (purpose != RECORD || !on_device()) return;
  void** frame = *(void***)__builtin_frame_address(0);  // a frame holds its caller's frame, and its return address
  if (!lanes[me].last) lanes[me].first_frame = frame;
  u64 callers = 0;
  for (int i = 0; i < MAX_CALLERS && is_local(frame) && frame < lanes[me].first_frame; i++, frame = (void**)*frame)
    callers = (callers + u64(frame[1])) * 0x9e3779b97f4a7c15;
  trace({callers, site_of(__builtin_return_address(0)), 0, BRANCH});
}
#define EMU_TEST(name)                                                                                   \
  EMU_EXPORT void __sanitizer_cov_trace_##name() {                                                       \
    if (purpose == RECORD && on_device()) nodes[lanes[me].last].test = site_of(__builtin_return_address(0)); \
  }
#define EMU_TESTS(n) EMU_TEST(cmp##n) EMU_TEST(const_cmp##n)
EMU_TESTS(1) EMU_TESTS(2) EMU_TESTS(4) EMU_TESTS(8) EMU_TEST(cmpf) EMU_TEST(cmpd) EMU_TEST(switch)
}
}  // namespace emu
