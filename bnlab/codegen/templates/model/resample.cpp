{% import "model/parts.j2" as parts with context %}
{% import "model/taps.j2" as taps with context %}
{% set last = axes[-1] %}
// {{ title }}, with y as (rows, count, inner): `count` is the last axis that changes.
{{ parts.opening() }}
{{ taps.along_each(axes if not shifts or last.sampling.border != "inside" else axes[:-1]) }}  const long long rows = {{ rows }}, count = {{ count }}, inner = {{ inner }};
  // Writes `values` results that are neighbours in both x and y.
  const auto write = [&]({{ T }}* to, const Taps<Real, {{ tap_count }}>& taps, [[maybe_unused]] long long values) INLINE {
{% if inner == "1" and not shifts %}
{{ taps.one_result("to[0]", "", 4) }}{% else %}
{% if fills %}
    if (taps.outside) {
      for (long long i = 0; i < values; ++i) to[i] = narrow<{{ T }}>(widen(fill[0]));
      return;
    }
{% endif %}
{% if tap_count == 1 %}
    __builtin_memcpy(to, x + taps.at[0], values * sizeof *to);
{% else %}
    const auto blend = [&](long long i, long long lanes) INLINE {
      V sum = {};
      for (int k = 0; k < {{ tap_count }}; ++k) sum += taps.weight[k] * fetch<V>(x + taps.at[k] + i, 1, lanes);
      put(to + i, sum, lanes);
    };
    const long long whole = values - values % LANES<V>;
    for (long long i = 0; i < whole; i += LANES<V>) blend(i, LANES<V>);
    if (whole < values) blend(whole, values - whole);
{% endif %}
{% endif %}
  };
  // `count` is cut into pieces. A task takes one piece of many rows, so the taps along it are worked out once.
  const long long piece = {{ piece }}, units = ceil_div(count, piece) * rows, last = units * (task + 1) / tasks;
  for (long long unit = units * task / tasks; unit < last;) {
    const long long first = unit / larger(rows, 1) * piece, end = smaller(first + piece, count);
{% if shifts %}
    // The results from `low` to `high` lie inside x, and are one copy.
    const long long shift = {{ last.start }}, length = {{ last.length }};
    const long long low = smaller(larger(-shift, first), end), high = larger(smaller(length - shift, end), low);
{% else %}
    Taps<Real, {{ last.sampling.taps }}> table[{{ table }}];
    for (long long j = first; j < end; ++j) table[j - first] = along{{ last.number }}(j);
{% endif %}
    for (long long row = unit % larger(rows, 1); row < rows && unit < last; ++row, ++unit) {
      const auto outer = {{ taps.of_row(axes[:-1], start) }};
      {{ T }}* const to = y + row * count * inner;
{% if shifts %}
      if (low < high) write(to + low * inner, {{ '{{outer.at[0] + (low + shift) * inner}, {1}, outer.outside}' }}, (high - low) * inner);
{% if last.sampling.border != "inside" %}
      for (long long j = first; j < low; ++j) write(to + j * inner, crossed(outer, along{{ last.number }}(j)), inner);
      for (long long j = high; j < end; ++j) write(to + j * inner, crossed(outer, along{{ last.number }}(j)), inner);
{% endif %}
{% else %}
      for (long long j = first; j < end; ++j) write(to + j * inner, crossed(outer, table[j - first]), inner);
{% endif %}
    }
  }
}
