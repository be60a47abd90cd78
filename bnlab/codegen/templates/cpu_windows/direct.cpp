{% import "cpu_windows/parts.j2" as windows with context %}
// {{ title }}, as a matrix product: a row for each result's pixel, and a column for each output channel.
{{ windows.opening() }}
{% if not in_place and not planar %}
{{ windows.reader() }}
{% endif %}
{{ windows.finisher() }}
{% if scattered %}
  box.list_taps(offsets, {{ 1 if planar else "group_channels" }}, room);
{% endif %}
  const long long panels = groups * group_panels, group_outputs = outputs / groups;
{{ windows.each_box("panels", "room", in_place) }}
{% if planar %}
    for (const Stretch* s = stretches; s < end; ++s)
      for (long long i = 0, n = s->pixels, from = s->from, to = s->to; i < n; ++i) staged[to + i] = widen(x[from + i * {{ step }}]);
{% elif not in_place %}
    {{ windows.stage(0, "channels", "room") | indent(4) }}
{% endif %}
    for (long long panel = begin; panel < stop; ++panel) {
      const long long group = panel / group_panels, front = panel % group_panels * 2 * L;
      const Real* const a = {{ "x" if in_place else "staged" }} + group * group_channels;
      const Real* const b = weights + (group * ceil_div(group_outputs, L) * L + front) * depth;
      // A tile's results, a vector of channels at a time, so that each channel's constants are loaded once.
      const auto finish_tile = [&](int vectors) INLINE {
        return [&, vectors](long long row, int height, const Real* results) INLINE {
#pragma GCC unroll 1
          for (long long j = 0, column = front; j < vectors; ++j, column += L) {
            const auto down = [&](long long count) INLINE {
#pragma GCC unroll 1
              for (int i = 0; i < height; ++i)
                finish(pixels[row + i], group * group_outputs + column, count, load(results + (i * vectors + j) * L));
            };
            {{ windows.by_count("down", "group_outputs", output_tail) }}
          }
        };
      };
{% for vectors in widths %}
      {{ "if (panel % group_panels < group_panels - 1) " if loop.first and not loop.last else "else " if not loop.first else "" -}}
      multiply_panel<{{ vectors }}, {{ "true" if scattered else "false" }}>(a, starts, tiles, {{ "offsets" if scattered else "nullptr" }}, b, depth, sums, finish_tile({{ vectors }}));
{% endfor %}
    }
  }
}
