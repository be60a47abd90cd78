{% import "model/parts.j2" as parts with context %}
{% import "model/taps.j2" as taps with context %}
// {{ title }}: one result for each thread. The last `inner` values of x and y run alike.
{{ parts.opening() }}
{{ taps.along_each(axes) }}  const long long inner = {{ inner }}, element = blockIdx.x * {{ threads }}LL + threadIdx.x;
  if (element >= {{ rows }} * inner) return;
  const long long row = element / larger(inner, 1), column = element - row * inner;
  const auto taps = {{ taps.of_row(axes, start) }};
{{ taps.one_result("y[element]", "column + ", 2) }}}
