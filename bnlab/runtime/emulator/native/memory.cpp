// Sees every load and store of a kernel. The kernel is compiled with -fsanitize=thread,alignment,bounds
// but linked to this file, not to the sanitizers' libraries: the compiler places the calls, and we judge them.
#include <dlfcn.h>

namespace emu {
constexpr int MAX_REGIONS = 4096;
constexpr size_t GAP = 128 << 20;  // unmapped space round a region, so that a stray index names its buffer

struct Record { long long block, offset; int thread, region, bytes, access, site, line; };  // see checked.py

// Shared variables live as long as their library; a launch's buffers are listed apart.
static Region variables[MAX_REGIONS], buffers[MAX_REGIONS], dynamic;
static int variable_count, buffer_count;
static Region* active[2 * MAX_REGIONS + 1];  // touched by this launch, in order of first use
static int active_count;
static size_t shared_bytes;
static const Label* label;
static char *library, *image_low, *image_high;
static List<Record> records;
static size_t record_limit;
static unsigned last_site;

static bool allocate(Region& region, const char* name, size_t bytes, size_t item, size_t skew, bool shared) {
  size_t gap = GAP + (bytes & ~(GAP - 1)) * 4;
  void* space = mmap(0, 2 * gap + bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (space == MAP_FAILED || mprotect((char*)space + gap, skew + bytes + 1, PROT_READ | PROT_WRITE)) return false;
  region = {(char*)space + gap + skew, bytes, item, gap, skew, 0, 0, shared};
  snprintf(region.name, sizeof region.name, "%s", name);
  return true;
}

void* static_shared(const char* name, size_t bytes, size_t item) {
  if (variable_count == MAX_REGIONS || !allocate(variables[variable_count], name, bytes, item, 0, true)) abort();
  return variables[variable_count++].data;
}

void* dynamic_shared() {
  if (!dynamic.data && !allocate(dynamic, "", MAX_SHARED, 1, 0, true)) abort();
  return dynamic.data;
}

// The region whose surroundings hold `address`.
static Region* nearest(const char* address) {
  auto near = [=](const Region& r) { return size_t(address - r.data + GAP) < r.bytes + 2 * GAP; };
  for (int i = 0; i < buffer_count; i++) if (near(buffers[i])) return &buffers[i];
  for (int i = 0; i < variable_count; i++) if (near(variables[i])) return &variables[i];
  if (!near(dynamic)) return 0;
  snprintf(dynamic.name, sizeof dynamic.name, "%s", label->name);
  dynamic.item = label->item;
  return &dynamic;
}

static unsigned site_of(const void* return_address) { return (char*)return_address - 1 - library; }

[[noreturn]] static void bad_address(const char* kind, const char* address, size_t bytes, Access how, unsigned site) {
  Region* region = nearest(address);
  for (size_t item = 1; !region && item <= 16; item *= 2) region = nearest(address - (item << 32));  // 0u - 1
  if (region) locate(emu_fault, kind, *region, address - region->data, bytes);
  else describe(emu_fault, kind).offset = (long long)address, emu_fault.bytes = bytes;
  emu_fault.access = how, emu_fault.site = site;
  leave();
}

// An address in no active region: a region's first use, a constant or __device__ variable, or a fault.
__attribute__((noinline)) static bool admit(char* address, size_t bytes, Access how, unsigned site) {
  if (!host) return false;  // no launch: a library is being loaded
  Region* region = nearest(address);
  if (region && address >= region->data && address + bytes <= region->data + region->bytes) {
    active[active_count++] = region;
    if (region->shared && region != &dynamic && (shared_bytes += region->bytes) > MAX_SHARED)
      stop("shared", "", 0, shared_bytes);
    return true;
  }
  Dl_info place;
  if (region || !dladdr(address, &place) || place.dli_fbase != library)
    bad_address("bounds", address, bytes, how, site);
  if (!image_low || address < image_low) image_low = address;
  if (address >= image_high) image_high = address + 1;
  return false;
}

static inline void observe(const volatile void* pointer, size_t bytes, Access how, const void* return_address) {
  char* address = (char*)pointer;
  if (size_t(address - stacks) < MAX_THREADS * STACK || (address >= image_low && address < image_high)) return;
  auto in = [=](const auto& variable) { return size_t(address - (char*)&variable) < sizeof variable; };
  if (in(threadIdx) || in(blockIdx) || in(blockDim) || in(gridDim)) return;
  const unsigned site = last_site = site_of(return_address);
  int i = 0;
  while (i < active_count && size_t(address - active[i]->data) >= active[i]->bytes) i++;
  if (i == active_count && !admit(address, bytes, how, site)) return;
  Region& region = *active[i];
  const size_t offset = address - region.data;
  if (offset + bytes > region.bytes) bad_address("bounds", address, bytes, how, site);
  if (region.shared && region.seen != block_began) {
    memset(region.data, 0xff, region.bytes);  // a new block finds NaN, not what the last one left
    region.seen = block_began;
  }
  check_order(region, offset, bytes, how, site);
  if (!record_limit) return;
  if (records.size == record_limit) stop("record", "", 0, record_limit);
  records.add({block, (long long)offset, me, i, int(bytes), how < ATOMIC ? how : ATOMIC, int(site), 0});
}

void touch(const volatile void* address, size_t bytes, Access how) {
  if (how >= ATOMIC && size_t(address) % bytes) {
    emu_fault.count = bytes;
    bad_address("alignment", (char*)address, bytes, how, site_of(__builtin_return_address(0)));
  }
  if (bytes) observe(address, bytes, how, __builtin_return_address(0));
  // A __device__ variable is not watched, but as a counter it does put blocks in order.
  if (how >= ATOMIC && address >= image_low && address < image_high) block_used_atomic = true;
}

extern "C" {
// Frees the last launch's buffers and makes ready for a launch from the library that holds `own_label`.
EMU_EXPORT void emu_reset(const Label* own_label, size_t dynamic_bytes, size_t most_records) {
  for (int i = 0; i < active_count; i++) free(active[i]->cells), active[i]->cells = 0, active[i]->seen = 0;
  for (int i = 0; i < buffer_count; i++)
    munmap(buffers[i].data - buffers[i].skew - buffers[i].gap, 2 * buffers[i].gap + buffers[i].bytes);
  active_count = buffer_count = 0;
  Dl_info place;
  dladdr(label = own_label, &place);
  library = (char*)place.dli_fbase, image_low = image_high = 0;
  dynamic_shared();
  dynamic.bytes = shared_bytes = dynamic_bytes;
  records.size = last_site = 0, record_limit = most_records;
  forget_order();
}

// A fenced-off copy of `data`, starting `skew` bytes past an aligned address. Null if there is no room.
EMU_EXPORT void* emu_buffer(const char* name, const void* data, size_t bytes, size_t item, size_t skew) {
  if (buffer_count == MAX_REGIONS || !allocate(buffers[buffer_count], name, bytes, item, skew, false)) return 0;
  return memcpy(buffers[buffer_count++].data, data, bytes);
}

EMU_EXPORT void emu_write_back(int buffer, void* original) {
  const Region& copy = buffers[buffer];
  if (memcmp(original, copy.data, copy.bytes)) memcpy(original, copy.data, copy.bytes);  // it may be read-only
}

EMU_EXPORT size_t emu_records(Record** first) { return *first = records.items, records.size; }
EMU_EXPORT bool emu_region(int i, Fault* facts) {
  if (i == active_count) return false;
  locate(*facts, active[i]->shared ? "shared" : "global", *active[i], 0, 0);
  return true;
}

#define HOOK(name, bytes, how) \
  EMU_EXPORT void __tsan_##name(void* address) { observe(address, bytes, how, __builtin_return_address(0)); }
#define HOOKS(n)                                      \
  HOOK(read##n, n, READ) HOOK(write##n, n, WRITE)     \
  HOOK(unaligned_read##n, n, READ) HOOK(unaligned_write##n, n, WRITE)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
EMU_EXPORT void __tsan_read_range(void* p, size_t n) { observe(p, n, READ, __builtin_return_address(0)); }
EMU_EXPORT void __tsan_write_range(void* p, size_t n) { observe(p, n, WRITE, __builtin_return_address(0)); }
// Clang copies a struct through these. Before version 15 it calls memcpy, which build.py redirects here.
EMU_EXPORT void* __tsan_memmove(void* to, const void* from, size_t n) {
  observe(from, n, READ, __builtin_return_address(0));
  observe(to, n, WRITE, __builtin_return_address(0));
  return memmove(to, from, n);
}
EMU_EXPORT void* __tsan_memset(void* to, int value, size_t n) {
  observe(to, n, WRITE, __builtin_return_address(0));
  return memset(to, value, n);
}
#define ALIAS(name, target, From) EMU_EXPORT void* name(void*, From, size_t) __attribute__((alias(#target)));
ALIAS(__tsan_memcpy, __tsan_memmove, const void*) ALIAS(__wrap_memcpy, __tsan_memmove, const void*)
ALIAS(__wrap_memset, __tsan_memset, int)
EMU_EXPORT void __tsan_init() {}
EMU_EXPORT void __tsan_func_entry(void*) {}
EMU_EXPORT void __tsan_func_exit() {}
EMU_EXPORT void __tsan_vptr_update(void*, void*) {}
EMU_EXPORT void __tsan_vptr_read(void*) {}

// The layouts of these two are UndefinedBehaviorSanitizer's, the same in GCC and Clang.
struct Place { const char* file; unsigned line, column; };
struct Type { unsigned short kind, info; char name[1]; };
struct Mismatch { Place place; Type* type; unsigned char log_alignment, use; };
struct Overrun { Place place; Type *array, *index; };

EMU_EXPORT void __ubsan_handle_type_mismatch_v1(Mismatch* what, char* address) {
  emu_fault.count = 1 << what->log_alignment;
  bad_address("alignment", address, 0, READ, site_of(__builtin_return_address(0)));
}

EMU_EXPORT void __ubsan_handle_out_of_bounds(Overrun* what, long long index) {
  const int unused = 64 - (1 << (what->index->info >> 1));
  emu_fault.offset = what->index->info & 1 ? (long long)(u64(index) << unused) >> unused : index;
  emu_fault.site = site_of(__builtin_return_address(0));
  stop("index", what->array->name, what->place.line, what->place.column);
}
}
}  // namespace emu
