{% import "model/parts.j2" as parts with context %}
{% set Totals = "LaneMaxima<V, Real>" if kind == "max" else "LaneSums" %}
{% set divisor = {"mean": "count", "sum": "1", "max": ""}[kind] %}
{% if across %}
// The {{ kind }} of `count` values for each result. Results are neighbours in x too, so each has a lane of its own.
{{ parts.opening() }}
  constexpr int VECTORS = 4, BLOCK = VECTORS * LANES<V>;  // results at a time
  const long long count = {{ count }}, width = {{ width }};
  const auto reduce = [&](long long row, long long results) INLINE {
    const auto* values = x + {{ start }};
    {{ Totals }} totals[VECTORS];
    const auto lanes = [&](int k) INLINE { return smaller(results - k * LANES<V>, LANES<V>); };
    for (long long column = 0; column < count; ++column)
#pragma GCC unroll 4
      for (int k = 0; k < VECTORS; ++k)
        if (lanes(k) > 0) totals[k].add(fetch<V>(values + {{ at }} + k * LANES<V>, 1, lanes(k)));
#pragma GCC unroll 4
    for (int k = 0; k < VECTORS; ++k)
      if (lanes(k) > 0) put(y + row + k * LANES<V>, totals[k].each({{ divisor }}), lanes(k));
  };
  const long long per_run = ceil_div(width, BLOCK), blocks = {{ outer }} * per_run;
  for (long long block = blocks * task / tasks; block < blocks * (task + 1) / tasks; ++block) {
    const long long first = block % larger(per_run, 1) * BLOCK, row = block / larger(per_run, 1) * width + first;
    first + BLOCK <= width ? reduce(row, BLOCK) : reduce(row, width % BLOCK);
  }
}
{% else %}
// The {{ kind }} of `count` values for each result. They lie in runs of `width`, which are read a vector at a time.
{{ parts.opening() }}
  const long long width = {{ width }}, whole = width - width % LANES<V>;
{{ parts.each_result() }}    {{ Totals }} totals;
    for (long long column = 0; column < count; column += width) {
      const auto* values = x + {{ start }} + {{ at }};
      for (long long i = 0; i < whole; i += LANES<V>) totals.add(load(values + i));
      for (long long i = whole; i < width; ++i) totals.add(widen(values[i]));
    }
    y[row] = narrow<{{ T }}>(totals.all({{ divisor }}));
  }
}
{% endif %}
