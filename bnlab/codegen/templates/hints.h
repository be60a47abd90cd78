{# Hints for newer GPUs. They change when things happen, never what is computed. #}
// Starts a cache line on its way to L2, without holding a register for it.
FORMULA void prefetch([[maybe_unused]] const void* p) {
#if __CUDA_ARCH__ >= 800
  asm volatile("prefetch.global.L2 [%0];" ::"l"(p));
#endif
}
// From Hopper on, a kernel that is launched to overlap may start once every block of the one before has called this.
FORMULA void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// An overlapping kernel must call this before it reads what the one before wrote. Otherwise it does nothing.
FORMULA void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
