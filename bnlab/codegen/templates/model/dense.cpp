{% import "model/parts.j2" as shared with context %}
// Fully connected, {{ layers[0].k }} -> {{ layers | map(attribute="n") | join(" -> ") }}. A block of rows goes through every layer while it is in cache.
{{ shared.opening() }}
  // Tasks share out units of rows, which are whole register tiles, and take up to a block of them at a time.
  constexpr long long UNIT = {{ unit }}, BLOCK = 4 * UNIT;
  const long long all_rows = {{ rows }}, units = ceil_div(all_rows, UNIT), pieces = units * {{ parts }};
{% if layers | length > 1 %}
  alignas(64) Real hidden[2][BLOCK * {{ layers[:-1] | map(attribute="width") | max }}];
{% endif %}
  for (long long piece = pieces * task / tasks, last = pieces * (task + 1) / tasks; piece < last;) {
{% if parts == 1 %}
    const long long first = piece * UNIT;
{% else %}
    const long long first = piece % units * UNIT, left = piece / units * {{ part }};  // wide layers split by columns too
{% endif %}
    const long long rows = smaller(smaller((last - piece) * UNIT, BLOCK), all_rows - first);
    piece += ceil_div(rows, UNIT);
{% for each in layers %}
{% set source = "x + first * %d" % each.k if loop.first else "hidden[%d]" % (loop.index % 2) %}
{% set columns = "0, %d" % each.n if parts == 1 else "left, smaller(left + %d, %d)" % (part, each.n) %}

    // Layer {{ loop.index }}: {{ each.k }} -> {{ each.n }}. Each vector of sums `v` is finished in a register.
    layer<V, {{ each.k }}, {{ each.k if loop.first else loop.previtem.width }}, {{ each.n }}>({{ source }}, rows, {{ each.weights }}, {{ columns }},
        [={{ "" if loop.last else ", &hidden" }}](long long i, long long column, V v, [[maybe_unused]] long long count) INLINE {
{% if loop.last or "row" in each.statements | join %}
      const long long row = first + i;
{% endif %}
{{ shared.lines(each.statements, 6) }}
{%- if loop.last %}
      put(y + row * {{ each.n }} + column, v, count);
{% else %}
      store(hidden[{{ loop.index0 % 2 }}] + i * {{ each.width }} + column, v);
{% endif %}
    });
{% endfor %}
  }
}
