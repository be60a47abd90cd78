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
      const auto take = [&](long long row, int vector, V v) INLINE {
        const long long column = front + vector * L;
        const auto with = [&](long long count) INLINE { finish(pixels[row], group * group_outputs + column, count, v); };
        {{ windows.by_count("with", "group_outputs", output_tail) }}
      };
{% for vectors in widths %}
      {{ "if (panel % group_panels < group_panels - 1) " if loop.first and not loop.last else "else " if not loop.first else "" -}}
      multiply_panel<{{ vectors }}, {{ "true" if scattered else "false" }}, {{ shallow | lower }}>(a, starts, tiles, {{ "offsets" if scattered else "nullptr" }}, b, depth, sums, take);
{% endfor %}
    }
  }
}
