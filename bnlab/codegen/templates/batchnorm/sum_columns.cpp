{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/vectors.j2" as vectors with context %}
{% set add = vectors.both(passes.accumulate("#", "x_.#", "about.#", vectors.gradient ~ ".#"), " ") %}
// {{ job.name }}, first pass: a task sums one of `splits` parts of a group of channels, column by column.
// A sample is `width` values, and a row is `fold` samples: more than one, where so few columns would leave lanes idle.
{{ vectors.signature() }}
  constexpr int STRIP = {{ strip }} + W;  // the most columns in a group
  constexpr int ROWS = {{ 4 if job.forward else 2 }};  // rows read together; they are far apart, so the hardware prefetches each as its own stream
  constexpr int RUN = 63 * ROWS;  // rows summed in Real before moving to double; 63, as rows 64 apart would share cache sets
  const long long width = channels * inner, total = outer * width, groups = ceil_div(channels, group);
  const long long split = task / groups, channel = task % groups * group, n = smaller(channels - channel, group);
  const long long share = ceil_div(outer, splits * fold) * fold, end = smaller((split + 1) * share, outer);
  const long long own = n * inner, columns = own * fold;

  // A row's last pair may read past the row, into lanes that nothing uses, but not past the tensor's end.
  const auto careful = [=](auto* tensor, long long i) {
    return i + W <= total ? load_pair(tensor + i) : load_pair_part(tensor + i, total - i);
  };
{% if vectors.sums_write_dresidual %}
  const bool stream = past_cache && sizeof(T) * W == 64 && columns % W == 0 && width * fold % W == 0 &&
                      can_stream(dresidual + channel * inner);
{% endif %}

  // Each column's total in double, and its current run in Real.
  alignas(64) double {{ job.total_fields | join("[STRIP], ") }}[STRIP];
  const auto column = [&](long long j) { return {{ vectors.total("{name}[j]") }}; };
  const auto save = [&](long long j, {{ passes.Total }} sums) { {{ vectors.save_total("{name}[j]") }} };
  for (long long j = 0; j < columns; ++j) save(j, {});
  alignas(64) Real pivot[STRIP], firsts[STRIP], seconds[STRIP];
{% if not job.shift_per_part %}
  alignas(64) Real origin[STRIP];
  if (total) {
{% set source = "widen(x[(channel + c) * inner])" if job.forward else "Real(widen(mean[channel + c]))" %}
    if (inner == 1)
      for (long long c = 0; c < n; ++c) origin[c] = {{ source }};
    else
      for (long long c = 0; c < n; ++c)
        for (long long p = 0; p < inner; p += L) store(origin + c * inner + p, splat<V>({{ source }}));
    for (long long j = own; j < columns; ++j) origin[j] = origin[j - own];
    store_pair(origin + columns, Pair<V>{});
  }
{% endif %}

  for (long long from = split * share; total && from < end;) {
    const long long samples = smaller(end - from, fold), rows = smaller((end - from) / samples, RUN);
    const long long start = from * width + channel * inner, pitch = samples * width, size = samples * own;
    from += rows * samples;

    // Start a run. Its pivot is {{ "the mean of its first few rows, so that nothing cancels" if job.forward else "the channel's mean" }}.
    for (long long j = 0; j < size; j += W) {
{% if job.forward %}
      const int sampled = smaller(rows, 8);
      {{ "Pair<PivotSample<V>> sample" if job.shift_per_part else "Pair<V> mean" }} = {};
      for (int row = 0; row < sampled; ++row) {
        const auto x_ = careful(x, start + row * pitch + j);
        {{ vectors.both("add_sample(sample.#, x_.#)" if job.shift_per_part else "mean.# += x_.# * (Real(1) / sampled)") }};
      }
      store_pair(pivot + j, {{ "Pair<V>{%s}" % vectors.both("trimmed_mean(sample.#, sampled)") if job.shift_per_part else "mean" }});
{% else %}
      store_pair(pivot + j, to_lane_order(x, load_pair(origin + j)));
{% endif %}
      store_pair(firsts + j, Pair<V>{}), store_pair(seconds + j, Pair<V>{});
    }
    const auto add = [&](long long j, Sums<V> a, Sums<V> b) __attribute__((always_inline)) {
      const auto first_ = load_pair(firsts + j), second_ = load_pair(seconds + j);
      store_pair(firsts + j, Pair<V>{ {{- vectors.both("first_.# + #.first") }}});
      store_pair(seconds + j, Pair<V>{ {{- vectors.both("second_.# + #.second") }}});
    };

    // Sum ROWS rows at a time, then the rest one by one.
    const bool safe = start + (rows - 1) * pitch + ceil_div(size, W) * W <= total;
    const long long apart = (safe ? rows : larger(rows - ceil_div(W, pitch), 0)) / ROWS;
    for (long long row = 0; row < apart; ++row)
      for (long long j = 0; j < size; j += W) {
        const auto about = load_pair(pivot + j);
        Sums<V> a = {-V{}, -V{}}, b = a;  // adding to -0 is free
#pragma GCC unroll 4
        for (int r = 0; r < ROWS; ++r) {
          const long long i = start + (row + r * apart) * pitch + j;
          {{ vectors.terms(store="store_pair(dresidual + i, dy_, stream)") | trim | indent(10) }}
          {{ add }}
        }
        add(j, a, b);
      }
    for (long long row = apart * ROWS; row < rows; ++row)
      for (long long j = 0; j < size; j += W) {
        const long long i = start + row * pitch + j;
        const auto about = load_pair(pivot + j);
        Sums<V> a = {-V{}, -V{}}, b = a;
        {{ vectors.terms("careful(%s, i)", "i + W <= total ? store_pair(dresidual + i, dy_) : store_pair_part(dresidual + i, dy_, total - i)") | trim | indent(8) }}
        {{ add }}
        add(j, a, b);
      }
{% if vectors.bfloat16 %}
    for (long long j = 0; j < size; j += W) {
{% for table in ["firsts", "seconds"] + ["pivot"] * job.forward %}
      store_pair({{ table }} + j, in_order(x, load_pair({{ table }} + j)));
{% endfor %}
    }
{% endif %}

{% if job.below_float64 %}
{% set trusted = passes.trusted("Sums<Real>{firsts[j], seconds[j]}", "pivot[j] == 0 ? origin[j] : pivot[j]" if job.forward else "origin[j]", none if job.forward else "magnified", "|") %}
    int doubtful = 0;
    for (long long j = 0; j < size; ++j) doubtful |= !in_range<Real>(Sums<Real>{firsts[j], seconds[j]});
    if (doubtful) {
{% if not job.forward %}
      int magnified = 0;
      for (long long c = 0; c < n; ++c) magnified |= {{ passes.magnifies("widen(inv_std[channel + c])") }};
{% endif %}
      const auto trusted = [&](long long j) { return {{ trusted }}; };
      doubtful = 0;
      for (long long j = 0; j < size; ++j) doubtful |= !trusted(j);
      for (long long j = 0; doubtful && j < size; ++j)
        if (!trusted(j)) {  // Out of range: sum again, in double.
          Sums<double> sums = column(j);
          for (long long i = start + j; i < start + rows * pitch; i += pitch)
            {{ passes.add_again("sums", "i", "origin[j]") }}
          save(j, sums);
          firsts[j] = seconds[j] = 0{{ ", pivot[j] = origin[j]" if job.forward }};
        }
    }
{% endif %}
    // Add the run to the totals.
    for (long long j = 0; j < size; ++j) {
{% if job.shift_per_part %}
      const ShiftedSums run = {firsts[j], seconds[j], double(rows), pivot[j]};
{% else %}
      const Sums<double> run = {{ "recentre({firsts[j], seconds[j]}, rows, pivot[j], origin[j])" if job.forward else "{firsts[j], seconds[j]}" }};
{% endif %}
      save(j, column(j) + run);
    }
  }

  // Add up the columns that belong to one channel, and save this part's sums.
  for (long long j = own; j < columns; j += own)
#pragma GCC ivdep
    for (long long k = 0; k < own; ++k) save(k, column(k) + column(j + k));
  if (inner != 1)
    for (long long c = 0; c < n; ++c) {
{% if job.shift_per_part %}
      // The columns are equally long, so their mean is the shift, and each need only be moved there.
      ShiftedSums sums = {};
      for (long long j = c * inner; j < (c + 1) * inner; ++j) sums.count += count[j], sums.shift += shift[j] - shift[c * inner];
      if (inner) sums.shift = shift[c * inner] + sums.shift / inner;
      for (long long j = c * inner; j < (c + 1) * inner; ++j) {
        const Sums<double> moved = recentre({first[j], second[j]}, count[j], shift[j], sums.shift);
        sums.first += moved.first, sums.second += moved.second;
      }
{% else %}
      Sums<double> sums = {};
      for (long long p = 0; p < inner; ++p) sums = sums + column(c * inner + p);
{% endif %}
      save(c, sums);
    }
{% for field in job.total_fields %}
  __builtin_memcpy(&{{ vectors.part("split", "channel").format(index=loop.index0) }}, {{ field }}, n * sizeof(double));
{% endfor %}
{% if vectors.sums_write_dresidual %}
  finish_streaming(stream);
{% endif %}
}
