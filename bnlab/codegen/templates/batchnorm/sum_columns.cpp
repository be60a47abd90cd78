{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/vectors.j2" as vectors with context %}
// The tensor is `outer` rows of `width` values. A task sums one of `splits` parts of a strip of columns.
{{ vectors.signature() }}
  constexpr int STRIP = {{ strip }}, ROWS = 4;  // rows read side by side: more would fight over cache sets
  constexpr int RUN = 256;  // rows summed in Real before the sums move to double
  const long long width = channels * inner, strips = ceil_div(width, STRIP), split = task / strips;
  const long long left = task % strips * STRIP, size = smaller(width - left, STRIP), vectors = ceil_div(size, L);
  const long long share = ceil_div(outer, splits), end = smaller((split + 1) * share, outer);
  double *const first = partial + split * 2 * stride + left, *const second = first + stride;
  for (long long j = 0; j < smaller(stride - left, STRIP); ++j) first[j] = second[j] = 0;
  if (outer == 0) return;

  Real origin[STRIP];
  for (long long j = 0, c = left / inner, p = left % inner; j < size; ++j, c += ++p == inner, p = p < inner ? p : 0)
    origin[j] = widen({{ "x[c * inner]" if job.forward else "mean[c]" }});
  for (long long j = size; j < vectors * L; ++j) origin[j] = 0;

  // The last vector of a row may read on into the next row, into lanes that nothing uses.
  // Only near the tensor's end must it stop short.
  const long long total = outer * width, safe_rows = size % L ? outer - ceil_div(L, width) : outer;
  const auto careful = [=](auto* tensor, long long i) {
    return i + L <= total ? load(tensor + i) : load_part(tensor + i, total - i);
  };

  for (long long from = split * share; from < end; from += RUN) {
    const long long to = smaller(from + RUN, end);
    V pivot[STRIP / L];
    Sums<V> run[STRIP / L];
    for (long long v = 0; v < vectors; ++v) run[v] = Sums<V>{}, pivot[v] = {{ "V{}" if job.forward else "load(origin + v * L)" }};
{% if job.forward %}
    const long long sampled = smaller(to - from, 8);
    for (long long row = from; row < from + sampled; ++row)
      for (long long v = 0; v < vectors; ++v) pivot[v] += careful(x, row * width + left + v * L) * (Real(1) / sampled);
{% endif %}

    long long row = from;
    for (; row + ROWS <= smaller(to, safe_rows); row += ROWS)
      for (long long v = 0; v < vectors; ++v) {
        Sums<V> part = {};
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; ++r) {
          const long long i = (row + r) * width + left + v * L;
          {{ passes.accumulate("part", "load(x + i)", "pivot[v]", passes.gradient("load(%s + i)")) }}
        }
        run[v] = run[v] + part;
      }
    for (; row < to; ++row)
      for (long long v = 0; v < vectors; ++v) {
        const long long i = row * width + left + v * L;
        {{ passes.accumulate("run[v]", "careful(x, i)", "pivot[v]", passes.gradient("careful(%s, i)")) }}
      }

    for (long long j = 0; j < size; ++j) {
      Sums<double> sums = {run[j / L].first[j % L], run[j / L].second[j % L]};
{% if job.forward %}
      if ({{ passes.in_range("sums.second") }}) {
        sums = recentre(sums, to - from, pivot[j / L][j % L], origin[j]);
      } else {  // Go over the values again in double.
        sums = {};
        for (row = from; row < to; ++row) add_moments<double>(sums, widen(x[row * width + left + j]), origin[j]);
      }
{% endif %}
      first[j] += sums.first, second[j] += sums.second;
    }
  }
}
