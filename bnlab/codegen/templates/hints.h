// Hints for newer GPUs. They change when things happen, never what is computed.

// Starts a line on its way to L2, without holding a register for it.
FORMULA void prefetch([[maybe_unused]] const void* p) {
#if __CUDA_ARCH__ >= 800
  asm volatile("prefetch.global.L2 [%0];" ::"l"(p));
#endif
}
// A kernel that is launched to overlap may start once every block of the one before has said so,
// and must wait before it reads what that one writes. In an ordinary launch, both do nothing.
FORMULA void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
FORMULA void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
