{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/vectors.j2" as vectors with context %}
{% set merged = "partial[{index} * stride + c]" %}
{% if job.needs_sums %}
// {{ job.name }}, between the passes: works out each channel's results from its partial sums{{ ", for columns" if columns }}.
{% else %}
// {{ job.name }}: works out each {{ "column" if columns else "channel" }}'s line once, in double.
{% endif %}
{% if job.writes %}
// `lines` holds the means, then the slopes and so on, each `pitch` after the last.
{% endif %}
{{ vectors.signature() }}
{% if job.needs_sums %}
  // Add every part to the first, always in the same order. A part has an array for each of its sums.
  for (long long part = 1; part < parts; ++part)
#pragma GCC ivdep
    for (long long c = 0; c < channels; ++c) {
      const auto sums = {{ vectors.total(merged) }} +
                        {{ vectors.total(vectors.part("part", "c")) }};
      {{ vectors.save_total(merged) }}
    }
{% if job.forward and job.below_float64 %}
  const T zero = {};
  if (count == 0) x = &zero, inner = 0;  // an empty channel has no first value
{% endif %}

{% endif %}
{% if job.writes and job.may_be_extreme %}
  int extreme = 0;
{% endif %}
{% set checked = job.needs_sums and not job.below_float64 %}
{% if checked %}
  // If any channel's sums left the range of double, `careful` sums those channels again.
  int doubtful = 0;
  for (long long c = 0; c < channels; ++c) {
    const auto sums = {{ vectors.total(merged) }};
{% if not job.forward %}
    const double channel_mean = widen(mean[c]), channel_inv_std = widen(inv_std[c]);
{% endif %}
    doubtful |= !{{ passes.channel_trusted() }};
  }
  const auto finish = [&](long long c, bool careful) __attribute__((always_inline)) {
{% else %}
#pragma GCC ivdep
  for (long long c = 0; c < channels; ++c) {
{% endif %}
{% if job.needs_sums %}
    const auto sums = {{ vectors.total(merged) }};
    {{ passes.fetch() | trim | indent(4) }}
    {{ passes.finish(careful="careful") | trim | indent(4) }}
{% elif job.may_be_extreme %}
    const auto terms = {{ passes.given_terms() }};
{% endif %}
{% if job.writes %}
    {{ vectors.save_line() | trim | indent(4) }}
{% endif %}
{% if checked %}
  };
  if (count && doubtful)
    for (long long c = 0; c < channels; ++c) finish(c, true);
  else  // with no branch, so that it runs in vectors
#pragma GCC ivdep
    for (long long c = 0; c < channels; ++c) finish(c, false);
{% else %}
  }
{% endif %}
{% if job.writes and job.may_be_extreme %}
  *any_extreme = extreme;
{% endif %}
{% if columns and job.writes %}

  // Repeat each channel's line for its `inner` columns, then the whole row to the end of the table.
  Real* const spare = lines + {{ vectors.fields | length }} * pitch;
  for (Real* field = lines; field < spare; field += pitch) {
    for (long long c = 0; c < (inner > 1 ? channels : 0); ++c)
      for (long long p = 0; p < inner; p += L) store(spare + c * inner + p, splat<V>(field[c]));
    if (inner != 1) __builtin_memcpy(field, spare, channels * inner * sizeof(Real));
    for (long long filled = channels * inner; 0 < filled && filled < pitch; filled *= 2)
      __builtin_memcpy(field + filled, field, smaller(filled, pitch - filled) * sizeof(Real));
{% if vectors.bfloat16 %}
    __builtin_memcpy(spare, field, pitch * sizeof(Real));
    for (long long j = 0; j < pitch; j += W) {  // even columns, then odd ones
      const Pair<V> pair = to_lane_order((T*)nullptr, load_pair(spare + j));
      store(field + j / 2, pair.a), store(field + (pitch + j) / 2, pair.b);
    }
{% endif %}
  }
{% endif %}
}
