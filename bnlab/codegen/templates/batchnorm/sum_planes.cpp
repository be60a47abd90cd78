{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/vectors.j2" as vectors with context %}
{% if resident %}
// A task sums a group of channels and writes their results while they are still in the cache.
{% else %}
// A task sums one of `splits` parts of a group of channels.
{% endif %}
{{ vectors.signature() }}
  constexpr int RUN = 32 * 4 * L;  // values summed in Real before the sums move to double

  // The sums of channel c's values from `position` to `end`, counted through its planes.
  const auto sum = [=](long long c, long long position, long long end, double origin) {
    Sums<double> sums = {};
    long long row = position ? position / inner : 0, p = position - row * inner;
    while (position < end) {
      const long long from = position;
      long long plane = (row * channels + c) * inner;
      const Real centre = {{ "lane_sum(load(x + plane + smaller(p, inner - L))) / L" if job.forward else "origin" }};
      const V pivot = splat<V>(centre);
      Sums<V> run[4] = {};
      do {
        const long long size = smaller(smaller(inner - p, end - position), RUN), stop = plane + p + size;
        long long i = plane + p;
        for (; i + 4 * L <= stop; i += 4 * L) {
#pragma GCC unroll 4
          for (int u = 0; u < 4; ++u)
            {{ passes.accumulate("run[u]", "load(x + i + u * L)", "pivot", passes.gradient("load(%s + i + u * L)")) }}
          // The next channel's plane follows, and planes are too far apart for the hardware to guess.
{% for tensor in job.summed %}
          prefetch<4 * L>({{ tensor }} + i + ahead);
{% endfor %}
        }
{% for tensor in job.summed %}
        prefetch<4 * L>({{ tensor }} + i + ahead);
{% endfor %}
#pragma GCC unroll 3
        for (int u = 0; u < 3; ++u)
          if (i + L <= stop) {
            {{ passes.accumulate("run[u]", "load(x + i)", "pivot", passes.gradient("load(%s + i)")) }}
            i += L;
          }
        if (i < stop) {  // The last vector overlaps the one before: count its new lanes only.
          const auto fresh = lane_numbers<V>() >= Real(i - (stop - L));
          i = stop - L;
          {{ passes.accumulate("run[3]", "fresh ? load(x + i) : pivot", "pivot", "fresh ? %s : V{}" % passes.gradient("load(%s + i)")) }}
        }
        position += size, p += size;
        if (p == inner) p = 0, ++row, plane += channels * inner;
      } while (position < end && position - from < RUN / 2);

      const Sums<V> lanes = (run[0] + run[1]) + (run[2] + run[3]);
      const Sums<double> part = {lane_sum(lanes.first), lane_sum(lanes.second)};
{% if job.forward %}
      if (is_finite(part.second)) sums = sums + recentre(part, position - from, centre, origin);
      else  // The squares overflowed: go over the values again in double.
        for (long long k = from; k < position; ++k)
          add_moments<double>(sums, widen(x[(k / inner * channels + c) * inner + k % inner]), origin);
{% else %}
      sums = sums + part;
{% endif %}
    }
    return sums;
  };

{% set origin = "shift" if job.forward else "centre" %}
  const long long count = outer * inner, groups = ceil_div(channels, group);
  const long long first = task % groups * group, last = smaller(first + group, channels);
{% if resident %}
  for (long long c = first; c < last; ++c) {
    {{ passes.fetch() | trim | indent(4) }}
    const Sums<double> sums = sum(c, 0, count, {{ origin }});
    {{ passes.finish("const Line<Real> line") | trim | indent(4) }}
    {{ vectors.save_line("c") | trim | indent(4) }}
  }

  {{ vectors.may_stream(" && group * inner % L == 0 && channels * inner % L == 0") }}
  {{ vectors.sweep() | trim | indent(2) }}
  for (long long row = 0; row < outer; ++row) {
    const long long begin = (row * channels + first) * inner;
    sweep(begin, begin + (last - first) * inner, first, begin + inner);
  }
  if (stream) finish_streaming();
{% else %}
  // A cut never falls within a vector of a plane's start, where the overlap would leave the plane.
  const auto cut = [=](long long split) {
    const long long position = smaller(ceil_div(count, splits) * split, count);
    return position - position % inner % (4 * L);
  };
  const long long split = task / groups, begin = cut(split), end = cut(split + 1);
  for (long long c = first; c < last; ++c) {
    {{ passes.fetch("count") | trim | indent(4) }}
    const Sums<double> sums = sum(c, begin, end, {{ origin }});
    partial[split * 2 * stride + c] = sums.first, partial[(split * 2 + 1) * stride + c] = sums.second;
  }
  if (last == channels)
    for (long long c = channels; c < stride; ++c) partial[split * 2 * stride + c] = partial[(split * 2 + 1) * stride + c] = 0;
{% endif %}
}
