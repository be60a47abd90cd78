{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/vectors.j2" as vectors with context %}
{% set dy = vectors.gradient ~ ".#" %}
{% if resident %}
// {{ job.title }}: a task sums a group of channels and writes their results while they are still in the cache.
{% else %}
// {{ job.name }}, first pass: a task sums one of `splits` parts of a group of channels.
{% endif %}
{{ vectors.signature() }}
  constexpr int RUN = 2048, PIECES = 32;  // the most values, and pieces, summed in Real before they move to double
  constexpr int LONG = 1024;  // the most values in a piece
  constexpr int BATCH = 32;  // channels with shorter planes that are summed together, so that memory is read in order

  const long long count = outer * inner, width = channels * inner, groups = ceil_div(channels, group);
  const long long ahead = inner < LONG ? width : 2048 / sizeof(T);  // how far to prefetch
  const long long first = task % groups * group, last = smaller(first + group, channels);
{% if resident %}
  const long long begin = 0, end = count;
{% else %}
  // Parts are cut at whole pairs from a plane's start. A last, partial pair reaches back, and must stay in its plane.
  const auto cut = [=](long long split) {
    const long long position = smaller(ceil_div(count, splits) * split, count);
    return position - position % inner % W;
  };
  const long long split = task / groups, begin = cut(split), end = cut(split + 1);
{% endif %}

  // The sums of `size` values from i, which lie in one plane, in one sample or in two.
  const auto piece = [=](long long i, long long size, int rows, V pivot) __attribute__((always_inline)) {
    Sums<V> a = {-V{}, -V{}}, b = a, c = a, d = a;  // adding to -0 is free
    const auto add = [=](long long i, Sums<V>& a, Sums<V>& b) __attribute__((always_inline)) {
      {{ vectors.terms() | trim | indent(6) }}
      {{ vectors.both(passes.accumulate("#", "x_.#", "pivot", dy), " ") }}
    };
    const long long stop = i + size;
    if (const int left = size % W) {  // The last pair overlaps the one before: count its new lanes only.
      const auto place = lane_positions<V>(x);
      const auto {{ vectors.both("new_# = place.# >= Real(W - left)") }};
#pragma GCC unroll 2
      for (int row = 0; row < rows; ++row) {
        const long long i = stop - W + row * width;
        {{ vectors.terms() | trim | indent(8) }}
        {{ vectors.both(passes.accumulate("#", "new_# ? x_.# : pivot", "pivot", "new_# ? %s : V{}" % dy), "\n        ") }}
      }
    }
    const auto fetch = [=](long long i, int count) { {% for tensor in job.summed %}prefetch({{ tensor }} + i, count); {% endfor %}};
    if (rows == 2)
      for (; i + W <= stop; i += W) fetch(i + 2 * width, W), fetch(i + 3 * width, W), add(i, c, d), add(i + width, a, b);
    for (; i + 2 * W <= stop; i += 2 * W) fetch(i + ahead, 2 * W), add(i, c, d), add(i + W, a, b);
    if (i + W <= stop) add(i, c, d);
    return (a + b) + (c + d);
  };

  // The sums of n channels from c, each about its pivot.
  const auto sum = [=](long long c, int n, const Real* pivot, Sums<double>* total) __attribute__((noinline)) {
    Sums<V> run[BATCH];
    for (int k = 0; k < n; ++k) total[k] = {0, 0};
    long long position = begin, p = begin ? begin % inner : 0, plane = (begin - p) * channels + c * inner;
    while (position < end) {
      for (int k = 0; k < n; ++k) run[k] = Sums<V>{};
      for (long long from = position, pieces = 0; position < end && position - from < RUN && pieces < PIECES; ++pieces)
        if (inner < LONG / 2 && p == 0 && position + 2 * inner <= end) {
          for (int k = 0; k < n; ++k) run[k] = run[k] + piece(plane + k * inner, inner, 2, splat<V>(pivot[k]));
          position += 2 * inner, plane += 2 * width;
        } else {
          const long long size = smaller(smaller(inner - p, end - position), LONG);
          for (int k = 0; k < n; ++k) run[k] = run[k] + piece(plane + k * inner + p, size, 1, splat<V>(pivot[k]));
          position += size, p += size;
          if (p == inner) p = 0, plane += width;
        }
      for (int k = 0; k < n; ++k) total[k] = total[k] + Sums<double>{lane_sum(run[k].first), lane_sum(run[k].second)};
    }
  };
{% if job.forward or job.below_float64 %}
  const auto at = [=](long long c, long long position) { return (position / inner * channels + c) * inner + position % inner; };
{% endif %}
{% if resident %}
  int extreme = 0;
{% endif %}
{% if job.forward %}
  const double share = 1.0 / larger(end - begin, 1);
  // A channel's pivot is the mean of two pairs: one at its start, and one from just past its middle.
  const auto pair_near = [=](long long position) { return x + at(0, position) - larger(position % inner + W - inner, 0); };
  const T *const early = pair_near(begin), *const late = pair_near(begin + (end - begin) * 5 / 9);
{% endif %}

  // For each batch of channels: pick pivots, sum about them, and {{ "work out the results and lines" if resident else "save this part's sums" }}.
  for (long long batch = first; batch < last;) {
    const int n = smaller(last - batch, inner < LONG ? BATCH : 1);
    Real pivot[BATCH];
    Sums<double> total[BATCH];
    for (int k = 0; k < n; ++k) {
{% if job.forward %}
      const long long c = batch + k;
      const auto u = begin < end ? load_pair(early + c * inner) : Pair<V>{}, v = begin < end ? load_pair(late + c * inner) : u;
      const double near = lane_sum((u.a + u.b) + (v.a + v.b)) * (0.5 / W);
      const double squares = lane_sum((u.a * u.a + u.b * u.b) + (v.a * v.a + v.b * v.b)) * (0.5 / W);
      // Zero is better if it is within a deviation: the many zeros of a ReLU then can't all round the same way.
      pivot[k] = 2 * near * near < squares && is_finite(squares) ? 0 : near;
{% else %}
      pivot[k] = widen(mean[batch + k]);
{% endif %}
    }
    sum(batch, n, pivot, total);
{% if job.forward or job.below_float64 %}
    for (int k = 0; begin < end && k < n; ++k) {
{% if job.forward %}
      // Rounding grows with the pivot's distance from the mean. Past 1.7 deviations, sum again about the mean.
      if (const double step = total[k].first * share; step * total[k].first > 0.75 * total[k].second) {
        pivot[k] += step;
        sum(batch + k, 1, pivot + k, total + k);
      }
{% endif %}
{% if job.below_float64 %}
{% if job.forward %}
      const double shift = widen(x[(batch + k) * inner]);
      const bool trusted = {{ passes.trusted("total[k]", "pivot[k] == 0 ? shift : pivot[k]") }};
      total[k] = recentre(total[k], end - begin, pivot[k], shift);
{% else %}
      const bool trusted = {{ passes.trusted("total[k]", "double(pivot[k])", passes.magnifies("widen(inv_std[batch + k])")) }};
{% endif %}
      if (!trusted) {  // Out of range: sum again, in double.
        total[k] = {0, 0};
        for (long long j = begin; j < end; ++j) {
          const long long i = at(batch + k, j);
          {{ passes.add_again("total[k]", "i", "shift" if job.forward else "pivot[k]") }}
        }
      }
{% endif %}
    }
{% endif %}
#pragma GCC ivdep
    for (long long c = batch; c < batch + n; ++c) {
{% if job.shift_per_part %}
      const ShiftedSums sums = ShiftedSums{} + ShiftedSums{total[c - batch].first, total[c - batch].second, double(end - begin), pivot[c - batch]};
{% else %}
      const Sums<double> sums = {total[c - batch].first, total[c - batch].second};
{% endif %}
{% if resident %}
      {{ passes.fetch() | trim | indent(6) }}
      {{ passes.finish() | trim | indent(6) }}
      {{ vectors.save_line() | trim | indent(6) }}
{% else %}
      {{ vectors.save_total(vectors.part("split", "c")) }}
{% endif %}
    }
    batch += n;
  }
{% if resident %}
  if (extreme) {  // Rare: the slow path, one value at a time.
    for (long long row = 0; row < outer; ++row)
      {{ vectors.write_extreme("row * width + first * inner", "row * width + last * inner") | indent(6) }}
    return;
  }

  {{ vectors.may_stream() }}
  {{ vectors.sweep(next="group * inner") | trim | indent(2) }}
  // Apply the lines, sample by sample.
  for (long long row = 0, size = (last - first) * inner; row < outer; ++row) {
    const long long start = (row * channels + first) * inner, stop = start + size;
{% if job.has("residual") %}
    prefetch(residual + start + width, smaller(size, 256));  // the hardware can't guess the jump to the next sample
{% endif %}
    // Only whole cache lines stream. Those at the ends are shared with other tasks.
    constexpr int CACHE_LINE = 64 / sizeof(T);
    const long long head = stream ? smaller(start + (-start & (CACHE_LINE - 1)), stop) : stop, tail = larger(stop & -CACHE_LINE, head);
    if (stream && head > start) __builtin_prefetch({{ vectors.writes[0] }} + start + width);
    if (stream && tail < stop) __builtin_prefetch({{ vectors.writes[0] }} + stop + width);
    for (long long i = start; i < stop;) {
      const long long next = i < head ? head : i < tail ? tail : stop, k = i > start ? (i - start) / inner : 0;
      sweep(i, next, first + k, start + (k + 1) * inner, i == head && i < tail);
      i = next;
    }
  }
  finish_streaming(stream);
{% endif %}
}
