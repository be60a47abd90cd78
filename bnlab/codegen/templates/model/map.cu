{% import "model/parts.j2" as parts with context %}
// {{ title }}, elementwise: {{ "one value" if pack == 1 else "%d neighbouring values" % pack }} for each thread.
{{ parts.opening() }}
  const long long rows = {{ rows }}, columns = {{ columns }};
  const long long i = (blockIdx.x * {{ threads }}LL + threadIdx.x){{ " * %d" % pack if pack > 1 else "" }};
  if (i >= rows * columns) return;
{% if rows == "1" %}
  [[maybe_unused]] const long long column = i;
{% else %}
  [[maybe_unused]] const long long row = i / columns;  // a broadcast operand is indexed by row or by column
  [[maybe_unused]] const long long column = i - row * columns;
{% endif %}
{% if pack == 1 %}
  V v;
{{ parts.lines(statements, 2) }}  y[i] = narrow<{{ T }}>(v);
{% else %}
{{ parts.lines(loads, 2) }}  Pack<{{ T }}, {{ pack }}> result;
#pragma unroll
  for (int lane = 0; lane < {{ pack }}; ++lane) {
    V v;
{{ parts.lines(statements, 4) }}    result.at[lane] = narrow<{{ T }}>(v);
  }
  store_pack(y + i, result);
{% endif %}
}
