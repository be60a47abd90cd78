{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/vectors.j2" as vectors with context %}
{% set dy = passes.gradient("load(%s + i)") %}
{% if resident %}
// A task sums a group of channels and writes their results while they are still in the cache.
{% else %}
// A task sums one of `splits` parts of a group of channels.
{% endif %}
{{ vectors.signature() }}
  constexpr int RUN = {{ long_plane }};  // values summed in Real before the sums move to double
  constexpr int BATCH = 32;  // channels with short planes that are summed side by side, to read in order

  // The sums of the values from i to stop, which lie in one plane.
  const auto piece = [=](long long i, long long stop, V pivot) __attribute__((always_inline)) {
    Sums<V> sums[2] = {};
    for (; i + 2 * L <= stop;) {
{% for tensor in job.summed %}
      __builtin_prefetch({{ tensor }} + i + ahead);
{% endfor %}
{% for u in range(2) %}
      {{ passes.accumulate("sums[%d]" % u, "load(x + i)", "pivot", dy) }}
      i += L;
{% endfor %}
    }
    if (i + L <= stop) {
      {{ passes.accumulate("sums[0]", "load(x + i)", "pivot", dy) }}
      i += L;
    }
    if (i < stop) {  // The last vector overlaps the one before: count its new lanes only.
      const auto fresh = lane_numbers<V>() >= Real(i - (stop - L));
      i = stop - L;
      {{ passes.accumulate("sums[1]", "fresh ? load(x + i) : pivot", "pivot", "fresh ? %s : V{}" % dy) }}
    }
    return sums[0] + sums[1];
  };

  // The sums of n channels from `first`, over their values from `position` to `end`.
  const auto sum = [=](long long first, int n, long long position, long long end, Sums<double>* total) {
    for (int k = 0; k < n; ++k) total[k] = {0, 0};
    long long row = position ? position / inner : 0, p = position - row * inner;
    while (position < end) {
      const long long from = position;
      long long plane = (row * channels + first) * inner;
      Real pivot[BATCH];
      Sums<V> run[BATCH];
      for (int k = 0; k < n; ++k) {
{% if job.forward %}
        V sample = {};  // wide enough that one outlier can't pull the pivot far from the run's mean
        for (int u = 0; u < 4; ++u) sample += load(x + plane + k * inner + smaller(p + u * L, inner - L));
        pivot[k] = lane_sum(sample) / (4 * L);
{% else %}
        pivot[k] = widen(mean[first + k]);
{% endif %}
        run[k] = Sums<V>{};
      }
      do {
        const long long size = smaller(smaller(inner - p, end - position), RUN);
        for (long long k = 0, i = plane + p; k < n; ++k, i += inner) run[k] = run[k] + piece(i, i + size, splat<V>(pivot[k]));
        position += size, p += size;
        if (p == inner) p = 0, ++row, plane += channels * inner;
      } while (position < end && position - from < RUN);

      for (int k = 0; k < n; ++k) {
        const Sums<double> part = {lane_sum(run[k].first), lane_sum(run[k].second)};
{% if job.forward %}
        const double shift = widen(x[(first + k) * inner]);
        if ({{ passes.in_range("part.second") }}) total[k] = total[k] + recentre(part, position - from, pivot[k], shift);
        else  // Go over the values again in double.
          for (long long j = from; j < position; ++j)
            add_moments<double>(total[k], widen(x[(j / inner * channels + first + k) * inner + j % inner]), shift);
{% else %}
        total[k] = total[k] + part;
{% endif %}
      }
    }
  };

  const long long count = outer * inner, groups = ceil_div(channels, group);
  const long long first = task % groups * group, last = smaller(first + group, channels);
{% if resident %}
  const long long begin = 0, end = count;
{% else %}
  // A cut never falls within a vector of a plane's start, where the overlap would leave the plane.
  const auto cut = [=](long long split) {
    const long long position = smaller(ceil_div(count, splits) * split, count);
    return position - position % inner % L;
  };
  const long long split = task / groups, begin = cut(split), end = cut(split + 1);
  double *const firsts = partial + split * 2 * stride, *const seconds = firsts + stride;
{% endif %}
  for (long long c = first; c < last;) {
    const int n = smaller(last - c, inner < RUN ? BATCH : 1);
    Sums<double> total[BATCH];
    sum(c, n, begin, end, total);
    for (int k = 0; k < n; ++k, ++c) {
{% if resident %}
      const Sums<double> sums = total[k];
      {{ passes.fetch() | trim | indent(6) }}
      {{ passes.finish("const Line<Real> line") | trim | indent(6) }}
      {{ vectors.save_line("c") | trim | indent(6) }}
{% else %}
      firsts[c] = total[k].first, seconds[c] = total[k].second;
{% endif %}
    }
  }
{% if resident %}

  {{ vectors.may_stream(" && group * inner % L == 0 && channels * inner % L == 0") }}
  {{ vectors.sweep() | trim | indent(2) }}
  for (long long row = 0, size = (last - first) * inner; row < outer; ++row) {
    const long long start = (row * channels + first) * inner;
    // The hardware can't guess the jump to the next sample.
{% for tensor in job.writes + (("residual",) if job.has("residual") else ()) %}
    {{ "if (!stream) " if loop.first }}prefetch({{ tensor }} + start + channels * inner, smaller(size, 256));
{% endfor %}
    sweep(start, start + size, first, start + inner);
  }
  if (stream) finish_streaming();
{% else %}
  if (last == channels)
    for (long long c = channels; c < stride; ++c) firsts[c] = seconds[c] = 0;
{% endif %}
}
