// Turns a crash or a block that never ends into a fault with a block, a thread and a line.
// It takes over the process's signals, so only a process that runs users' code starts it.
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

namespace emu {
constexpr int TICKS_A_SECOND = 20;
static double patience;
static long long watched, ticks;
static pid_t parent;

static void interrupted(int number, siginfo_t* info, void* context) {
  char* address = (char*)info->si_addr;
  if (number == SIGPROF) {
    if (getppid() != parent) _exit(1);
    if (watched != block) watched = block, ticks = 0;
    if (++ticks < patience * TICKS_A_SECOND) return;
    describe(emu_fault, "timeout");
  } else if (size_t(address - stacks + stack_size) < (MAX_THREADS + 1) * stack_size) {
    describe(emu_fault, "stack");
  } else {
    describe(emu_fault, "crash", strsignal(number));
  }
  emu_fault.site = last_site;
#ifdef __linux__
  const mcontext_t& registers = ((ucontext_t*)context)->uc_mcontext;
#ifdef __x86_64__
  const size_t site = (char*)registers.gregs[REG_RIP] - library;
#else
  const size_t site = (char*)registers.pc - library;
#endif
  emu_fault.other_site = site < MAX_SITE ? site : 0;  // it may lie in the emulator, not in the kernel
#endif
  leave();
}

static void (*handler)(int, siginfo_t*, void*) = interrupted;
constexpr int SIGNALS[] = {SIGPROF, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT};

static void take_signals() {
  constexpr size_t SPARE = 256 << 10;  // the fault may be that the thread's own stack is full
  static thread_local stack_t stack;
  if (!stack.ss_sp) stack.ss_sp = reserve(stack.ss_size = SPARE, PROT_READ | PROT_WRITE), sigaltstack(&stack, 0);
  struct sigaction action = {};
  action.sa_sigaction = handler, action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
  for (int number : SIGNALS) sigaction(number, &action, 0);
}

// Limits each block's processor time, or with 0 ends that.
static void watch(double seconds) {
  if (seconds) take_signals();
  const suseconds_t period = seconds ? 1000000 / TICKS_A_SECOND : 0;
  patience = seconds, ticks = 0, parent = getppid();
  const itimerval timer = {{0, period}, {0, period}};
  setitimer(ITIMER_PROF, &timer, 0);
}

extern "C" EMU_EXPORT void emu_watch(double seconds) {
  watch(seconds);
  for (int number : SIGNALS)
    if (!seconds) signal(number, number == SIGPROF ? SIG_IGN : SIG_DFL);
}
}  // namespace emu
