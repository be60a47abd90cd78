// Scratch memory waits here for the next call, since new memory costs page faults. An arena starts with its size.
// A call takes one out of its slot atomically, so threads never share one, and a fork leaves no lock held.
inline long long* idle_arenas[16];

inline void* take_arena(long long bytes) {
  long long* arena = nullptr;
  for (auto& slot : idle_arenas)
    if ((arena = __atomic_exchange_n(&slot, nullptr, __ATOMIC_ACQUIRE))) break;
  if (arena && *arena >= bytes) return arena + 1;
  __builtin_free(arena);
  if (!(arena = (long long*)__builtin_malloc(bytes + 8))) return nullptr;
#ifdef MADV_HUGEPAGE
  if (bytes >= 1 << 22) madvise((void*)((unsigned long long)arena & -4096), bytes, MADV_HUGEPAGE);
#endif
  *arena = bytes;
  return arena + 1;
}

inline void return_arena(void* memory) {
  long long* arena = (long long*)memory - 1;
  if (*arena <= 1 << 29)
    for (auto& slot : idle_arenas)
      if (__sync_bool_compare_and_swap(&slot, nullptr, arena)) return;
  __builtin_free(arena);
}

inline void free_arenas() {
  for (auto& slot : idle_arenas) __builtin_free(__atomic_exchange_n(&slot, nullptr, __ATOMIC_ACQUIRE));
}
