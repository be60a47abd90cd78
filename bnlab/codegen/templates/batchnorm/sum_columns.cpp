{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/vectors.j2" as vectors with context %}
// The tensor is `outer` rows of `width` values. A task sums one of `splits` parts of a strip of columns.
{{ vectors.signature() }}
  constexpr int STRIP = {{ strip }}, ROWS = 4;  // rows read side by side: more would fight over cache sets
  constexpr int RUN = 256;  // rows summed in Real before the sums move to double
  const long long width = channels * inner, strips = ceil_div(width, STRIP), split = task / strips;
  const long long left = task % strips * STRIP, size = smaller(width - left, STRIP);
  const long long share = ceil_div(outer, splits), end = smaller((split + 1) * share, outer);
  double *const first = partial + split * 2 * stride + left, *const second = first + stride;
  for (long long j = 0; j < smaller(stride - left, STRIP); ++j) first[j] = second[j] = 0;
  if (outer == 0) return;

  alignas(V) Real origin[STRIP];
  if (inner == 1)
    for (long long j = 0; j < size; ++j) origin[j] = widen({{ "x" if job.forward else "mean" }}[left + j]);
  else
    for (long long j = 0; j < size; ++j) origin[j] = widen({{ "x[(left + j) / inner * inner]" if job.forward else "mean[(left + j) / inner]" }});
  for (long long j = size; j % L; ++j) origin[j] = 0;

  // The last vector of a row may read on into the next row, into lanes that nothing uses.
  // Only near the tensor's end must it stop short.
  const long long total = outer * width, safe_rows = size % L ? outer - ceil_div(L, width) : outer;
  const auto careful = [=](auto* tensor, long long i) {
    return i + L <= total ? load(tensor + i) : load_part(tensor + i, total - i);
  };

  for (long long from = split * share; from < end; from += RUN) {
    const long long to = smaller(from + RUN, end);
    alignas(V) Real firsts[STRIP], seconds[STRIP];
    const auto add = [&](long long j, Sums<V> part) {
      store(firsts + j, load(firsts + j) + part.first), store(seconds + j, load(seconds + j) + part.second);
    };
    for (long long j = 0; j < size; j += L) store(firsts + j, V{}), store(seconds + j, V{});
{% if job.forward %}
    alignas(V) Real pivot[STRIP];
    const long long sampled = smaller(to - from, 8);
    for (long long j = 0; j < size; j += L) {
      V mean = {};
      for (long long row = from; row < from + sampled; ++row) mean += careful(x, row * width + left + j) * (Real(1) / sampled);
      store(pivot + j, mean);
    }
{% else %}
    const Real* const pivot = origin;
{% endif %}

    long long row = from;
    for (; row + ROWS <= smaller(to, safe_rows); row += ROWS)
      for (long long j = 0; j < size; j += L) {
        Sums<V> part = {};
#pragma GCC unroll 4
        for (int r = 0; r < ROWS; ++r) {
          const long long i = (row + r) * width + left + j;
          {{ passes.accumulate("part", "load(x + i)", "load(pivot + j)", passes.gradient("load(%s + i)")) }}
        }
        add(j, part);
      }
    for (; row < to; ++row)
      for (long long j = 0; j < size; j += L) {
        const long long i = row * width + left + j;
        Sums<V> part = {};
        {{ passes.accumulate("part", "careful(x, i)", "load(pivot + j)", passes.gradient("careful(%s, i)")) }}
        add(j, part);
      }

{% if job.forward %}
    int doubtful = 0;
    for (long long j = 0; j < size; ++j) doubtful |= !{{ passes.in_range("seconds[j]") }};
    for (long long j = 0; doubtful && j < size; ++j)
      if (!{{ passes.in_range("seconds[j]") }}) {  // Go over the values again in double.
        Sums<double> sums = {first[j], second[j]};
        for (row = from; row < to; ++row) add_moments<double>(sums, widen(x[row * width + left + j]), origin[j]);
        first[j] = sums.first, second[j] = sums.second;
        firsts[j] = seconds[j] = 0, pivot[j] = origin[j];
      }
{% endif %}
    for (long long j = 0; j < size; ++j) {
      const Sums<double> sums = {{ "recentre({firsts[j], seconds[j]}, to - from, pivot[j], origin[j])" if job.forward else "{firsts[j], seconds[j]}" }};
      first[j] += sums.first, second[j] += sums.second;
    }
  }
}
