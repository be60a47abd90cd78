{# The entry point of a "cpp" program: it picks each step's strategy and launches the kernels. #}
// What stays the same from call to call. The runtime fills it in, eight bytes a field.
struct Bound {
  void (*parallel_for)(void (*work)(void* context, long long task), void* context, long long tasks);
  int (*matrix_product)(int bytes, const void* a, const void* b, void* out, long long m, long long k, long long n,
                        int transpose_a, int transpose_b);
  long long cache_bytes;
  const int* threads;
{% for size in program.sizes %}
  long long {{ size }};
{% endfor %}
{% for buffer in program.constants %}
  const {{ buffer.dtype | c_type }}* {{ buffer.name }};
{% endfor %}
{% if host.scratch %}
  void* (*take_arena)(long long bytes);
  void (*return_arena)(void* memory);
{% endif %}
};

{% if program.launches() | selectattr("grid", "defined") | selectattr("grid") | list %}
// Runs KERNEL for each task, on the threads. It isn't inlined, so steps that share a kernel share its machine code.
template <auto KERNEL, class... Arguments>
static __attribute__((noinline)) void launch(const Bound* bound, long long tasks, Arguments... arguments) {
  const auto each = [&](long long task) { KERNEL(arguments..., task, tasks); };
  if (tasks == 1) each(0);
  else if (tasks > 1)
    bound->parallel_for([](void* context, long long task) { (*(decltype(&each))context)(task); }, (void*)&each, tasks);
}

{% endif %}
{% if host.scratch %}
// Memory for one call's intermediate values: on the stack if it is small, and aligned to a cache line.
struct Scratch {
  char small[1 << 14];
  const Bound* bound;
  void* large;
  Scratch(const Bound* b, long long bytes) : bound(b), large(bytes + 64 > (1 << 14) ? b->take_arena(bytes + 64) : small) {}
  ~Scratch() { if (large && large != small) bound->return_arena(large); }
  char* at(long long offset) { return (char*)large + (-(unsigned long long)large & 63) + offset; }
};

{% endif %}
// Returns 0, or 1 if memory ran out, or 2 if a matrix product failed.
{% if host.steps | length > 32 %}
// It only makes calls, and optimising so long a function would take time quadratic in its length.
#ifdef __clang__
#define UNOPTIMISED __attribute__((optnone))
#else
#define UNOPTIMISED __attribute__((optimize("O0")))
#endif
{% endif %}
{{ linkage }} {{ "UNOPTIMISED " if host.steps | length > 32 else "" }}int run({{ parameters | wrap_arguments }}) {
  [[maybe_unused]] const long long cache_bytes = bound->cache_bytes;
  [[maybe_unused]] const long long threads = __atomic_load_n(bound->threads, __ATOMIC_RELAXED);
{% for size in program.sizes %}
  [[maybe_unused]] const long long {{ size }} = bound->{{ size }};
{% endfor %}
{% for buffer in program.constants %}
  const auto* {{ buffer.name }} = bound->{{ buffer.name }};
{% endfor %}
{% if host.scratch %}

  // Lay the scratch buffers end to end, each rounded up to 256 bytes.
{% for line in host.scratch_declarations %}
  {{ line }}
{% endfor %}
  Scratch scratch(bound, {{ host.scratch_bytes }});
  if (!scratch.large) return 1;
{% for buffer, offset in host.scratch %}
  auto* {{ buffer.name }} = ({{ buffer.dtype | c_type }}*)scratch.at({{ offset }});
{% endfor %}
{% endif %}
{% for step in host.steps %}

  // Step {{ loop.index }}, {{ step.title }}
{% for line in step.declarations %}
  {{ line }}
{% endfor %}
{% for branch in step.branches %}
  {{ branch.opening }}  // {{ branch.name }}: {{ branch.why }}
{% for call in branch.calls %}
{% if call.name and not call.grid %}
    {{ call.name }}({{ call.args | wrap_arguments(8) }});
{% elif call.name %}
    launch<{{ call.name }}>({{ (["bound", call.grid[0]] + call.args) | wrap_arguments(8) }});
{% else %}
    if (bound->matrix_product({{ call.args | join(", ") }})) return 2;
{% endif %}
{% endfor %}
{% endfor %}
  }
{% endfor %}
  return 0;
}
