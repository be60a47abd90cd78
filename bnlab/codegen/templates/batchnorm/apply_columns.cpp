{% import "batchnorm/vectors.j2" as vectors with context %}
// A task takes a stretch of the flat tensor. The lines repeat every `period` values, and their
// table runs a vector past that, so a vector never has to wrap round.
{{ vectors.signature() }}
  {{ vectors.may_stream() }}
{% if job.needs_sums %}
  if (past_cache) task = tasks - 1 - task;  // the end is what the sums left in the cache
{% endif %}
  {{ vectors.writers() | trim | indent(2) }}
  const auto line_at = [=](long long j) { return {{ vectors.line("load(%s + j)") }}; };

  const long long share = ceil_div(total, tasks * 64) * 64, end = smaller((task + 1) * share, total);
  long long i = task * share, j = i % period;
  while (i + L <= end) {
    for (const long long last = smaller(end - L, i + period - 1 - j); i <= last; i += L, j += L) whole(i, line_at(j));
    if (j >= period) j -= period;
  }
  if (i < end) part(i, line_at(j), end - i);
  if (stream) finish_streaming();
}
