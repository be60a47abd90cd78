{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/vectors.j2" as vectors with context %}
{% if job.needs_sums %}
// Adds up the partial sums, always in the same order, and works out each channel's results.
{% else %}
// Works out each channel's line once.
{% endif %}
{{ vectors.signature() }}
{% if job.needs_sums %}
  // A part is an array of first sums and an array of second sums, with `spread` columns a channel.
  double *first = partial, *second = partial + stride;
  for (long long part = 1; part < parts; ++part)
    for (long long j = 0; j < 2 * stride; j += 4) store(partial + j, load(partial + j) + load(partial + part * 2 * stride + j));
  if (spread > 1)
    for (long long c = 0; c < channels; ++c) {
      Sums<double> sums = {};
      for (long long j = c * spread; j < (c + 1) * spread; ++j) sums = sums + Sums<double>{first[j], second[j]};
      first[c] = sums.first, second[c] = sums.second;
    }

{% endif %}
#pragma GCC ivdep
  for (long long c = 0; c < channels; ++c) {
{% if job.needs_sums %}
    const Sums<double> sums = {count ? first[c] : 0, count ? second[c] : 0};
    {{ passes.fetch("count") | trim | indent(4) }}
    {{ passes.finish("const Line<Real> line") | trim | indent(4) }}
{% else %}
    const Line<Real> line = {{ passes.given_line() }};
{% endif %}
{% if job.writes %}
    {{ vectors.save_line("c") | trim | indent(4) }}
{% endif %}
  }
{% if columns and job.writes %}

  // One line a column, repeated to the end of the table.
  for (Real* field = lines; field < lines + {{ vectors.fields | length }} * pitch; field += pitch) {
    if (inner > 1)
      for (long long c = channels - 1; c >= 0; --c)
        for (long long p = 0; p < inner; ++p) field[c * inner + p] = field[c];
    for (long long filled = channels * inner; 0 < filled && filled < pitch; filled *= 2)
      __builtin_memcpy(field + filled, field, smaller(filled, pitch - filled) * sizeof(Real));
  }
{% endif %}
}
