{% import "model/parts.j2" as parts with context %}
{% import "cpu_windows/parts.j2" as windows with context %}
// {{ title }}, two vectors of channels at a time. {{ tile }} neighbouring results share the loads of their input.
{{ windows.opening() }}
{% if expansion is none %}
{{ windows.reader() }}
{% else %}
  // The pointwise layer in front goes straight into what is staged, so its wide result never leaves the cache.
  const auto expanded = [&]([[maybe_unused]] long long row, [[maybe_unused]] long long column, [[maybe_unused]] long long count, V v) INLINE {
{{ parts.lines(expansion, 4) }}    return v;
  };
{% endif %}
{{ windows.finisher() }}
  constexpr int ROOM = 2 * L, TILE = {{ tile }}, TAPS = {{ taps }}, ACROSS = {{ across }}, STRIDE = {{ stride }};
  box.list_taps(offsets, 1, ROOM);
  const long long panels = ceil_div(channels, ROOM), width = axes[{{ axes | length - 1 }}].count;
{{ windows.each_box("panels", "ROOM", padding=start) }}
    for (long long tile = 0; tile < tiles; ++tile) lengths[tile] = smaller(width - pixels[tile] % width, TILE);
{% if divisor == "counted" %}
    {{ "const long long ends[] = {%s};" % ends | join(", ") if ends else "const long long* const ends = nullptr;" }}
    for (long long e = 0; e < tiles * TILE; ++e) divisors[e] = taps_inside(axes, pixels[e / TILE] + e % TILE, ends);
{% endif %}
{% if expansion is not none %}
    long long sources = 0;
    for (const Stretch* s = stretches; s < end; ++s)
      for (long long i = 0; i < s->pixels; ++i, ++sources) {
        source_pixels[sources] = s->from + i{{ " * %d" % step if step > 1 else "" }};
        source_starts[sources] = source_pixels[sources] * x_pitch, places[sources] = (s->to + i) * ROOM;
      }
{% endif %}
    for (long long front = begin * ROOM; front < stop * ROOM; front += ROOM) {
      const long long taken = smaller(channels - front, ROOM);
{% if expansion is none %}
      if (taken == ROOM)
        {{ windows.stage("front", "ROOM", "ROOM") | indent(8) }}
      else
        {{ windows.stage("front", "taken", "ROOM") | indent(8) }}
{% else %}
      const auto take = [&](long long row, int vector, V v) INLINE {
        const long long column = front + vector * L;
        const auto with = [&](long long count) INLINE { store(staged + places[row] + vector * L, expanded(source_pixels[row], column, count, v)); };
        {{ windows.by_count("with", "channels", output_tail) }}
      };
      const Real* const b = expansion_weights + front * depth;
{% if odd %}
      if (taken <= L) multiply_panel<1, false, false>(x, source_starts, sources, nullptr, b, depth, sums, take);
      else
{% endif %}
      multiply_panel<2, false, {{ shallow | lower }}>(x, source_starts, sources, nullptr, b, depth, sums, take);
{% endif %}
      for (long long column = front; column < front + taken; column += L)
        for (long long tile = 0; tile < tiles; ++tile) {
          V sum[TILE];
          for (V& each : sum) each = splat<V>(Real({{ start }}));
{% set long = taps > 256 and start == 0 %}
{% if long %}
          V total[TILE] = {};
{% endif %}
#pragma GCC unroll 1
          for (long long tap = 0; tap < TAPS; tap += ACROSS) {
            const Real* const line = staged + starts[tile] + offsets[tap] + (column - front);
{% if weighted %}
            V weight[ACROSS];
#pragma GCC unroll 8
            for (int k = 0; k < ACROSS; ++k) weight[k] = load(weights + column * TAPS + (tap + k) * L);
{% endif %}
            // Each element is loaded once, for every result that sees it.
#pragma GCC unroll 64
            for (int e = 0; e < (TILE - 1) * STRIDE + ACROSS; ++e) {
              const V value = load(line + e * ROOM{{ " * %dLL" % spacing if spacing > 1 else "" }});
#pragma GCC unroll 8
              for (int i = 0; i < TILE; ++i)
                if (const int k = e - i * STRIDE; k >= 0 && k < ACROSS) sum[i] = {{ combine }};
            }
{% if long %}
            for (int i = 0; tap % (32 * ACROSS) == 0 && i < TILE; ++i) carry(total[i], sum[i]);
{% endif %}
          }
{% if long %}
          for (int i = 0; i < TILE; ++i) sum[i] += total[i];
{% endif %}
          const auto each = [&](long long count) INLINE {
            const long long pixel = pixels[tile], length = lengths[tile];
#pragma GCC unroll 8
            for (int i = 0; i < TILE; ++i)
              if (i < length) finish(pixel + i, column, count, sum[i]{{ {"counted": " / divisors[tile * TILE + i]", "taps": " / Real(TAPS)", "": ""}[divisor] }});
          };
          {{ windows.by_count("each", "channels", output_tail) }}
        }
    }
  }
}
