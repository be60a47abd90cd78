// Counts what each warp request costs: sectors of global memory, passes over shared memory, atomics that collide.

namespace emu {
constexpr int SECTOR = 32, BANKS = 32, BANK_BYTES = 4, WIDEST = 16;
constexpr size_t MAX_LIBRARY = 1u << 31;  // as far as the compiler's code reaches

// One instruction's requests to one region, or one branch. Mirrored by recording.py, which explains the fields.
struct Tally {
  long long site, line, region, kind;
  long long accesses, bytes, distinct, requests, needed, asked, moved, passes, bank_conflicts, collisions;
  long long runs, divergent, costly, exits;
  long long excess, block, warp, width, offsets[32];  // the worst request
};
static List<Tally> tallies;
static List<unsigned char*> touched;  // for each region and kind of access, a bit for each byte

static const Region& region_at(int index) { return index == VARIABLES ? undeclared : *active[index]; }

static Tally& tally_of(unsigned node, int region) {
  for (unsigned known : nodes[node].tallies)
    if (tallies[known].region == region) return tallies[known];
  nodes[node].tallies.add(tallies.size);
  tallies.add({nodes[node].step.site, 0, region, nodes[node].step.kind});
  return tallies[tallies.size - 1];
}

// Marks an aligned piece of a region, and returns how many of its bytes are new.
static int touch(const Tally& tally, size_t address, size_t width) {
  const size_t slot = (tally.region - VARIABLES) * BRANCH + tally.kind;
  const Region& region = region_at(tally.region);
  while (touched.size <= slot) touched.add(0);
  const size_t bytes = tally.region == VARIABLES ? MAX_LIBRARY : region.bytes;  // calloc maps pages as they are used
  if (!touched[slot] && !(touched[slot] = (unsigned char*)calloc(bytes / 8 + 8, 1))) stop("memory", "", 0, 0);
  const size_t bit = address - (size_t(region.data) & -WIDEST);
  unsigned short& seen = ((unsigned short*)touched[slot])[bit / WIDEST];
  const unsigned fresh = ((1u << width) - 1) << bit % WIDEST & ~seen;
  seen |= fresh;
  return __builtin_popcount(fresh);
}

// The different values of address / unit among some lanes, in `found`. Returns how many there are.
static int different(const size_t* address, unsigned mask, size_t unit, size_t* found) {
  int n = 0;
  size_t highest = 0;
  EMU_EACH_LANE(l, mask) {
    const size_t value = address[l] & -unit;
    int i = value > highest ? 0 : n;
    while (i && found[i - 1] != value) i--;
    if (!i) found[n++] = value;
    if (value > highest) highest = value;
  }
  return n;
}

// Returns the passes beyond the least. Lanes that share a word share a pass. Accesses of 8 bytes are served by
// half-warps and those of 16 by quarter-warps, and lanes conflict only within those.
static int count_passes(Tally& tally, const size_t* address, unsigned mask, size_t width) {
  const int together = width > BANK_BYTES ? BANKS * BANK_BYTES / width : 32;
  int conflicts = 0;
  for (int first = 0; first < 32; first += together) {
    size_t words[32];
    int depth[BANKS] = {}, passes = 0;
    for (int i = different(address, mask & ~0u >> (32 - together) << first, BANK_BYTES, words); i--;)
      if (++depth[words[i] / BANK_BYTES % BANKS] > passes) passes++;
    tally.passes += passes, conflicts += passes ? passes - 1 : 0;
  }
  return tally.bank_conflicts += conflicts, conflicts;
}

static void count_piece(Tally& tally, int warp, const size_t* address, unsigned mask, size_t width) {
  const Region& region = region_at(tally.region);
  size_t found[32];
  const int threads = __builtin_popcount(mask), places = different(address, mask, width, found);
  for (int i = 0; i < places; i++) tally.distinct += touch(tally, found[i], width);
  const auto whole_sectors = [&](int n) { return (n * width + SECTOR - 1) / SECTOR * SECTOR; };
  const long long needed = whole_sectors(places), moved = SECTOR * different(address, mask, SECTOR, found);
  const int collisions = tally.kind == ATOMIC ? threads - places : 0;
  tally.needed += needed, tally.asked += whole_sectors(threads), tally.moved += moved, tally.collisions += collisions;
  const long long excess =
      collisions + (region.space == SHARED ? count_passes(tally, address, mask, width) : (moved - needed) / SECTOR);
  if (tally.requests++ && excess <= tally.excess) return;
  tally.excess = excess, tally.block = traced_block, tally.warp = warp, tally.width = width;
  for (int l = 0; l < 32; l++) tally.offsets[l] = mask >> l & 1 ? address[l] - size_t(region.data) : -1;
}

static void count_request(unsigned node, int warp, unsigned mask, const unsigned* const* operands) {
  const Step step = nodes[node].step;
  while (mask) {
    const int region = operands[__builtin_ctz(mask)][1];
    // A GPU moves a struct in aligned pieces of at most 16 bytes, each with a request of its own.
    // In shared memory, NVIDIA's compiler can know the address to be better aligned than the type is.
    size_t address[32], alignment = step.bytes | (step.loose && region_at(region).space != SHARED ? 4 : WIDEST);
    unsigned here = 0;
    EMU_EACH_LANE(l, mask) {
      if (int(operands[l][1]) != region) continue;
      alignment |= address[l] = size_t(region_at(region).data) + operands[l][2] + (size_t(operands[l][3]) << 32);
      here |= 1u << l;
    }
    const size_t width = alignment & -alignment;
    Tally& tally = tally_of(node, region);
    tally.accesses += __builtin_popcount(here), tally.bytes += __builtin_popcount(here) * size_t(step.bytes);
    for (size_t done = 0; done < step.bytes; done += width) {
      count_piece(tally, warp, address, here, width);
      EMU_EACH_LANE(l, here) address[l] += width;
    }
    mask &= ~here;
  }
}

static void finish_requests() {
  if (purpose != RECORD) return;
  replay_block();
  for (const Node& node : nodes) {
    if (node.next.size < 2 || !node.runs) continue;
    Tally branch = {node.test ? node.test : node.step.site, 0, -1, BRANCH};
    branch.runs = node.runs, branch.divergent = node.divergent, branch.costly = node.costly;
    branch.exits = leaves_loop(node) ? node.divergent : 0;
    tallies.add(branch);
  }
}

static void forget_requests() {
  for (unsigned char* bits : touched) free(bits);
  touched.size = tallies.size = 0;
  forget_traces();
}

extern "C" EMU_EXPORT size_t emu_tallies(Tally** first) { return *first = tallies.items, tallies.size; }
}  // namespace emu
