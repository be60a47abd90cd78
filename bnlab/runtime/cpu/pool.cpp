// The threads of the cpu back end. A child of fork starts its own, since the parent's don't exist in it.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>

#include "arenas.cpp"

namespace {

using Work = void (*)(void* context, long long task);
using OpenMP = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

constexpr int MAX_THREADS = 256;
constexpr long long SPIN_NS = 200000;  // after this long without work, a thread sleeps
constexpr unsigned long long OPEN = 1 << 16, INSIDE = OPEN - 1, ROUND = OPEN << 1;

#define LOAD(v) __atomic_load_n(&(v), __ATOMIC_SEQ_CST)
#define ADD(v, n) __atomic_fetch_add(&(v), n, __ATOMIC_SEQ_CST)

// Each thread starts on its own share, so that it finds its data in cache from the last launch.
// It then steals from the others, so that a thread that is late or asleep holds nobody up.
struct Job {
  Work work;
  void* context;
  int shares;
  struct alignas(64) { long long next, end; } share[MAX_THREADS];

  void deal(Work work_, void* context_, long long tasks, int threads) {
    work = work_, context = context_, shares = tasks < threads ? tasks : threads;
    for (int s = 0; s < shares; ++s) share[s] = {tasks * s / shares, tasks * (s + 1) / shares};
  }
  void help(int thread) {
    for (int k = 0; k < shares; ++k) {
      auto& mine = share[(thread + k) % shares];
      for (long long task; LOAD(mine.next) < mine.end && (task = ADD(mine.next, 1)) < mine.end;) work(context, task);
    }
  }
};

struct Pool {
  Job job;
  alignas(64) unsigned long long state = 0;  // the round, whether it is open, and the threads inside it
  alignas(64) int sleepers = 0;
  int started = 1;
  bool taken = false;
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
} pool;

int wanted = 1;
OpenMP openmp = nullptr;
int (*openmp_thread)() = nullptr;

long long now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

void relax(int spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
  if (spins % 256 == 255) sched_yield();
}

void* serve(void* number) {
  const int thread = (long)number;
  long long worked = now();
  for (unsigned long long seen = 0;;) {
    unsigned long long state;
    for (int spins = 0; (state = LOAD(pool.state)) / ROUND == seen; ++spins) {
      relax(spins);
      if (spins % 64 || now() - worked < SPIN_NS) continue;
      pthread_mutex_lock(&pool.mutex);
      ADD(pool.sleepers, 1);
      while (LOAD(pool.state) / ROUND == seen) pthread_cond_wait(&pool.wake, &pool.mutex);
      ADD(pool.sleepers, -1);
      pthread_mutex_unlock(&pool.mutex);
    }
    if (thread >= LOAD(wanted)) {
      seen = state / ROUND;
      continue;
    }
    if (state & OPEN) {
      if (!__atomic_compare_exchange_n(&pool.state, &state, state + 1, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) continue;
      pool.job.help(thread);
      ADD(pool.state, -1);
    }
    seen = state / ROUND, worked = now();
  }
}

void start_threads(int count) {
  sigset_t all, before;  // signals are Python's to handle, on its own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t id; pool.started < count && !pthread_create(&id, nullptr, serve, (void*)(long)pool.started); ++pool.started)
    pthread_detach(id);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

const int forks = pthread_atfork(nullptr, nullptr, [] { pool = Pool(), openmp = nullptr; });

}  // namespace

int* thread_count = &wanted;
void* arena_functions[] = {(void*)take_arena, (void*)return_arena};

extern "C" void release_arenas() { free_arenas(); }

extern "C" void set_threads(int count) { __atomic_store_n(&wanted, count, __ATOMIC_SEQ_CST); }

extern "C" void set_openmp(OpenMP parallel, int (*thread_number)()) { openmp_thread = thread_number, openmp = parallel; }

extern "C" void parallel_for(Work work, void* context, long long tasks) {
  const int threads = LOAD(wanted);
  // A caller that finds the pool in use runs serially: the cores are busy anyway.
  if (threads == 1 || __atomic_test_and_set(&pool.taken, __ATOMIC_ACQUIRE)) {
    for (long long task = 0; task < tasks; ++task) work(context, task);
    return;
  }
  pool.job.deal(work, context, tasks, threads);
  if (pool.started < pool.job.shares) start_threads(pool.job.shares);
  ADD(pool.state, ROUND + OPEN);
  if (LOAD(pool.sleepers)) {
    pthread_mutex_lock(&pool.mutex);
    pthread_mutex_unlock(&pool.mutex);
    pthread_cond_broadcast(&pool.wake);
  }
  pool.job.help(0);
  ADD(pool.state, -OPEN);
  for (int spins = 0; LOAD(pool.state) & INSIDE; ++spins) relax(spins);
  __atomic_clear(&pool.taken, __ATOMIC_RELEASE);
}

// The same on PyTorch's OpenMP team, whose threads spin between its operators and would compete with ours.
extern "C" void parallel_for_openmp(Work work, void* context, long long tasks) {
  const int threads = LOAD(wanted);
  if (!openmp || threads == 1) return parallel_for(work, context, tasks);
  Job job;
  job.deal(work, context, tasks, threads);
  openmp([](void* data) {
    Job& job = *(Job*)data;
    if (openmp_thread() < job.shares) job.help(openmp_thread());
  }, &job, 0, 0);
}
